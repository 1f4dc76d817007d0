//! Stops of a distributed job. On a GPU its kernels give up after 250 ms, and the witness holds every
//! rank's memory, so a stranded kernel does no harm. The simulator's never give up, so there set
//! `MPS_SHIM_TEST_CONTROL_STOPS=0`.

use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use mps_shim_tests::{
    Gpu, Signal, Spawn, Spread, Targets, Witness, check_kernel_log, eventually, harmless, publish,
    setting, stage,
};

use super::job::{Launch, Referee, count_departures};
use crate::last_release::last_release;

/// A step of a rank is four kernels of 1 ms.
const QUEUE_MS: f64 = 4.0;
const SLACK_MS: f64 = 250.0;
const STOP_TIMEOUT: &str = "--stop-timeout 2200ms --drain-timeout 2s";
/// With `Launch::Deaf`, the drain begins this long after the signal.
const DRAIN_DELAY_MS: f64 = 200.0;

#[derive(Default)]
struct Tally {
    stranded: usize,
    drained: usize,
    stops_ms: Vec<f64>,
}

struct Bench {
    referee: Referee,
    witness: Witness,
    gpu: Gpu,
}

impl Bench {
    fn stop_many(&self, shim: &Path, ranks: usize, stops: usize) -> Tally {
        let mut tally = Tally::default();
        for launch in Launch::ALL.into_iter().cycle().take(stops) {
            let mut job = self.referee.new_job(&self.gpu, ranks);
            job.first_steps = format!("witness={}", self.witness.socket().display());
            let tenant = job.command(&self.gpu, shim, STOP_TIMEOUT, launch).start();
            let pids = job.await_meeting(&tenant);
            eventually("each rank is held", || pids.iter().all(|&it| self.witness.has_held(it)));
            sleep(Duration::from_millis(fastrand::u64(20..60)));
            let began = Instant::now();
            tenant.signal(Signal::SIGTERM);
            tenant.wait();
            let delay = if launch == Launch::Deaf { DRAIN_DELAY_MS } else { 0.0 };
            tally.stops_ms.push(began.elapsed().as_secs_f64() * 1e3 - delay);
            let (is_stranded, drained) =
                (self.referee.was_stranded(&job), count_departures(&tenant, "drained"));
            tally.stranded += usize::from(is_stranded);
            tally.drained += drained;
            if shim == stage().shim() && (is_stranded || drained < ranks) {
                publish(format_args!("{launch:?}:\n{}", tenant.stderr()));
            }
            check_kernel_log();
        }
        tally
    }
}

#[test]
#[ignore = "a measurement"]
fn no_stop_strands_a_rank() {
    harmless();
    let (gpu, mut targets) = (Gpu::start(), Targets::default());
    let neighbours = gpu.neighbours(2);
    let bench = Bench { referee: Referee::start(gpu.tenant("")), witness: gpu.witness(), gpu };
    let (stops, control_stops) = (setting("STOPS", 200), setting("CONTROL_STOPS", 32));
    // A machine with a GPU may have no cargo to build the last release with.
    let control = match setting("CONTROL", PathBuf::new()) {
        given if given.exists() => given,
        _ => last_release().expect("a release for the control").join("mps-shim"),
    };
    for ranks in [2, 4] {
        let Tally { stranded, drained, stops_ms } = bench.stop_many(&stage().shim(), ranks, stops);
        let took = Spread::of(&stops_ms);
        targets.judge(
            stranded == 0 && drained == ranks * stops,
            format_args!("{ranks} ranks: {stranded} of {stops} stranded, {drained} ranks drained"),
        );
        targets.judge(
            took.worst <= QUEUE_MS + SLACK_MS,
            format_args!("{ranks} ranks: ms from the signal to the shim's exit: {took}"),
        );
        let Tally { stranded, drained, .. } = bench.stop_many(&control, ranks, control_stops);
        publish(format_args!(
            "{ranks} ranks, control: {stranded} of {control_stops} stranded, {drained} ranks drained"
        ));
        neighbours.assert_unhurt();
    }
    drop((neighbours, bench));
    targets.assert_met();
}
