//! Brings the process to rest for good: no thread running, and no work on the GPU.

use std::hint::spin_loop;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::{Duration, Instant};

use mps_shim_protocol::{Obstacle, Report};
use nix::sys::prctl;

use crate::barrier::{self, Progress};
use crate::handshake::{self, Handshake};
use crate::link;
use crate::park::{Census, Parking};
use crate::state::AGENT;

/// How often a thread that cannot be parked may spoil a finished wait.
const RESTLESS_TRIES: u32 = 8;
/// How long the watch thread may stall while it polls the event. A stall is rare then, and a
/// needless release would refill the queue.
const POLLING_PATIENCE: Duration = Duration::from_millis(250);
/// A host callback may need a lock that a parked thread holds, and its stream then waits for ever.
/// So a program with callbacks is released after this long. Nothing tells that case from a long
/// queue, so the time doubles after every second wait.
const CALLBACK_PATIENCE: Duration = Duration::from_millis(500);
/// Enough for a slow call that holds the lock, such as the making of a context.
const LONGEST_RELEASE: Duration = Duration::from_millis(250);

/// A drain in progress. The workload's threads stay parked throughout, apart from short releases.
pub struct Drain(Parking);

impl Drain {
    pub fn begin() -> Self {
        // The usual slack of 50 µs would let a thread launch dozens of kernels in each step.
        let _ = prctl::set_timerslack(1);
        Self(Parking::begin())
    }

    /// Waits until the process has no work on the GPU, and returns the number of parkings that this
    /// took.
    pub fn await_quiet(&mut self, deadline: Instant) -> Result<u32, Obstacle> {
        let mut parkings = come_to_rest(&mut self.0, deadline)?;
        // Released threads may queue more work, so half of the time is kept for that.
        let now = Instant::now();
        let handshakes_end = now + handshake::PATIENCE.min((deadline - now) / 2);
        while let Some(handshake) = Handshake::find_before(handshakes_end) {
            // Without this report, the supervisor would freeze the process in the middle of its
            // handshake.
            link::send(&Report::Parked);
            self.0.release(|| handshake.await_end());
            parkings += come_to_rest(&mut self.0, deadline)?;
        }
        Ok(parkings)
    }

    /// Lets the threads launch what another process's kernel may be waiting for.
    pub fn take_turn(&mut self, length: Duration) {
        self.0.release(|| sleep(length));
    }
}

fn come_to_rest(parking: &mut Parking, deadline: Instant) -> Result<u32, Obstacle> {
    let (mut attempt, mut spoiled, mut callback_waits) = (Attempt(0), 0, 0);
    loop {
        let before = parking.settle()?;
        if before.contexts == 0 && !AGENT.driver_is_up.load(SeqCst) {
            return Ok(attempt.0 + 1);
        }
        let release_at = Instant::now() + CALLBACK_PATIENCE * (1 << (callback_waits / 2).min(8));
        let covered = await_gpu(attempt, &before, release_at, deadline).transpose()?;
        callback_waits += u32::from(Instant::now() > release_at);
        match covered {
            Some(covered) if covered >= before.contexts => {
                if parking.settle()? == before && before.is_at_rest() {
                    return Ok(attempt.0 + 1);
                }
                spoiled += 1;
                if spoiled == RESTLESS_TRIES {
                    return Err(Obstacle::RestlessThread);
                }
                continue;
            }
            Some(_) if !parking.note_contexts() && attempt.0 >= Attempt::CYCLE => {
                return Err(Obstacle::HiddenContext);
            }
            // A lock is held, or there is a context that we cannot reach from this parking.
            Some(_) | None => {}
        }
        barrier::withdraw();
        // The driver's lock goes to whoever waits for it, parked or not. So a thread can be caught
        // without it only in a second release, once the watch thread has stopped contending.
        parking.release(await_idle_watch);
        if before.contexts > 0 && !barrier::is_idle() {
            // A call has kept the lock while its thread ran. A launch does so while the queue is full.
            barrier::report_work(true);
            link::send(&Report::Parked);
        }
        parking.settle()?;
        parking.release(|| attempt.step());
        attempt.0 += 1;
    }
}

/// `None` if the watch thread waits for a lock that a parked thread holds, or a callback may.
fn await_gpu(
    attempt: Attempt,
    census: &Census,
    release_at: Instant,
    deadline: Instant,
) -> Option<Result<usize, Obstacle>> {
    let mut announced = !census.is_at_rest();
    barrier::request(census.contexts).wait(|progress, stuck_for| {
        let patience = match progress {
            Progress::Done(covered) => return Some(Some(covered)),
            _ if Instant::now() > deadline => return Some(Some(Err(Obstacle::OutOfTime))),
            Progress::Starting => return (stuck_for > attempt.patience()).then_some(None),
            Progress::Polling if census.has_callbacks && Instant::now() > release_at => {
                return Some(None);
            }
            Progress::Polling => POLLING_PATIENCE,
            Progress::Blocking => Duration::MAX,
        };
        announced = announced || link::send(&Report::Parked);
        (stuck_for > patience).then_some(None)
    })
}

fn await_idle_watch() {
    let began = Instant::now();
    while !barrier::is_idle() && began.elapsed() < LONGEST_RELEASE {
        sleep(Duration::from_micros(10));
    }
}

/// One try at parking a thread between two calls. That needs room in the launch queue, since a launch
/// keeps the lock while it waits for some, so each cycle begins with a parking twice as long.
#[derive(Clone, Copy)]
struct Attempt(u32);

impl Attempt {
    const CYCLE: u32 = 8;

    fn patience(self) -> Duration {
        match self.0 % Self::CYCLE {
            0 => Duration::from_millis(5 << (self.0 / Self::CYCLE).min(7)),
            _ => Duration::from_millis(3),
        }
    }

    /// Lasts a few launches, and varies so as to end at another point in one.
    fn step(self) {
        let (began, length) = (Instant::now(), Duration::from_micros(3) * (self.0 % Self::CYCLE));
        while began.elapsed() < length {
            spin_loop();
        }
    }
}
