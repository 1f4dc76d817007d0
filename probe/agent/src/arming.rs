//! Catches a signal that would kill the process, so that the process can drain first.

use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use crate::park;
use crate::state::AGENT;
use crate::sys::rehearsal;
use crate::sys::signal::{self, SavedAction};

static ARMED: AtomicI32 = AtomicI32::new(0);
static CAUGHT: AtomicI32 = AtomicI32::new(0);
/// The action that our handler has replaced.
static REPLACED: SavedAction = SavedAction::new();

/// Leaves the signal alone if the program wants it.
pub fn arm(signal: c_int) {
    if ARMED.load(SeqCst) == signal && signal::is_handled_by(signal, on_stop_signal) {
        return;
    }
    disarm();
    if would_kill(signal) {
        REPLACED.save(signal);
        ARMED.store(signal, SeqCst);
        signal::handle(signal, on_stop_signal);
    }
}

fn would_kill(signal: c_int) -> bool {
    use libc::{SIGCHLD, SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
    let kills_by_default =
        ![SIGCHLD, SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH].contains(&signal);
    // LLVM, which `torch.compile` loads, installs a one-shot handler that puts the earlier action
    // back and raises the signal again. Only a rehearsal tells whether that action kills.
    let handler_kills = || signal::has_one_shot_handler(signal) && rehearsal::dies_of(signal);
    kills_by_default && (signal::has_default_action(signal) || handler_kills())
}

/// Async-signal-safe.
pub fn disarm() {
    let armed = ARMED.swap(0, SeqCst);
    if armed != 0 && signal::is_handled_by(armed, on_stop_signal) {
        REPLACED.restore(armed);
    }
}

pub fn is_armed() -> bool {
    ARMED.load(SeqCst) != 0
}

pub fn caught_signal() -> Option<c_int> {
    Some(CAUGHT.load(SeqCst)).filter(|&signal| signal != 0)
}

/// Parks at once: a thread that returned would see its `sleep` cut short, and might act on that.
extern "C" fn on_stop_signal(signal: c_int) {
    // The program has installed a handler since, and that one calls whichever it replaced.
    if !signal::is_handled_by(signal, on_stop_signal) && !REPLACED.is_in_force(signal) {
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
