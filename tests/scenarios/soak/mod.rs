//! Tenants ended in random ways at random moments and replaced, beside neighbours with no shim.
//! This soak faults its GPU, and `witnessed` does not.

mod plan;
mod tally;
mod witnessed;

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use mps_shim_tests::{Gpu, Spawn, Targets, attempt, publish, setting};

use self::plan::{Phase, Plan};
use self::tally::Tally;

const CONTROL_TRIES: usize = 5;
/// Far beyond the stop timeout, since many exits may be waiting for the driver in turn.
const LONGEST_DEPARTURE: Duration = Duration::from_secs(30);
const REPORT_INTERVAL: Duration = Duration::from_secs(10);

struct Size {
    tenants: usize,
    departures: usize,
    time: Duration,
    longest_work_ms: u64,
}

struct Soak {
    size: Size,
    began: Instant,
    rng: Mutex<Rng>,
    tally: Mutex<Tally>,
    /// The present server takes no newcomer, so its tenants leave and another is started.
    is_closed: AtomicBool,
}

impl Soak {
    fn time_left(&self) -> Duration {
        self.size.time.saturating_sub(self.began.elapsed())
    }

    fn note<T>(&self, change: impl FnOnce(&mut Tally) -> T) -> T {
        change(&mut self.tally.lock().unwrap())
    }

    fn goes_on(&self) -> bool {
        !self.time_left().is_zero() && self.note(|tally| tally.departures()) < self.size.departures
    }

    fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    fn keep_a_place_filled(&self, gpu: &Gpu) {
        while self.goes_on() && !self.is_closed() {
            let plan = Plan::draw(&mut self.rng.lock().unwrap(), self.size.longest_work_ms);
            let lived = attempt(|| self.live(gpu, plan));
            if let Err(story) = lived.unwrap_or(Err("see above".into())) {
                self.note(|tally| tally.surprise(plan, &story));
                // A GPU that has faulted turns newcomers away at once.
                thread::sleep(Duration::from_millis(500));
            }
        }
    }

    fn live(&self, gpu: &Gpu, plan: Plan) -> Result<(), String> {
        let shim = plan.start(gpu);
        let target = plan.await_phase(&shim, || self.is_closed());
        if target.is_none() && self.is_closed() && shim.is_running() {
            return Ok(());
        }
        let is_working = usize::from(target.is_some() && plan.phase == Phase::Work);
        self.note(|tally| tally.working += is_working);
        let ended_early = shim.wait_at_most(plan.delay.min(self.time_left())).is_some();
        self.note(|tally| tally.working -= is_working);
        let target = target.filter(|_| !ended_early);
        if let Some(target) = target {
            plan.strike(&shim, target);
            self.note(|tally| tally.struck(plan));
        }
        let status = shim.wait_at_most(LONGEST_DEPARTURE);
        self.note(|tally| tally.poisoned += usize::from(status == Some(75)));
        if target.is_some() && status.is_some_and(|status| plan.expects(status)) {
            return Ok(());
        }
        let struck = target.is_some();
        Err(format!("struck: {struck}, status {status:?}\n{}{}", shim.stdout(), shim.stderr()))
    }

    fn run(&self) {
        while self.goes_on() {
            let gpu = Gpu::start();
            self.is_closed.store(false, SeqCst);
            self.run_on(&gpu);
            gpu.kill_daemon();
        }
    }

    fn run_on(&self, gpu: &Gpu) {
        let mut neighbours = gpu.neighbours(2);
        thread::scope(|scope| {
            let places: Vec<_> = (0..self.size.tenants)
                .map(|_| scope.spawn(|| self.keep_a_place_filled(gpu)))
                .collect();
            let (mut is_over, mut reported) = (false, Instant::now());
            while !is_over {
                is_over = places.iter().all(|place| place.is_finished());
                if neighbours.were_hurt() {
                    self.note(Tally::harm);
                    neighbours.0.clear();
                }
                if gpu.has_lost_a_newcomer() && !self.is_closed.swap(true, SeqCst) {
                    self.note(Tally::closure);
                }
                if neighbours.0.is_empty() && !is_over && !self.is_closed() {
                    gpu.await_recovery();
                    neighbours = attempt(|| gpu.neighbours(2)).unwrap_or(neighbours);
                }
                if reported.elapsed() > REPORT_INTERVAL {
                    reported = Instant::now();
                    self.note(|tally| {
                        publish(format_args!("  {:.0?}: {tally}", self.began.elapsed()))
                    });
                }
            }
        });
    }
}

fn control(gpu: &Gpu, targets: &mut Targets) {
    let mut neighbours = gpu.neighbours(2);
    let harmful = (1..=CONTROL_TRIES).find(|_| {
        gpu.tenant("thread:stand=40x5 segfault").finish();
        gpu.replace_if_hurt(&mut neighbours)
    });
    let (hurt, tries) = (usize::from(harmful.is_some()), harmful.unwrap_or(CONTROL_TRIES));
    targets
        .judge(hurt > 0, format_args!("control, a segfault with no shim: {hurt} of {tries} hurt"));
}

fn soak(size: Size) {
    let (seed, mut targets) = (setting("SEED", 1), Targets::default());
    control(&Gpu::start(), &mut targets);
    let (rng, tally) = (Mutex::new(Rng::with_seed(seed)), Mutex::default());
    let soak = Soak { size, began: Instant::now(), rng, tally, is_closed: AtomicBool::new(false) };
    if attempt(|| soak.run()).is_none() {
        targets.judge(false, "the neighbours could not be kept running");
    }

    let (tally, Size { tenants, departures, .. }) = (soak.tally.into_inner().unwrap(), soak.size);
    publish(tally.breakdown());
    publish(format_args!("{} servers were closed to newcomers, and replaced", tally.closures));
    targets.judge(
        tally.departures() >= departures,
        format_args!(
            "{} departures of {departures}, {tenants} tenants, seed {seed}, in {:.0?}",
            tally.departures(),
            soak.began.elapsed()
        ),
    );
    targets.judge(
        tally.harms + tally.poisoned == 0,
        format_args!("neighbours hurt {} times; {} tenants gave 75", tally.harms, tally.poisoned),
    );
    targets.judge(tally.surprises == 0, format_args!("{} ended unexpectedly", tally.surprises));
    targets.assert_met();
}

#[test]
fn a_short_run_hurts_nobody() {
    mps_shim_tests::needs_simulator!();
    soak(Size {
        tenants: 6,
        departures: 40,
        time: 3 * mps_shim_tests::deadline(),
        longest_work_ms: 300,
    });
}

#[test]
#[ignore = "a measurement"]
fn a_thousand_departures() {
    soak(Size {
        tenants: setting("TENANTS", 40),
        departures: setting("DEPARTURES", 1000),
        time: Duration::from_secs(setting("SECONDS", 140)),
        longest_work_ms: 6000,
    });
}
