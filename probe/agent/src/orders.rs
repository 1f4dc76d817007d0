//! The link thread: carries out the supervisor's orders.

use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::{Duration, Instant};

use mps_shim_protocol::{Obstacle, Order, Report};

use crate::drain::Drain;
use crate::link::{self, Link};
use crate::state::AGENT;
use crate::sys::{descriptor, signal};
use crate::{arming, idleness, route};

/// How soon we notice that the workload has closed our socket.
const IDLE_POLL: Duration = Duration::from_millis(250);
/// An armed agent polls for a caught signal, since the handler has no descriptor that it could
/// trust to wake this thread with.
const ARMED_POLL: Duration = Duration::from_millis(1);
/// How long past the stop's deadline a parked process waits for a supervisor that may have died.
const ABANDONED_AFTER: Duration = Duration::from_secs(5);
/// A process that waits for admission cannot leave `cuInit` to act on its stop signal. Its handlers
/// and its other threads get this long.
const QUEUED_GRACE: Duration = Duration::from_millis(500);
/// Time for the workload to print its own error.
const FAULT_GRACE: Duration = Duration::from_millis(500);
const LAST_WORDS: &[u8] =
    b"mps-shim: killing this process: its CUDA context is poisoned, and it has no supervisor\n";

pub fn serve(mut link: Option<Link>) {
    let mut armed_at: Option<Instant> = None;
    loop {
        if let Some(signal) = arming::caught_signal() {
            drain_and_die(link.as_ref(), signal);
        }
        AGENT.is_alone.store(link.is_none(), SeqCst);
        let stopping_in_queue = armed_at.filter(|_| route::awaits_admission());
        if stopping_in_queue.is_some_and(|began| began.elapsed() > QUEUED_GRACE) {
            drain_and_die(link.as_ref(), libc::SIGTERM);
        }
        if armed_at.take_if(|time| time.elapsed() > link::timing().stop).is_some() {
            arming::disarm();
        }
        let is_urgent = arming::is_armed() || stopping_in_queue.is_some();
        let patience = if is_urgent { ARMED_POLL } else { IDLE_POLL };
        match link.as_ref().map(|link| link.receive(patience)) {
            Some(Ok(Some(Order::Arm { signal }))) => {
                arming::arm(signal);
                armed_at = Some(Instant::now());
                link::send(&Report::Armed);
            }
            Some(Ok(Some(Order::Drain))) => drain_and_await_kill(link.as_ref()),
            Some(Ok(Some(Order::ReportIfIdle))) => idleness::ask(),
            Some(Ok(Some(Order::AwaitAdmission))) => route::note_queued(),
            Some(Ok(Some(Order::Limit { variables }))) => route::note_limits(variables),
            Some(Ok(Some(Order::Proceed { pipe_directory }))) => route::note_answer(pipe_directory),
            Some(Ok(_)) => {}
            Some(Err(link::Lost)) => link = None,
            None if AGENT.is_poisoned.load(SeqCst) => leave_poisoned(),
            None => sleep(patience),
        }
    }
}

/// With no supervisor to kill it, a poisoned process would keep the GPU down for good.
fn leave_poisoned() -> ! {
    sleep(FAULT_GRACE);
    // Its other GPUs may still be running its work.
    let _ = drain(None, Instant::now() + link::timing().drain);
    descriptor::complain(LAST_WORDS);
    signal::die_of(libc::SIGKILL)
}

fn drain_and_die(link: Option<&Link>, signal: c_int) -> ! {
    let (began, timing) = (Instant::now(), link::timing());
    link::send(&Report::Signalled);
    let outcome = drain(link, began + timing.stop);
    if outcome.is_err() {
        sleep(timing.drain.saturating_sub(began.elapsed()));
    }
    link::send(&Report::Leaving { drained: outcome.is_ok(), of_signal: true });
    signal::die_of(signal)
}

fn drain_and_await_kill(link: Option<&Link>) -> ! {
    let give_up = Instant::now() + link::timing().stop + ABANDONED_AFTER;
    if drain(link, give_up).is_err() {
        sleep(give_up.saturating_duration_since(Instant::now()));
    }
    signal::die_of(libc::SIGKILL)
}

/// Returns once the process is quiet and has no more turns to take, or cannot be drained.
fn drain(link: Option<&Link>, deadline: Instant) -> Result<(), Obstacle> {
    let mut drain = Drain::begin();
    loop {
        let outcome = drain.await_quiet(deadline);
        link::send(
            &outcome.map_or_else(Report::CannotDrain, |parkings| Report::Quiet { parkings }),
        );
        match outcome.map(|_| link.and_then(|link| await_turn(link, deadline)))? {
            Some(length) => drain.take_turn(length),
            None => return Ok(()),
        }
    }
}

/// Waits for the next turn. `None` once the process is to leave, or has lost its supervisor. It
/// does not reconnect, since that would allocate.
fn await_turn(link: &Link, deadline: Instant) -> Option<Duration> {
    while Instant::now() < deadline && link::session().and(AGENT.link.get()).is_some() {
        match link.receive(IDLE_POLL.min(deadline - Instant::now())).ok()? {
            Some(Order::TakeTurn { length }) => return Some(length),
            Some(Order::Leave) => break,
            _ => {}
        }
    }
    None
}
