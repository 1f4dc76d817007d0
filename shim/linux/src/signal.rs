//! Signals by number, since nix knows no real-time ones.
#![allow(unsafe_code)]

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::{
    SaFlags, SigAction, SigHandler, SigSet, SigmaskHow, Signal, raise, sigaction,
};
use nix::unistd::{Pid, Uid, geteuid, seteuid};

pub fn send(pid: Pid, signal: i32) -> nix::Result<()> {
    // SAFETY: takes no pointer.
    Errno::result(unsafe { libc::kill(pid.as_raw(), signal) }).map(drop)
}

/// Sends the signal as `user`. Without `CAP_KILL`, even root may signal only its own user's
/// processes.
pub fn send_as(user: Uid, pid: Pid, signal: i32) -> nix::Result<()> {
    let (own, dumpable, death) = (geteuid(), prctl::get_dumpable()?, prctl::get_pdeathsig()?);
    seteuid(user)?;
    let sent = send(pid, signal);
    seteuid(own)?;
    // A change of user resets the dumpable flag and the parent-death signal.
    prctl::set_dumpable(dumpable).and(prctl::set_pdeathsig(death)).and(sent)
}

pub fn all_but(signals: &[i32]) -> SigSet {
    let mut set = *SigSet::all().as_ref();
    // SAFETY: the set is a live, initialized local.
    unsafe {
        signals.iter().for_each(|&signal| _ = libc::sigdelset(&mut set, signal));
        SigSet::from_sigset_t_unchecked(set)
    }
}

/// Stops this process as Ctrl-Z would. Returns at once where no shell could continue it.
pub fn suspend() -> nix::Result<()> {
    let default = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
    // SAFETY: the only handler installed is the one that was there before.
    unsafe {
        let handler = sigaction(Signal::SIGTSTP, &default)?;
        let mask = SigSet::from(Signal::SIGTSTP).thread_swap_mask(SigmaskHow::SIG_UNBLOCK)?;
        raise(Signal::SIGTSTP)?;
        mask.thread_set_mask()?;
        sigaction(Signal::SIGTSTP, &handler).map(drop)
    }
}
