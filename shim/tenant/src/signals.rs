//! Every signal that the shim is sent becomes an input.

use std::io;

use futures_util::StreamExt;
use libc::{
    SIGBUS, SIGCHLD, SIGFPE, SIGILL, SIGKILL, SIGPIPE, SIGSEGV, SIGSTOP, SIGSYS, SIGTRAP, SIGTTIN,
    SIGTTOU, SIGXFSZ,
};
use mps_shim_linux::{inherited, packet, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use signal_hook_tokio::Signals;
use tokio::task::spawn_local;

use super::input::{Input, Inputs};

/// Whether `--stop-on` may name this signal. It may not name one that cannot be caught, or one that
/// the kernel raises about the shim itself.
pub fn can_stop_on(signal: i32) -> bool {
    let own = [
        SIGKILL, SIGSTOP, SIGILL, SIGFPE, SIGSEGV, SIGBUS, SIGTRAP, SIGSYS, SIGPIPE, SIGXFSZ,
        SIGTTIN, SIGTTOU, SIGCHLD,
    ];
    (1..32).contains(&signal) && !own.contains(&signal) || signal >= libc::SIGRTMIN()
}

/// The signals that are only forwarded stay blocked, which costs no handler and shows who sent
/// each. It also lets the shim log from a terminal's background. A real fault still kills.
pub fn catch(stop_on: &[i32], inputs: Inputs) -> io::Result<()> {
    let handled = [stop_on, &[SIGCHLD]].concat();
    handled.iter().copied().for_each(inherited::remember_action);
    let mut signals = Signals::new(&handled)?;
    let blocked = signal::all_but(&handled);
    let queue = SignalFd::with_flags(&blocked, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    let queue = packet::watched(queue)?;
    inherited::release_signals(Some(blocked));

    let forwarded = inputs.clone();
    spawn_local(async move {
        while let Some(signal) = signals.next().await {
            let _ = inputs.send(Input::Signal(signal));
        }
    });
    spawn_local(async move {
        while let Ok(mut ready) = queue.readable().await {
            match queue.get_ref().read_signal() {
                Ok(Some(signal)) if is_about_the_shim(&signal) => {}
                Ok(Some(signal)) => drop(forwarded.send(Input::Signal(signal.ssi_signo as i32))),
                Ok(None) | Err(_) => ready.clear_ready(),
            }
            tokio::task::yield_now().await;
        }
    });
    Ok(())
}

/// Whether the shim caused the signal itself, by writing to a closed pipe or a full file, or by its
/// process group's use of the terminal.
fn is_about_the_shim(signal: &siginfo) -> bool {
    signal.ssi_code == libc::SI_USER && signal.ssi_pid == std::process::id()
        || signal.ssi_code == libc::SI_KERNEL && !can_stop_on(signal.ssi_signo as i32)
}
