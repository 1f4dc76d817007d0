use mps_shim_console::exit::Exit;
use nix::unistd::Pid;
use rustix::process::{WaitId, WaitIdOptions, WaitOptions, wait, waitid};

pub enum Change {
    Ended(Exit),
    Stopped { signal: i32 },
}

/// Reaps every child that has ended, and tells of those that have stopped.
pub fn changes() -> impl Iterator<Item = (Pid, Change)> {
    // Not through nix, which loses a child that a real-time signal killed.
    let next = || wait(WaitOptions::NOHANG | WaitOptions::UNTRACED).ok()?;
    std::iter::from_fn(next).map(|(pid, status)| {
        let change = match (status.stopping_signal(), status.terminating_signal()) {
            (Some(signal), _) => Change::Stopped { signal },
            (None, Some(signal)) => Change::Ended(Exit::Signal(signal)),
            (None, None) => Change::Ended(Exit::Code(status.exit_status().unwrap_or(0) as u8)),
        };
        (Pid::from_raw(pid.as_raw_pid()), change)
    })
}

/// Exact, whereas a scan of `/proc` can miss a process that forks and exits during it.
pub fn has_children() -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    waitid(WaitId::All, options).err() != Some(rustix::io::Errno::CHILD)
}
