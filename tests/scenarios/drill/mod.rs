//! `mps-shim drill`.

mod fault;
mod interruptions;
mod judging;
mod refusals;

use std::process::Command;

use mps_shim_tests::{Daemon, Gpu, Setup, Spawn};
use serde_json::Value;

/// A queue that still stands when a loaded machine gets round to the blow.
const ONCE: &str = "--rounds 1 --control-rounds 1 --queue 800ms";

fn idle_gpu() -> Setup {
    Gpu::setup().daemon(Daemon::NotStarted)
}

#[track_caller]
fn report(drill: &mut Command) -> (i32, Value) {
    let done = drill.finish();
    (done.status, serde_json::from_str(&done.stdout).unwrap_or_else(|_| panic!("{done:?}")))
}

/// A `PATH` on which `dmesg` is this shell script.
pub fn path_with_dmesg(gpu: &Gpu, script: &str) -> String {
    // A child writes it, since a file that another test's fork holds open cannot be executed.
    let write = r#"printf '#!/bin/sh\n%s\n' "$0" >dmesg && chmod 755 dmesg && echo "$PWD:$PATH""#;
    let done = gpu.command("sh").args(["-c", write, script]).current_dir(gpu.directory()).finish();
    done.stdout.trim().into()
}
