//! What has become of the workload and its orphans. The gate's probe has an owner, and is not among them.

use std::os::unix::process::ExitStatusExt;

use mps_shim_console::exit::Exit;
use mps_shim_linux::child::reap_orphans;
use nix::unistd::Pid;

pub enum Change {
    Ended(Exit),
    Stopped { signal: i32 },
}

/// Reaps every child that has ended, and tells of those that have stopped.
pub fn changes() -> impl Iterator<Item = (Pid, Change)> {
    reap_orphans().into_iter().map(|(pid, status)| {
        let change = match (status.stopped_signal(), status.signal()) {
            (Some(signal), _) => Change::Stopped { signal },
            (None, Some(signal)) => Change::Ended(Exit::Signal(signal)),
            (None, None) => Change::Ended(Exit::Code(status.code().unwrap_or(0) as u8)),
        };
        (pid, change)
    })
}
