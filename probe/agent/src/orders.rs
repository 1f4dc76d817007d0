//! The link thread: carries out the supervisor's orders.

use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

use mps_shim_protocol::{Order, Report};

use crate::link::{self, Link};
use crate::state::AGENT;
use crate::sys::{descriptor, signal};
use crate::{drain, park, route};

/// How soon we notice that the workload has closed our socket.
const IDLE_POLL: Duration = Duration::from_millis(250);
/// The handler has no descriptor that it could trust to wake us with.
const ARMED_POLL: Duration = Duration::from_millis(1);
/// How long past the stop's deadline a parked process waits for a supervisor that may have died.
const ABANDONED_AFTER: Duration = Duration::from_secs(5);
/// A process that waits for admission cannot leave `cuInit` to act on its stop signal. Its handlers
/// and its other threads get this long.
const QUEUED_GRACE: Duration = Duration::from_millis(500);
/// For the workload to print its own error.
const FAULT_GRACE: Duration = Duration::from_millis(500);
const LAST_WORDS: &[u8] =
    b"mps-shim: killing this process: its CUDA context is poisoned, and it has no supervisor\n";

static ARMED: AtomicI32 = AtomicI32::new(0);
static CAUGHT: AtomicI32 = AtomicI32::new(0);

pub fn serve(mut link: Option<Link>) {
    let mut stop_began: Option<Instant> = None;
    while CAUGHT.load(SeqCst) == 0 {
        AGENT.is_alone.store(link.is_none(), SeqCst);
        let stopping_in_queue = stop_began.filter(|_| route::awaits_admission());
        if stopping_in_queue.is_some_and(|began| began.elapsed() > QUEUED_GRACE) {
            drain_and_die(libc::SIGTERM);
        }
        let is_urgent = ARMED.load(SeqCst) != 0 || stopping_in_queue.is_some();
        let patience = if is_urgent { ARMED_POLL } else { IDLE_POLL };
        match link.as_ref().map(|link| link.receive(patience)) {
            Some(Ok(Some(Order::Arm { signal }))) => {
                stop_began = Some(Instant::now());
                arm(signal);
            }
            Some(Ok(Some(Order::Drain))) => drain_and_await_kill(),
            Some(Ok(Some(Order::AwaitAdmission))) => route::note_queued(),
            Some(Ok(Some(Order::Proceed { pipe_directory }))) => route::note_answer(pipe_directory),
            Some(Ok(_)) => {}
            Some(Err(link::Lost)) => link = None,
            None if AGENT.is_poisoned.load(SeqCst) => leave_poisoned(),
            None => sleep(patience),
        }
    }
    drain_and_die(CAUGHT.load(SeqCst))
}

/// With no supervisor to kill it, a poisoned process would keep the GPU down for good.
fn leave_poisoned() -> ! {
    sleep(FAULT_GRACE);
    // Its other GPUs may still be running its work.
    let _ = drain::run(Instant::now() + link::timing().drain);
    descriptor::complain(LAST_WORDS);
    signal::die_of(libc::SIGKILL)
}

fn arm(signal: c_int) {
    use libc::{SIGCHLD, SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
    let kills_by_default =
        ![SIGCHLD, SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH].contains(&signal);
    if kills_by_default && signal::has_default_action(signal) {
        ARMED.store(signal, SeqCst);
        signal::handle(signal, on_stop_signal);
    }
    link::send(&Report::Armed);
}

/// Async-signal-safe.
pub fn disarm() {
    let armed = ARMED.load(SeqCst);
    if armed != 0 && signal::is_handled_by(armed, on_stop_signal) {
        signal::restore_default(armed);
    }
}

/// Parks at once: a thread that returned would see its `sleep` cut short, and might act on that.
extern "C" fn on_stop_signal(signal: c_int) {
    if AGENT.is_in_child() {
        signal::die_of(signal);
    }
    if CAUGHT.swap(signal, SeqCst) == 0 {
        park::start_round();
    }
    park::wait_until_released(signal);
}

fn drain_and_die(signal: c_int) -> ! {
    let (began, timing) = (Instant::now(), link::timing());
    let outcome = drain::run(began + timing.stop);
    if let Err(obstacle) = outcome {
        link::send(&Report::CannotDrain(obstacle));
        sleep(timing.drain.saturating_sub(began.elapsed()));
    }
    link::send(&Report::Leaving { drained: outcome.is_ok(), of_signal: true });
    signal::die_of(signal)
}

fn drain_and_await_kill() -> ! {
    let give_up = Instant::now() + link::timing().stop + ABANDONED_AFTER;
    link::send(
        &drain::run(give_up)
            .map_or_else(Report::CannotDrain, |parkings| Report::Quiet { parkings }),
    );
    sleep(give_up.saturating_duration_since(Instant::now()));
    signal::die_of(libc::SIGKILL)
}
