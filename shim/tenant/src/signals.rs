use std::io;

use futures_util::StreamExt;
use nix::sys::signal::{SigSet, Signal};
use signal_hook_tokio::Signals;

use super::input::{Input, Inputs};

/// False for the signals that speak of the shim itself, and those that nobody can catch.
pub fn is_catchable(signal: i32) -> bool {
    use libc::{
        SIGBUS, SIGFPE, SIGILL, SIGKILL, SIGPIPE, SIGSEGV, SIGSTOP, SIGSYS, SIGTRAP, SIGTTIN,
        SIGTTOU, SIGXFSZ,
    };
    let own = [
        SIGKILL, SIGSTOP, SIGILL, SIGFPE, SIGSEGV, SIGBUS, SIGTRAP, SIGSYS, SIGPIPE, SIGXFSZ,
        SIGTTIN, SIGTTOU,
    ];
    (1..32).contains(&signal) && !own.contains(&signal) || signal >= libc::SIGRTMIN()
}

pub fn catch(inputs: Inputs) -> io::Result<()> {
    let mut signals = Signals::new((1..=libc::SIGRTMAX()).filter(|&signal| is_catchable(signal)))?;
    // The shim logs from the terminal's background, and a log file that is too big must not end it.
    [Signal::SIGTTIN, Signal::SIGTTOU, Signal::SIGXFSZ]
        .into_iter()
        .try_for_each(mps_shim_linux::signal::ignore)?;
    mps_shim_linux::inherited::release_signals(Some(SigSet::empty()));
    tokio::task::spawn_local(async move {
        while let Some(signal) = signals.next().await {
            let _ = inputs.send(Input::Signal(signal));
        }
    });
    Ok(())
}
