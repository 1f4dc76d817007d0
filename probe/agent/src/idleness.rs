//! Tells whether a process that is not parked has any work on the GPU.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::sleep;
use std::time::Duration;

use mps_shim_probe::{Context, Result};
use mps_shim_protocol::Report;

use crate::{link, threads};

/// An event that has no work before it completes within this.
const EVENT_TIME: Duration = Duration::from_millis(2);

static IS_ASKED: AtomicBool = AtomicBool::new(false);

pub fn ask() {
    IS_ASKED.store(true, SeqCst);
}

/// On the watch thread, with the primary contexts. A process that has others is never called idle.
pub fn answer_if_asked<'a>(contexts: impl ExactSizeIterator<Item = &'a Context>) {
    if !IS_ASKED.swap(false, SeqCst) || threads::count_contexts() != Ok(contexts.len()) {
        return;
    }
    let Ok(events) = contexts.map(Context::mark_all).collect::<Result<Vec<_>>>() else { return };
    sleep(EVENT_TIME);
    if events.iter().all(|event| event.is_complete() == Ok(true)) {
        link::send(&Report::Idle);
    }
}
