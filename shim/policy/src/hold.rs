//! How long the supervisor keeps a dead client's memory mapped.

use std::time::{Duration, Instant};

use nix::unistd::Pid;

/// Covers the one kernel, of up to 1 s, that can be running after an exit that did not wait.
const BRIEF_HOLD: Duration = Duration::from_millis(1100);

/// A dead client's UVM descriptors, kept open while its last kernels may still be running.
pub struct Hold {
    pub pid: Pid,
    since: Instant,
    length: Duration,
    had_queue: bool,
}

impl Hold {
    pub fn new(pid: Pid, since: Instant, length: Duration, had_queue: bool) -> Option<Self> {
        (!length.is_zero()).then_some(Self { pid, since, length, had_queue })
    }

    /// When the hold ends. `prefers_brief` shortens it if the client left no queue: a workload that
    /// is still running may need the memory back, and one that has succeeded should not be kept
    /// waiting.
    pub fn until(&self, prefers_brief: bool) -> Instant {
        let is_brief = prefers_brief && !self.had_queue;
        self.since + if is_brief { self.length.min(BRIEF_HOLD) } else { self.length }
    }
}
