//! Signal handlers that hand their signal on, as those of libraries do.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::OnceLock;

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction};

use crate::Outcome;

static EARLIER: OnceLock<(Signal, SigAction)> = OnceLock::new();

/// As LLVM's does, it puts the earlier action back and raises the signal again.
pub fn reraise(signal: Signal) -> Outcome {
    extern "C" fn handler(_: c_int) {
        if let Some((signal, earlier)) = EARLIER.get() {
            // SAFETY: the action was in force before.
            let _ = unsafe { sigaction(*signal, earlier) };
            let _ = SigSet::all().thread_unblock().and_then(|()| raise(*signal));
        }
    }
    install(signal, handler, SaFlags::SA_RESETHAND | SaFlags::SA_NODEFER | SaFlags::SA_ONSTACK)
}

/// It calls the earlier handler if there was one, and otherwise does nothing.
pub fn chain(signal: Signal) -> Outcome {
    extern "C" fn handler(number: c_int) {
        if let Some(SigHandler::Handler(earlier)) = EARLIER.get().map(|(_, it)| it.handler()) {
            earlier(number);
        }
        let _ = nix::unistd::write(std::io::stdout(), b"chained\n");
    }
    install(signal, handler, SaFlags::SA_RESTART)
}

fn install(signal: Signal, handler: extern "C" fn(c_int), flags: SaFlags) -> Outcome {
    let action = SigAction::new(SigHandler::Handler(handler), flags, SigSet::empty());
    // SAFETY: both handlers above are async-signal-safe.
    let earlier = unsafe { sigaction(signal, &action) }?;
    Ok(EARLIER.set((signal, earlier)).map_err(|_| "only one such handler can be installed")?)
}
