//! The drain on an ordinary `exit`. It parks nobody, since later exit handlers may join threads.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use mps_shim_protocol::Report;

use crate::barrier::{self, Progress};
use crate::handshake::{self, Handshake};
use crate::state::AGENT;
use crate::sys::{current_contexts, hooks};
use crate::{link, park, threads};

/// With no context there is nothing to drain, and the watch thread may be hanging in `cuInit`.
const IDLE_PATIENCE: Duration = Duration::from_millis(200);
/// More driver calls than a barrier takes on idle contexts. Calls are counted because time would
/// depend on the CPU's load.
const CALLS_WHEN_IDLE: u64 = 40;

/// Exit handlers run newest first, so calling this again moves ours ahead of the CUDA runtime's.
pub fn register() {
    hooks::at_exit(drain_before_exit);
}

extern "C" fn drain_before_exit() {
    if AGENT.is_in_child() || AGENT.is_exiting.swap(true, SeqCst) {
        return;
    }
    // A thread released in mid-drain has reached `exit`. The drain decides how the process ends.
    while park::has_begun() {
        std::thread::sleep(Duration::from_secs(1));
    }
    let _ = std::panic::catch_unwind(|| {
        let mut drained = await_gpu();
        let handshakes_end = Instant::now() + handshake::PATIENCE;
        while let Some(handshake) = Handshake::find_before(handshakes_end) {
            handshake.await_end();
            drained = drained && await_gpu();
        }
        link::send(&Report::Leaving { drained, of_signal: false })
    });
}

fn await_gpu() -> bool {
    let (began, timing) = (Instant::now(), link::timing());
    // With no count, the contexts in reach are still waited for, but may not be all that there are.
    let counted = threads::count_contexts();
    let contexts = counted.unwrap_or(0);
    let has_nothing = contexts == 0 && !AGENT.driver_is_up.load(SeqCst);
    // `exit` from a signal handler may hold a driver lock itself, and then nothing ever moves.
    let patience = if has_nothing { IDLE_PATIENCE } else { timing.drain };

    current_contexts::note();
    let await_barrier = |most_calls: u64| {
        let calls = barrier::calls();
        barrier::request(0).wait(|progress, stuck_for| match progress {
            Progress::Done(covered) => Some(covered.is_ok_and(|covered| covered >= contexts)),
            Progress::Starting if stuck_for > patience => Some(has_nothing),
            Progress::Polling if barrier::calls() - calls > most_calls => Some(false),
            _ => (began.elapsed() > timing.stop).then_some(false),
        })
    };
    // The second barrier finds work only if another thread is still launching.
    let drained = await_barrier(u64::MAX) && (has_nothing || await_barrier(CALLS_WHEN_IDLE));
    if !park::has_begun() {
        barrier::withdraw();
        current_contexts::forget_all();
    }
    if let Err(obstacle) = counted {
        link::send(&Report::CannotDrain(obstacle));
    }
    drained && counted.is_ok()
}
