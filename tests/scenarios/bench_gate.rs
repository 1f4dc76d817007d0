//! What the gate adds to a start, under `mps-shim daemon` and on a running server.

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use mps_shim_tests::{Daemon, Gpu, Signal, Spawn, Spread, Targets, eventually, harmless, setting};

const ADDED_MS: f64 = 50.0;
const TIMES_BARE: f64 = 1.1;
const CROWD: usize = 40;
/// For the daemon to see that the last crowd has left.
const SETTLING: Duration = Duration::from_secs(3);

fn milliseconds(command: &mut Command) -> f64 {
    let start = Instant::now();
    let run = command.finish();
    assert_eq!(run.status, 0, "{run:?}");
    start.elapsed().as_secs_f64() * 1000.0
}

/// Until each has run a kernel. They are idle when they leave.
fn crowd_milliseconds(tenant: impl Fn() -> Command) -> f64 {
    thread::sleep(SETTLING);
    let start = Instant::now();
    let mut crowd: Vec<_> = (0..CROWD).map(|_| tenant().start()).collect();
    crowd.iter().for_each(|tenant| drop(tenant.expect_stdout("synchronized")));
    let took = start.elapsed();
    crowd.iter_mut().for_each(|tenant| tenant.close_input());
    crowd.iter().for_each(|tenant| assert_eq!(tenant.wait(), 0));
    took.as_secs_f64() * 1000.0
}

#[test]
#[ignore = "a measurement"]
fn time_that_the_gate_adds() {
    harmless();
    let (gpu, mut targets) = (Gpu::setup().daemon(Daemon::NotStarted).start(), Targets::default());
    let root = gpu.directory().join("run");
    let daemon = gpu.shim("daemon --gpu 0 --directory").arg(&root).start();
    let health = format!("health --shim {}", daemon.pid());
    eventually("the daemon is ready", || gpu.shim(&health).finish().status == 0);
    let attached = |mut command: Command| {
        command.env("CUDA_MPS_PIPE_DIRECTORY", root.join("0"));
        command
    };

    let start = |mode| milliseconds(&mut attached(gpu.shim(&format!("run --mps {mode} -- true"))));
    // The first client starts the server.
    start("require");
    thread::sleep(SETTLING);
    let pairs = setting("ROUNDS", 15);
    let added: Vec<_> = (0..pairs).map(|_| start("require") - start("off")).collect();
    let added = Spread::of(&added);
    targets.judge(added.median < ADDED_MS, format_args!("the gate adds {added}; {pairs} pairs"));

    let steps = "queue=1x1 sync wait";
    let gated = format!("run --mps require -- tenant {steps}");
    let pair = |_| {
        let bare = crowd_milliseconds(|| attached(gpu.tenant(steps)));
        (bare, crowd_milliseconds(|| attached(gpu.shim(&gated))))
    };
    let (bare, gated): (Vec<_>, Vec<_>) = (0..3).map(pair).unzip();
    let (bare, gated) = (Spread::of(&bare), Spread::of(&gated));
    let ratio = gated.median / bare.median;
    targets.judge(
        ratio <= TIMES_BARE,
        format_args!("{CROWD} at once take {ratio:.2} times bare (shim: {gated}; bare: {bare})"),
    );
    daemon.signal(Signal::SIGTERM);
    daemon.wait();
    drop((daemon, gpu));
    targets.assert_met();
}
