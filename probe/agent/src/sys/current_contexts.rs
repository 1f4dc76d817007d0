//! Contexts seen to be current in a thread that is standing still.
//!
//! No driver call lists a process's contexts, so this is how a drain finds those that are not primary.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use mps_shim_probe::{Context, Driver};

static DRIVER: OnceLock<Driver> = OnceLock::new();
static SEEN: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; 64];

pub fn remember_driver(driver: Driver) {
    DRIVER.get_or_init(|| driver);
}

/// Records the calling thread's current context. The thread must then wait for the barrier, so that
/// the context stays current.
pub fn note() {
    let Some(context) = DRIVER.get().and_then(|driver| driver.current_context()) else {
        return;
    };
    let address = context.address();
    for slot in &SEEN {
        if slot
            .compare_exchange(0, address, SeqCst, SeqCst)
            .err()
            .is_none_or(|held| held == address)
        {
            return;
        }
    }
}

/// Must be called before the threads that noted their contexts run again.
pub fn forget_all() {
    SEEN.iter().for_each(|slot| slot.store(0, SeqCst));
}

pub fn all(driver: Driver) -> impl Iterator<Item = Context> {
    let addresses = SEEN.iter().map(|slot| slot.load(SeqCst)).filter(|&address| address != 0);
    // SAFETY: each is current in a waiting thread. Should that thread be released in mid-barrier,
    // the barrier's ticket is withdrawn too, and it ends after the call that it is in.
    addresses.map(move |address| unsafe { Context::borrow(driver, address) })
}
