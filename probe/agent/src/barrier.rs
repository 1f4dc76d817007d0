//! Waiting for all the GPU work queued so far. Any thread may ask; the watch thread does the calls.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use mps_shim_probe::{Context, Error};
use mps_shim_protocol::{Code, Obstacle, Report};

use crate::link;
use crate::sys::futex;

const POLL: Duration = Duration::from_micros(500);
/// No driver has a result code this high.
const MISSING_SYMBOL: u32 = u32::MAX;

static BARRIER: Barrier = Barrier {
    ticket: AtomicU32::new(0),
    expected: AtomicU32::new(0),
    served: AtomicU32::new(0),
    failure: AtomicU32::new(0),
    covered: AtomicU32::new(0),
    calls: AtomicU64::new(0),
    is_idle: AtomicBool::new(false),
    polling_for: AtomicU32::new(0),
    blocking_for: AtomicU32::new(0),
};

/// Whether the supervisor was last told that GPU work is running.
static WORK_IS_RUNNING: AtomicBool = AtomicBool::new(false);

/// The asker writes the first two fields, and the watch thread the rest.
struct Barrier {
    /// Odd while a barrier is wanted. A new value withdraws the request before it.
    ticket: AtomicU32,
    /// How many contexts the asker expects. If the watch thread can reach fewer, it answers at once
    /// without waiting.
    expected: AtomicU32,
    served: AtomicU32,
    /// The last barrier's error code, and how many contexts it covered.
    failure: AtomicU32,
    covered: AtomicU32,
    calls: AtomicU64,
    is_idle: AtomicBool,
    /// The ticket for which the watch thread has got past the driver's locks and is polling. The
    /// next field is the same for a blocking wait.
    polling_for: AtomicU32,
    blocking_for: AtomicU32,
}

#[derive(Clone, Copy)]
pub struct Ticket(u32);

pub enum Progress {
    /// The watch thread is in calls that return at once unless another thread holds a driver lock.
    Starting,
    Polling,
    /// The watch thread is in a call that shows no progress until the GPU is done.
    Blocking,
    /// The barrier is over. `Ok` has the number of contexts that it covered.
    Done(Result<usize, Obstacle>),
}

pub fn request(expected_contexts: usize) -> Ticket {
    BARRIER.expected.store(expected_contexts as u32, SeqCst);
    let next = |ticket: u32| (ticket + 1) | 1;
    let previous = BARRIER.ticket.fetch_update(SeqCst, SeqCst, |ticket| Some(next(ticket)));
    futex::wake_all(&BARRIER.ticket);
    Ticket(next(previous.unwrap_or_default()))
}

pub fn withdraw() {
    let _ = BARRIER.ticket.fetch_update(SeqCst, SeqCst, |ticket| Some(ticket.next_multiple_of(2)));
}

/// Tells the supervisor when GPU work is first seen running, or has ended. A process that ends
/// while its work is seen to run counts as stuck.
pub fn report_work(is_running: bool) {
    if WORK_IS_RUNNING.swap(is_running, SeqCst) != is_running {
        link::send(&Report::Work { is_running });
    }
}

/// Grows with each driver call that the watch thread gets through.
pub fn calls() -> u64 {
    BARRIER.calls.load(SeqCst)
}

pub fn count_call() {
    BARRIER.calls.fetch_add(1, SeqCst);
}

/// Whether the watch thread is outside the driver.
pub fn is_idle() -> bool {
    BARRIER.is_idle.load(SeqCst)
}

/// The watch thread's sleep, cut short by a request.
pub fn await_request(timeout: Duration) -> Option<Ticket> {
    let served = BARRIER.served.load(SeqCst);
    let pending = |ticket: u32| (ticket % 2 == 1 && ticket != served).then_some(Ticket(ticket));
    let seen = BARRIER.ticket.load(SeqCst);
    pending(seen).or_else(|| {
        BARRIER.is_idle.store(true, SeqCst);
        futex::wait(&BARRIER.ticket, seen, Some(timeout));
        BARRIER.is_idle.store(false, SeqCst);
        pending(BARRIER.ticket.load(SeqCst))
    })
}

impl Ticket {
    /// Polls the barrier until `give_up` returns `Some`. That function is given the progress, and
    /// the time since the watch thread last finished a driver call.
    pub fn wait<T>(self, mut give_up: impl FnMut(Progress, Duration) -> Option<T>) -> T {
        let (mut seen, mut since) = (calls(), Instant::now());
        loop {
            let served = BARRIER.served.load(SeqCst);
            if calls() != seen {
                (seen, since) = (calls(), Instant::now());
            }
            let progress = self.progress(served);
            match progress {
                Progress::Starting => {}
                Progress::Polling | Progress::Blocking => report_work(true),
                Progress::Done(_) => report_work(false),
            }
            if let Some(outcome) = give_up(progress, since.elapsed()) {
                return outcome;
            }
            futex::wait(&BARRIER.served, served, Some(POLL));
        }
    }

    fn progress(self, served: u32) -> Progress {
        if served >= self.0 {
            Progress::Done(match BARRIER.failure.load(SeqCst) {
                0 => Ok(BARRIER.covered.load(SeqCst) as usize),
                MISSING_SYMBOL => Err(Obstacle::MissingSymbol),
                code => Err(Obstacle::Driver(Code(code))),
            })
        } else if BARRIER.blocking_for.load(SeqCst) == self.0 {
            Progress::Blocking
        } else if BARRIER.polling_for.load(SeqCst) == self.0 {
            Progress::Polling
        } else {
            Progress::Starting
        }
    }

    pub fn expected_contexts(self) -> usize {
        BARRIER.expected.load(SeqCst) as usize
    }

    fn is_wanted(self) -> bool {
        BARRIER.ticket.load(SeqCst) == self.0
    }

    /// Publishes the watch thread's answer, unless the request has been withdrawn.
    pub fn answer(self, covered: Result<usize, Error>) {
        if self.is_wanted() {
            let failure = covered
                .as_ref()
                .err()
                .map(|error| error.code().map_or(MISSING_SYMBOL, |code| code.0));
            BARRIER.failure.store(failure.unwrap_or(0), SeqCst);
            BARRIER.covered.store(covered.unwrap_or(0) as u32, SeqCst);
            BARRIER.served.store(self.0, SeqCst);
            futex::wake_all(&BARRIER.served);
        }
    }

    /// On the watch thread: returns once the context's queued work is done, or the request is
    /// withdrawn.
    pub fn await_work(self, context: &Context) -> Result<(), Error> {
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
                BARRIER.blocking_for.store(self.0, SeqCst);
                let waited = context.synchronize_beside_capture();
                count_call();
                BARRIER.blocking_for.store(0, SeqCst);
                return waited;
            }
            recorded => recorded?,
        };
        count_call();
        while self.is_wanted() && !event.is_complete()? {
            count_call();
            BARRIER.polling_for.store(self.0, SeqCst);
            futex::wait(&BARRIER.ticket, self.0, Some(POLL));
        }
        Ok(())
    }
}
