//! Signals by number, since nix knows no real-time ones.
#![allow(unsafe_code)]

use nix::errno::Errno;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction};
use nix::unistd::Pid;

pub fn send(pid: Pid, signal: i32) -> nix::Result<()> {
    // SAFETY: takes no pointer.
    Errno::result(unsafe { libc::kill(pid.as_raw(), signal) }).map(drop)
}

pub fn ignore(signal: Signal) -> nix::Result<()> {
    // SAFETY: installs no handler.
    unsafe { nix::sys::signal::signal(signal, SigHandler::SigIgn) }.map(drop)
}

/// Stops this process as Ctrl-Z would. Returns at once where no shell could continue it.
pub fn suspend() -> nix::Result<()> {
    let default = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
    // SAFETY: the only handler installed is the one that was there before.
    unsafe {
        let handler = sigaction(Signal::SIGTSTP, &default)?;
        raise(Signal::SIGTSTP)?;
        sigaction(Signal::SIGTSTP, &handler).map(drop)
    }
}

/// `waitpid` for any child, with the raw status: nix loses a child that a real-time signal killed.
pub fn next_child_change() -> Option<(Pid, i32)> {
    let mut status = 0;
    // SAFETY: the pointer is to a live local.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG | libc::WUNTRACED) };
    (pid > 0).then(|| (Pid::from_raw(pid), status))
}
