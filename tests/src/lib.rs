//! The harness for black-box scenarios. It reports every failure by panicking.

mod footprint;
mod gpu;
mod kernel_log;
mod neighbours;
mod outage;
mod process;
mod safety;
mod stage;
mod statistics;
mod tree;
mod trial;
mod witness;

use std::thread;
use std::time::{Duration, Instant};

pub use footprint::Footprint;
pub use gpu::{Daemon, Gpu, Setup, is_real_gpu};
pub use kernel_log::check as check_kernel_log;
pub use neighbours::{Neighbours, PLACES, fill};
pub use nix::sys::signal::Signal;
pub use outage::Outage;
pub use process::{Finished, Process, Spawn};
pub use safety::{harmless, name, unless_skipped, uses_gpu};
pub use stage::{Stage, stage};
pub use statistics::{Ratio, Spread};
pub use tree::{
    children, descendants, in_pid_namespace, is_alive, is_root, is_stopped, signal, wrapped,
};
pub use trial::{Targets, attempt, publish, setting};
pub use witness::{Departure, Queue, Victim, Way, Witness, departures};

/// How long any one wait may last. Only a failing scenario waits so long.
pub fn deadline() -> Duration {
    let seconds = std::env::var("MPS_SHIM_TEST_PATIENCE").ok().and_then(|text| text.parse().ok());
    Duration::from_secs(seconds.unwrap_or(60))
}

/// Polls for something that gives no event to wait on.
#[track_caller]
pub fn eventually(what: &str, mut is_true: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_true() {
        assert!(start.elapsed() < deadline(), "waited in vain until {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// Says that the scenario was skipped, past the test runner's capture of its output.
pub fn report_skip(reason: &str) {
    let line = format!("skipped {}: {reason}\n", thread::current().name().unwrap_or("a scenario"));
    let _ = nix::unistd::write(std::io::stderr(), line.as_bytes());
}

/// Skips the scenario on a real GPU.
#[macro_export]
macro_rules! needs_simulator {
    () => {
        if $crate::is_real_gpu() {
            return $crate::report_skip("it needs the simulator");
        }
    };
}

/// Skips the scenario for any user but root.
#[macro_export]
macro_rules! needs_root {
    () => {
        if !$crate::is_root() {
            return $crate::report_skip("it needs root");
        }
    };
}
