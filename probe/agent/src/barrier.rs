//! Waiting for all the GPU work queued so far. Any thread may ask; the watch thread does the calls.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use mps_shim_probe::{Context, Error};
use mps_shim_protocol::{Code, Obstacle};

use crate::sys::futex;

const POLL: Duration = Duration::from_micros(500);
/// No driver has a result code this high.
const MISSING_SYMBOL: u32 = u32::MAX;

/// Odd while a barrier is wanted. A new value withdraws the request before it.
static TICKET: AtomicU32 = AtomicU32::new(0);
/// With fewer contexts than this in reach, the asker would rather know at once than wait.
static EXPECTED: AtomicU32 = AtomicU32::new(0);
static SERVED: AtomicU32 = AtomicU32::new(0);
/// The last barrier's error code, and how many contexts it covered.
static FAILURE: AtomicU32 = AtomicU32::new(0);
static COVERED: AtomicU32 = AtomicU32::new(0);
static CALLS: AtomicU64 = AtomicU64::new(0);
static IS_IDLE: AtomicBool = AtomicBool::new(false);
/// The ticket for which the watch thread has got past the driver's locks, by either way of waiting.
static POLLING_FOR: AtomicU32 = AtomicU32::new(0);
static BLOCKING_FOR: AtomicU32 = AtomicU32::new(0);

#[derive(Clone, Copy)]
pub struct Ticket(u32);

pub enum Progress {
    /// In calls that return at once unless another thread holds a lock.
    Starting,
    Polling,
    /// In a call that shows no progress until the GPU is done.
    Blocking,
    /// With the number of contexts covered.
    Done(Result<usize, Obstacle>),
}

pub fn request(expected_contexts: usize) -> Ticket {
    EXPECTED.store(expected_contexts as u32, SeqCst);
    let next = |ticket: u32| (ticket + 1) | 1;
    let previous =
        TICKET.fetch_update(SeqCst, SeqCst, |ticket| Some(next(ticket))).unwrap_or_default();
    futex::wake_all(&TICKET);
    Ticket(next(previous))
}

pub fn withdraw() {
    let _ = TICKET.fetch_update(SeqCst, SeqCst, |ticket| Some(ticket.next_multiple_of(2)));
}

/// Grows with each driver call that the watch thread gets through.
pub fn calls() -> u64 {
    CALLS.load(SeqCst)
}

pub fn count_call() {
    CALLS.fetch_add(1, SeqCst);
}

/// Whether the watch thread is outside the driver.
pub fn is_idle() -> bool {
    IS_IDLE.load(SeqCst)
}

/// The watch thread's sleep, cut short by a request.
pub fn await_request(timeout: Duration) -> Option<Ticket> {
    let pending =
        |ticket: u32| (ticket % 2 == 1 && ticket != SERVED.load(SeqCst)).then_some(Ticket(ticket));
    let seen = TICKET.load(SeqCst);
    pending(seen).or_else(|| {
        IS_IDLE.store(true, SeqCst);
        futex::wait(&TICKET, seen, Some(timeout));
        IS_IDLE.store(false, SeqCst);
        pending(TICKET.load(SeqCst))
    })
}

impl Ticket {
    /// Waits until `give_up`, given how long the watch thread has been stuck, has something to say.
    pub fn wait<T>(self, mut give_up: impl FnMut(Progress, Duration) -> Option<T>) -> T {
        let (mut seen, mut since) = (calls(), Instant::now());
        loop {
            let served = SERVED.load(SeqCst);
            if calls() != seen {
                (seen, since) = (calls(), Instant::now());
            }
            if let Some(outcome) = give_up(self.progress(served), since.elapsed()) {
                return outcome;
            }
            futex::wait(&SERVED, served, Some(POLL));
        }
    }

    fn progress(self, served: u32) -> Progress {
        if served >= self.0 {
            Progress::Done(match FAILURE.load(SeqCst) {
                0 => Ok(COVERED.load(SeqCst) as usize),
                MISSING_SYMBOL => Err(Obstacle::MissingSymbol),
                code => Err(Obstacle::Driver(Code(code))),
            })
        } else if BLOCKING_FOR.load(SeqCst) == self.0 {
            Progress::Blocking
        } else if POLLING_FOR.load(SeqCst) == self.0 {
            Progress::Polling
        } else {
            Progress::Starting
        }
    }

    pub fn expected_contexts(self) -> usize {
        EXPECTED.load(SeqCst) as usize
    }

    fn is_wanted(self) -> bool {
        TICKET.load(SeqCst) == self.0
    }

    /// Publishes the watch thread's answer, unless the request has been withdrawn.
    pub fn answer(self, covered: Result<usize, Error>) {
        if self.is_wanted() {
            let failure = covered
                .as_ref()
                .err()
                .map(|error| error.code().map_or(MISSING_SYMBOL, |code| code.0));
            FAILURE.store(failure.unwrap_or(0), SeqCst);
            COVERED.store(covered.unwrap_or(0) as u32, SeqCst);
            SERVED.store(self.0, SeqCst);
            futex::wake_all(&SERVED);
        }
    }

    /// On the watch thread: returns once the context's queued work is done, or nobody cares.
    pub fn outlast(self, context: &Context) -> Result<(), Error> {
        if !self.is_wanted() {
            return Ok(());
        }
        context.check()?;
        // Each needless call lets a released thread launch once more.
        if !self.is_wanted() {
            return Ok(());
        }
        let event = match context.mark_all() {
            Err(error) if error.code().is_none_or(|code| code == Code::CAPTURE_IN_PROGRESS) => {
                // A capture, or a driver without `cuCtxRecordEvent`.
                BLOCKING_FOR.store(self.0, SeqCst);
                let waited = context.synchronize_beside_capture();
                count_call();
                BLOCKING_FOR.store(0, SeqCst);
                return waited;
            }
            recorded => recorded?,
        };
        count_call();
        while self.is_wanted() && !event.is_complete()? {
            count_call();
            POLLING_FOR.store(self.0, SeqCst);
            futex::wait(&TICKET, self.0, Some(POLL));
        }
        Ok(())
    }
}
