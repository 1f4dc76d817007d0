//! A soak that harms nothing: waves of attached tenants end together, each judged by the witness.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use mps_shim_tests::{
    Departure, Gpu, Neighbours, Queue, Targets, Way, Witness, attempt, departures, harmless,
    is_real_gpu, needs_simulator, publish, setting,
};

/// A server makes one context at a time, so one wave attaches while another leaves.
const WAVES_AT_ONCE: usize = 2;
/// Between two blows of a wave.
const LONGEST_GAP_MICROSECONDS: u64 = 4000;

#[derive(Clone, Copy)]
struct Size {
    wave: usize,
    departures: usize,
    time: Duration,
    queue: Queue,
}

struct Soak<'a> {
    size: Size,
    ways: Vec<Way>,
    gpu: &'a Gpu,
    witness: &'a Witness,
    began: Instant,
    seen: Mutex<Vec<Departure>>,
    has_failed: AtomicBool,
}

impl Soak<'_> {
    fn wave(&self, ways: &[Way], wrapper: &str, rng: &mut Rng) -> Vec<Departure> {
        let command = |words: &str| self.gpu.shim(&format!("{wrapper} {words}"));
        let victims: Vec<_> =
            ways.iter().map(|&way| self.witness.victim(way, self.size.queue, command)).collect();
        // None begins until all have attached, so that their queues are as young as each other.
        victims.iter().for_each(|victim| assert!(victim.pid() > 0));
        victims.iter().for_each(|victim| victim.work());
        for victim in &victims {
            thread::sleep(Duration::from_micros(rng.u64(..LONGEST_GAP_MICROSECONDS)));
            if self.has_failed.load(SeqCst) {
                return Vec::new();
            }
            victim.strike();
        }
        let departures = departures(&victims);
        for (victim, departure) in victims.iter().zip(&departures) {
            if !wrapper.is_empty() && (counts_as_exposed(departure) || !ended_as_meant(departure)) {
                publish(format_args!("  {departure}\n{}", victim.process.stderr()));
            }
        }
        departures
    }

    fn keep_waves_coming(&self, mut rng: Rng, neighbours: &Neighbours) {
        let Queue(kernels, kernel_ms) = self.size.queue;
        let shim =
            format!("run --mps off --crash-hold {}ms -- mps-shim", kernels * kernel_ms + 100);
        while !self.has_failed.load(SeqCst)
            && self.began.elapsed() < self.size.time
            && busy(&self.seen.lock().unwrap()) < self.size.departures
        {
            let ways: Vec<_> =
                (0..self.size.wave).map(|_| self.ways[rng.usize(..self.ways.len())]).collect();
            // A hurt neighbour exits.
            let wave = attempt(|| self.wave(&ways, &shim, &mut rng))
                .filter(|_| neighbours.0.iter().all(|neighbour| neighbour.is_running()));
            let Some(wave) = wave else { return self.has_failed.store(true, SeqCst) };
            let mut seen = self.seen.lock().unwrap();
            seen.extend(wave);
            if seen.len().is_multiple_of(10 * self.size.wave) {
                publish(format_args!("  {:.0?}: {}", self.began.elapsed(), summary(&seen)));
            }
        }
    }
}

/// Only a departure with work in flight shows anything.
fn busy(departures: &[Departure]) -> usize {
    departures.iter().filter(|departure| departure.work_ms > 0.0).count()
}

/// A simulated exit does not block, which is all that protects a killed container.
fn counts_as_exposed(departure: &Departure) -> bool {
    departure.is_exposed() && (is_real_gpu() || !departure.way.is_contained())
}

fn ended_as_meant(departure: &Departure) -> bool {
    let statuses: &[i32] = match departure.way {
        Way::Stop => &[143],
        Way::Kill => &[137],
        // This is unshare's, which differs from version to version.
        Way::Container | Way::ContainerFork => &[1, 137],
        Way::Segfault => &[139],
        Way::Abort => &[134],
        Way::Exit => &[0],
        Way::ExitAtOnce => &[1],
    };
    statuses.contains(&departure.status)
}

fn summary(departures: &[Departure]) -> String {
    let exposed = departures.iter().filter(|departure| departure.is_exposed()).count();
    let least = departures.iter().map(|departure| departure.margin_ms).fold(f64::NAN, f64::min);
    format!("{exposed} of {} exposed, least margin {least:+.0} ms", departures.len())
}

fn soak(size: Size) {
    harmless();
    let (gpu, mut targets) = (Gpu::start(), Targets::default());
    let (neighbours, witness) = (gpu.neighbours(2), gpu.witness());
    let (seed, only) = (setting("SEED", 1), setting("ONLY", String::new()).to_lowercase());
    let is_wanted =
        |way: &Way| only.split(',').any(|word| format!("{way:?}").to_lowercase().contains(word));
    let soak = Soak {
        size,
        ways: Way::ALL.into_iter().filter(is_wanted).collect(),
        gpu: &gpu,
        witness: &witness,
        began: Instant::now(),
        seen: Mutex::default(),
        has_failed: AtomicBool::new(false),
    };
    let mut rng = Rng::with_seed(seed);
    let control = soak.wave(&soak.ways, "", &mut rng);
    targets.judge(
        control.iter().all(Departure::is_exposed),
        format_args!("control, each way with no shim: {}", summary(&control)),
    );
    neighbours.assert_unhurt();
    thread::scope(|scope| {
        for rng in [(); WAVES_AT_ONCE].map(|()| rng.fork()) {
            scope.spawn(|| soak.keep_waves_coming(rng, &neighbours));
        }
    });

    let (took, seen) = (soak.began.elapsed(), soak.seen.into_inner().unwrap());
    for way in soak.ways {
        let of_way: Vec<_> =
            seen.iter().copied().filter(|departure| departure.way == way).collect();
        publish(format_args!("  {way:?}: {}", summary(&of_way)));
    }
    let (busy, wave) = (busy(&seen), size.wave);
    targets.judge(
        busy >= size.departures,
        format_args!(
            "{busy} departures with work in flight, {wave} at once, seed {seed}, in {took:.0?}"
        ),
    );
    let exposed = seen.iter().filter(|departure| counts_as_exposed(departure)).count();
    let aside = if is_real_gpu() { "" } else { ", killed containers aside" };
    targets.judge(exposed == 0, format_args!("{exposed} exposed{aside}"));
    let surprises = seen.iter().filter(|departure| !ended_as_meant(departure)).count();
    targets.judge(surprises == 0, format_args!("{surprises} ended with an unexpected status"));
    targets.judge(
        !soak.has_failed.into_inner() && !neighbours.were_hurt(),
        "no neighbour hurt, no wave failed, and no Xid",
    );
    drop((witness, neighbours, gpu));
    targets.assert_met();
}

#[test]
fn a_short_run_exposes_nobody() {
    needs_simulator!();
    // A queue that still stands when a loaded machine gets round to the blow.
    soak(Size {
        wave: 8,
        departures: 16,
        time: 3 * mps_shim_tests::deadline(),
        queue: Queue(50, 20),
    });
}

#[test]
#[ignore = "a measurement"]
fn a_thousand_departures() {
    soak(Size {
        wave: setting("TENANTS", 10),
        departures: setting("DEPARTURES", 1000),
        time: Duration::from_secs(setting("SECONDS", 270)),
        queue: Queue(40, 5),
    });
}
