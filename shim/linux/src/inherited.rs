//! Records the signal state, standard descriptors and limit on open files that the shim was started
//! with, so that the workload starts with the same.
#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::{mem, ptr};

use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
use nix::sys::signal::SigSet;

struct Inherited {
    mask: SigSet,
    closed: [bool; 3],
}

static INHERITED: OnceLock<Inherited> = OnceLock::new();
/// The signals that were ignored before the shim changed their actions. Bit N is for signal N + 1.
static IGNORED: AtomicU64 = AtomicU64::new(0);
static SIGNALS_ARE_HELD: AtomicBool = AtomicBool::new(false);
/// The soft and the hard limit, if the shim has raised its own.
static DESCRIPTOR_LIMITS: OnceLock<(u64, u64)> = OnceLock::new();

/// Runs before `main`, because Rust's runtime ignores SIGPIPE and opens closed standard
/// descriptors.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = record;

extern "C" fn record() {
    remember_action(libc::SIGPIPE);
    INHERITED.get_or_init(|| Inherited {
        mask: SigSet::thread_get_mask().unwrap_or(SigSet::empty()),
        // SAFETY: only asks whether the number is open.
        closed: [0, 1, 2].map(|number| unsafe { libc::fcntl(number, libc::F_GETFD) } < 0),
    });
}

/// Call this before giving the signal a handler.
pub fn remember_action(signal: i32) {
    // SAFETY: all zeroes is a valid `sigaction`, and the pointer is to a live local.
    let is_ignored = unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    };
    IGNORED.fetch_or(u64::from(is_ignored) << (signal - 1), Relaxed);
}

/// Blocks all signals until the handlers are ready. PID 1 loses a signal for which it has no
/// handler, but a blocked signal stays pending.
pub fn hold_signals() {
    SIGNALS_ARE_HELD.store(SigSet::all().thread_block().is_ok(), Relaxed);
}

/// Ends the blocking that `hold_signals` began, by setting `mask` or else the inherited mask. Only
/// the first call has an effect.
pub fn release_signals(mask: Option<SigSet>) {
    if let (true, Some(inherited)) = (SIGNALS_ARE_HELD.swap(false, Relaxed), INHERITED.get()) {
        let _ = mask.unwrap_or(inherited.mask).thread_set_mask();
    }
}

/// Raises this process's limit as far as it may, and gives the limit then in force.
pub fn raise_descriptor_limit() -> nix::Result<u64> {
    let (soft, hard) = getrlimit(RLIMIT_NOFILE)?;
    DESCRIPTOR_LIMITS.get_or_init(|| (soft, hard));
    Ok(setrlimit(RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard))
}

/// Has the child take `terminal`'s foreground, if given, and then undo what the shim has changed.
pub fn restore_in(command: &mut Command, terminal: Option<RawFd>) {
    let Some(inherited) = INHERITED.get() else { return };
    let restore = move || {
        // SAFETY: these calls take no pointer, and the child owns every descriptor that it has.
        unsafe {
            // This must happen while SIGTTOU is still blocked.
            if let Some(terminal) = terminal {
                libc::tcsetpgrp(terminal, libc::getpid());
            }
            // std restores SIGPIPE's default action, and `exec` that of each signal with a handler.
            for bit in (0..64).filter(|bit| IGNORED.load(Relaxed) >> bit & 1 == 1) {
                libc::signal(bit + 1, libc::SIG_IGN);
            }
            for (number, _) in (0..).zip(inherited.closed).filter(|&(_, closed)| closed) {
                libc::close(number);
            }
        }
        if let Some(&(soft, hard)) = DESCRIPTOR_LIMITS.get() {
            // Fails only if someone has lowered the hard limit since.
            let _ = setrlimit(RLIMIT_NOFILE, soft, hard);
        }
        Ok(inherited.mask.thread_set_mask()?)
    };
    // SAFETY: the closure makes only async-signal-safe calls, and does not allocate.
    unsafe { command.pre_exec(restore) };
}
