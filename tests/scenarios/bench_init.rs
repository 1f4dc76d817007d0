//! What the shim costs as an init, with no GPU in use. Only a release build gives fair figures.

use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use mps_shim_tests::{Footprint, Gpu, Spawn, Spread, Targets, setting, stage};

const TIMES_TINI: f64 = 2.5;
const PRIVATE_KIB: u64 = 1024;
const SETTLING: Duration = Duration::from_secs(2);
const REST: Duration = Duration::from_secs(15);

fn milliseconds(command: &mut Command) -> f64 {
    let start = Instant::now();
    let status = command.stderr(Stdio::null()).status().expect("tini is installed");
    let took = start.elapsed();
    assert!(status.success(), "{command:?} gave {status}");
    took.as_secs_f64() * 1000.0
}

#[test]
#[ignore = "a measurement"]
fn wall_time_against_tini() {
    let (mut tini, mut shim) = (Command::new("tini"), Command::new(stage().shim()));
    tini.args(["-s", "--", "true"]);
    shim.args(["run", "--mps", "off", "--", "true"]);
    let pairs = setting("ROUNDS", 1000);
    let (tini, shim): (Vec<_>, Vec<_>) =
        (0..pairs).map(|_| (milliseconds(&mut tini), milliseconds(&mut shim))).unzip();
    let (tini, shim) = (Spread::of(&tini), Spread::of(&shim));
    let (ratio, mut targets) = (shim.median / tini.median, Targets::default());
    targets.judge(
        ratio <= TIMES_TINI,
        format_args!("{ratio:.2} times tini, {pairs} pairs (shim: {shim}; tini: {tini})"),
    );
    targets.assert_met();
}

#[test]
#[ignore = "a measurement"]
fn supervisor_at_rest() {
    let (gpu, mut targets) = (Gpu::start(), Targets::default());
    let shim = gpu.shim("run --mps require --listen 0 -- tenant idle").start();
    shim.expect_stdout("idle");
    thread::sleep(SETTLING);
    let before = Footprint::of(shim.pid());
    thread::sleep(REST);
    let Footprint { resident_kib, private_kib, switches, .. } = Footprint::of(shim.pid());
    targets.judge(
        private_kib <= PRIVATE_KIB,
        format_args!("{private_kib} KiB of private memory at rest, of {resident_kib} resident"),
    );
    let wake_ups = switches.abs_diff(before.switches);
    targets.judge(wake_ups == 0, format_args!("{wake_ups} wake-ups in {REST:?} with no client"));
    drop((shim, gpu));
    targets.assert_met();
}
