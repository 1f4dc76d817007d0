//! Catches a signal that would kill the process, so that the process can drain first.

use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use crate::park;
use crate::state::AGENT;
use crate::sys::rehearsal;
use crate::sys::signal::{self, SavedAction};

static CAUGHT: AtomicI32 = AtomicI32::new(0);
static STOP_SIGNAL: Trap = Trap::new();
/// A launcher may answer any stop signal by sending SIGTERM to its ranks.
static TERMINATION: Trap = Trap::new();

/// One signal that we catch.
struct Trap {
    /// 0 while it is not armed.
    signal: AtomicI32,
    replaced: SavedAction,
}

impl Trap {
    const fn new() -> Self {
        Self { signal: AtomicI32::new(0), replaced: SavedAction::new() }
    }

    fn of(signal: c_int) -> &'static Self {
        if signal == libc::SIGTERM { &TERMINATION } else { &STOP_SIGNAL }
    }

    fn arm(&self, signal: c_int) {
        if self.signal.load(SeqCst) == signal && signal::is_handled_by(signal, on_stop_signal) {
            return;
        }
        self.disarm();
        if would_kill(signal) {
            self.replaced.save(signal);
            self.signal.store(signal, SeqCst);
            signal::handle(signal, on_stop_signal);
        }
    }

    fn disarm(&self) {
        let armed = self.signal.swap(0, SeqCst);
        if armed != 0 && signal::is_handled_by(armed, on_stop_signal) {
            self.replaced.restore(armed);
        }
    }
}

/// Catches this signal and SIGTERM, but only where they would kill the process.
pub fn arm(signal: c_int) {
    Trap::of(signal).arm(signal);
    if signal != libc::SIGTERM {
        TERMINATION.arm(libc::SIGTERM);
    }
}

fn would_kill(signal: c_int) -> bool {
    use libc::{SIGCHLD, SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
    let kills_by_default =
        ![SIGCHLD, SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH].contains(&signal);
    // LLVM, which `torch.compile` loads, installs a one-shot handler that puts the earlier action
    // back and raises the signal again. Only a rehearsal tells whether that action kills.
    let handler_kills = || signal::has_crash_handler(signal) && rehearsal::dies_of(signal);
    kills_by_default && (signal::has_default_action(signal) || handler_kills())
}

/// Async-signal-safe.
pub fn disarm() {
    [&STOP_SIGNAL, &TERMINATION].into_iter().for_each(Trap::disarm);
}

pub fn is_armed() -> bool {
    [&STOP_SIGNAL, &TERMINATION].iter().any(|trap| trap.signal.load(SeqCst) != 0)
}

pub fn caught_signal() -> Option<c_int> {
    Some(CAUGHT.load(SeqCst)).filter(|&signal| signal != 0)
}

/// Parks at once: a thread that returned would see its `sleep` cut short, and might act on that.
extern "C" fn on_stop_signal(signal: c_int) {
    // The program has installed a handler since, and that one calls whichever it replaced.
    if !signal::is_handled_by(signal, on_stop_signal)
        && !Trap::of(signal).replaced.is_in_force(signal)
    {
        return;
    }
    if AGENT.is_in_child() {
        signal::die_of(signal);
    }
    if CAUGHT.swap(signal, SeqCst) == 0 {
        park::start_round();
    }
    park::wait_until_released(signal);
}
