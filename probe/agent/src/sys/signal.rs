//! Signal handlers by number, since nix knows no real-time signals.

use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};
use std::{mem, ptr};

use nix::sys::signal::SigSet;

/// Must be async-signal-safe.
pub type Handler = extern "C" fn(c_int);

pub fn has_default_action(signal: c_int) -> bool {
    action(signal).is_some_and(|action| action.sa_sigaction == libc::SIG_DFL)
}

/// Whether its handler has the flags of one that cleans up after a crash and raises the signal again.
/// A handler that asks a program to stop has no use for all three.
pub fn has_crash_handler(signal: c_int) -> bool {
    const FLAGS: c_int = libc::SA_RESETHAND | libc::SA_NODEFER | libc::SA_ONSTACK;
    action(signal).is_some_and(|action| {
        action.sa_flags & FLAGS == FLAGS && action.sa_sigaction != libc::SIG_IGN
    })
}

pub fn is_handled_by(signal: c_int, handler: Handler) -> bool {
    action(signal).is_some_and(|action| action.sa_sigaction == handler as usize)
}

pub fn handle(signal: c_int, handler: Handler) {
    set_action(signal, handler as usize);
}

pub fn restore_default(signal: c_int) {
    set_action(signal, libc::SIG_DFL);
}

pub fn send_to_thread(thread: i32, signal: c_int) {
    // SAFETY: takes no pointer, and reaches only threads of this process.
    unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, signal) };
}

/// Ends the process as if the signal had never been caught.
pub fn die_of(signal: c_int) -> ! {
    restore_default(signal);
    raise_here(signal);
    // The init of a pid namespace cannot signal itself to death.
    // SAFETY: takes no pointer.
    unsafe { libc::_exit(128 + signal) }
}

/// Delivers the signal to this thread, even if the thread has it blocked.
pub fn raise_here(signal: c_int) {
    let mut only = *SigSet::empty().as_ref();
    // SAFETY: the set is a live, initialized local.
    unsafe {
        libc::sigaddset(&mut only, signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &only, ptr::null_mut());
        libc::raise(signal);
    }
}

/// A signal's handler and flags, kept where a signal handler or a forked child can read them.
pub struct SavedAction {
    handler: AtomicUsize,
    flags: AtomicI32,
}

impl SavedAction {
    pub const fn new() -> Self {
        Self { handler: AtomicUsize::new(libc::SIG_DFL), flags: AtomicI32::new(0) }
    }

    pub fn save(&self, signal: c_int) {
        if let Some(action) = action(signal) {
            self.handler.store(action.sa_sigaction, SeqCst);
            self.flags.store(action.sa_flags, SeqCst);
        }
    }

    pub fn is_in_force(&self, signal: c_int) -> bool {
        action(signal).is_some_and(|action| action.sa_sigaction == self.handler.load(SeqCst))
    }

    pub fn restore(&self, signal: c_int) {
        install(signal, self.handler.load(SeqCst), self.flags.load(SeqCst), SigSet::empty());
    }
}

fn action(signal: c_int) -> Option<libc::sigaction> {
    // SAFETY: all zeroes is a valid `sigaction`, and the pointer is to a live local.
    unsafe {
        let mut current: libc::sigaction = mem::zeroed();
        (libc::sigaction(signal, ptr::null(), &mut current) == 0).then_some(current)
    }
}

fn set_action(signal: c_int, handler: libc::sighandler_t) {
    // Go needs SA_ONSTACK, and sets it on its SIGURG handler. Elsewhere the alternate stack may be
    // too small, or gone: Rust's `exit` unmaps the main thread's.
    let on_stack = action(libc::SIGURG).map_or(0, |action| action.sa_flags & libc::SA_ONSTACK);
    // The full mask keeps the workload's own handlers off a parked thread.
    install(signal, handler, libc::SA_RESTART | on_stack, SigSet::all());
}

fn install(signal: c_int, handler: libc::sighandler_t, flags: c_int, mask: SigSet) {
    // SAFETY: as in `action`. The handler is the default, a `Handler`, or one that the program had
    // installed with these same flags.
    unsafe {
        let mut new: libc::sigaction = mem::zeroed();
        (new.sa_sigaction, new.sa_flags, new.sa_mask) = (handler, flags, *mask.as_ref());
        libc::sigaction(signal, &new, ptr::null_mut());
    }
}
