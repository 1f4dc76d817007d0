//! For benchmarks, which say each figure at once and go on past a failure, since GPU time is short.

use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};
use std::str::FromStr;
use std::{env, io};

use crate::is_real_gpu;
use crate::safety::is_skip;

/// Prints past the test runner's capture, and says where the figure is from.
pub fn publish(figure: impl Display) {
    let place = if is_real_gpu() { "GPU" } else { "no GPU" };
    let _ = nix::unistd::write(io::stdout(), format!("[{place}] {figure}\n").as_bytes());
}

/// Gives nothing if the harness fails in it. The failure is printed as usual.
pub fn attempt<T>(part: impl FnOnce() -> T) -> Option<T> {
    match panic::catch_unwind(AssertUnwindSafe(part)) {
        Err(skip) if is_skip(&*skip) => panic::resume_unwind(skip),
        outcome => outcome.ok(),
    }
}

/// The number in `MPS_SHIM_TEST_<name>`.
pub fn setting<T: FromStr>(name: &str, default: T) -> T {
    let name = format!("MPS_SHIM_TEST_{name}");
    match env::var(&name).unwrap_or_default().trim() {
        "" => default,
        text => text.parse().unwrap_or_else(|_| panic!("{name} is a whole number, not {text:?}")),
    }
}

#[derive(Default)]
pub struct Targets {
    missed: Vec<String>,
}

impl Targets {
    pub fn judge(&mut self, is_met: bool, figure: impl Display) {
        publish(format_args!("{}: {figure}", if is_met { "met" } else { "MISSED" }));
        if !is_met {
            self.missed.push(figure.to_string());
        }
    }

    /// Drop the GPU first, or a miss prints the daemon's log.
    #[track_caller]
    pub fn assert_met(self) {
        assert!(self.missed.is_empty(), "missed:\n{}", self.missed.join("\n"));
    }
}
