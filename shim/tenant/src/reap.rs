use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use mps_shim_console::exit::Exit;
use mps_shim_linux::signal::next_child_change;
use nix::errno::Errno;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

pub enum Change {
    Ended(Exit),
    Stopped { signal: i32 },
}

/// Reaps every child that has ended, and tells of those that have stopped.
pub fn changes() -> impl Iterator<Item = (Pid, Change)> {
    std::iter::from_fn(next_child_change).map(|(pid, raw)| {
        let status = ExitStatus::from_raw(raw);
        let change = match (status.stopped_signal(), status.signal()) {
            (Some(signal), _) => Change::Stopped { signal },
            (None, Some(signal)) => Change::Ended(Exit::Signal(signal)),
            (None, None) => Change::Ended(Exit::Code(status.code().unwrap_or_default() as u8)),
        };
        (pid, change)
    })
}

/// Exact, whereas a scan of `/proc` can miss a process that forks and exits during it.
pub fn has_children() -> bool {
    waitid(Id::All, WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT)
        != Err(Errno::ECHILD)
}
