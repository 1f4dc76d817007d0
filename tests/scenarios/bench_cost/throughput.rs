//! Kernels a second with the shim and without, from pairs of fresh processes.

use std::time::{Duration, Instant};

use mps_shim_tests::{Gpu, Process, Ratio, Spawn, Targets, attempt, harmless, publish, setting};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use super::expect_float;

const TARGET: f64 = 0.995;
const TURNS: usize = 24;

/// The rates of two runs, each of which has the shim or not.
type Pair = fn(&Gpu, [bool; 2]) -> [f64; 2];

/// The first rate is that of a warm-up, which lets clocks rise and an agent load its module.
fn start(gpu: &Gpu, has_shim: bool, step: &str, then: &str) -> Process {
    let steps = format!("pid {step}=100 {then}");
    match has_shim {
        true => gpu.shim(&format!("run --mps off -- tenant {steps}")).start(),
        false => gpu.tenant(&steps).start(),
    }
}

fn finish(run: &Process, has_shim: bool) {
    assert_eq!(run.wait(), 0);
    assert_eq!(run.stderr().contains("client attached"), has_shim);
}

/// Each run lasts the default heartbeat interval, and so pays for one beat.
fn one_after_the_other(gpu: &Gpu, sides: [bool; 2]) -> [f64; 2] {
    sides.map(|has_shim| {
        let run = start(gpu, has_shim, "time-compute", "time-compute=1000");
        run.expect_stdout("rate ");
        let rate = expect_float(&run, "rate ");
        finish(&run, has_shim);
        rate
    })
}

/// A launcher's speed is that of its CPU, which drifts by several percent within a second.
fn by_turns_on_one_cpu(gpu: &Gpu, sides: [bool; 2]) -> [f64; 2] {
    let turns = "cue=time-launches=25 ".repeat(TURNS) + "wait";
    let runs = sides.map(|has_shim| start(gpu, has_shim, "time-launches", &turns));
    let cpu = any_one_cpu();
    for run in &runs {
        let main_thread = Pid::from_raw(run.expect_number("pid "));
        run.expect_stdout("rate ");
        sched_setaffinity(main_thread, &cpu).unwrap();
    }
    let mut rates = [0.0; 2];
    for _ in 0..TURNS {
        for (run, rate) in runs.iter().zip(&mut rates) {
            run.send("");
            *rate += expect_float(run, "rate ") / TURNS as f64;
        }
    }
    runs.iter().for_each(|run| run.send(""));
    runs.iter().zip(sides).for_each(|(run, has_shim)| finish(run, has_shim));
    rates
}

fn any_one_cpu() -> CpuSet {
    let allowed = sched_getaffinity(Pid::this()).unwrap();
    let cpus: Vec<_> = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu).unwrap()).collect();
    let mut one = CpuSet::new();
    one.set(fastrand::choice(cpus).unwrap()).unwrap();
    one
}

fn compare(name: &str, pair: Pair, default_seconds: u64) {
    harmless();
    let (gpu, mut targets) = (Gpu::start(), Targets::default());
    // The first client starts the server.
    gpu.await_recovery();
    let end = Instant::now() + Duration::from_secs(setting("SECONDS", default_seconds));
    let mut ratios = Vec::new();
    while Instant::now() < end {
        // Each side goes first equally often.
        for order in [[false, true], [true, false]] {
            let Some(rates) = attempt(|| pair(&gpu, order)) else {
                targets.judge(false, format_args!("a {name} run failed"));
                continue;
            };
            let (bare, shim) = (rates[usize::from(order[0])], rates[usize::from(order[1])]);
            publish(format_args!("  kernels a second: {bare:.1} bare, {shim:.1} under the shim"));
            ratios.push(shim / bare);
        }
    }
    let (ratio, pairs) = (Ratio::of(&ratios), ratios.len());
    let doubt = if (ratio.low..ratio.high).contains(&TARGET) { "; too wide to tell" } else { "" };
    targets.judge(
        ratio.low >= TARGET,
        format_args!("{name} throughput against no shim: {ratio}, {pairs} pairs{doubt}"),
    );
    drop(gpu);
    targets.assert_met();
}

#[test]
#[ignore = "a measurement"]
fn compute_bound() {
    compare("compute-bound", one_after_the_other, 12);
}

/// It varies far more from run to run, so it gets most of the time.
#[test]
#[ignore = "a measurement"]
fn launch_bound() {
    compare("launch-bound", by_turns_on_one_cpu, 72);
}
