//! Holds the workload's threads in a signal handler, so that they queue no more work.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::thread::{sleep, yield_now};
use std::time::{Duration, Instant};

use mps_shim_protocol::Obstacle;
use nix::errno::Errno;
use nix::unistd::gettid;

use crate::sys::{current_contexts, futex, origin, signal};
use crate::threads;

const MAX_THREADS: usize = 8192;
/// A thread that is still asleep after this long has the signal blocked.
const SLEEPER_PATIENCE: Duration = Duration::from_millis(2);
/// A running thread gets longer to answer the signal, since it may only be waiting for a CPU.
const RUNNER_PATIENCE: Duration = Duration::from_millis(100);
const DEPARTURE_PATIENCE: Duration = Duration::from_millis(5);

/// Counts parkings and releases, and is odd during a parking.
static ROUND: AtomicU32 = AtomicU32::new(0);
static WAITING: AtomicUsize = AtomicUsize::new(0);
/// An entry for each thread that has answered the signal, in the encoding of `arrival`.
static ARRIVALS: [AtomicU64; MAX_THREADS] = [const { AtomicU64::new(0) }; MAX_THREADS];
static ARRIVAL_COUNT: AtomicUsize = AtomicUsize::new(0);
static NOTE_CONTEXTS: AtomicBool = AtomicBool::new(false);

fn park_signal() -> c_int {
    libc::SIGRTMAX() - 1
}

fn arrival(round: u32, thread: i32, is_parked: bool) -> u64 {
    u64::from(round) << 33 | u64::from(is_parked) << 32 | u64::from(thread.cast_unsigned())
}

/// Whether the process has begun the drain from which it never returns.
pub fn has_begun() -> bool {
    ROUND.load(SeqCst) != 0
}

pub fn start_round() {
    ROUND.fetch_or(1, SeqCst);
}

/// The signal handler. The driver's own threads answer it and run on.
pub extern "C" fn wait_until_released(_: c_int) {
    let round = ROUND.load(SeqCst);
    if round.is_multiple_of(2) {
        return;
    }
    let errno = Errno::last_raw();
    let parks = !origin::driver_started_this_thread();
    if parks && NOTE_CONTEXTS.load(SeqCst) {
        current_contexts::note();
    }
    WAITING.fetch_add(1, SeqCst);
    if let Some(slot) = ARRIVALS.get(ARRIVAL_COUNT.fetch_add(1, SeqCst)) {
        slot.store(arrival(round, gettid().as_raw(), parks), SeqCst);
    }
    while parks && ROUND.load(SeqCst) == round {
        futex::wait(&ROUND, round, None);
    }
    WAITING.fetch_sub(1, SeqCst);
    Errno::set_raw(errno);
}

/// A count of the threads that are not parked. Two equal censuses at rest show that no thread ran
/// between them.
#[derive(Default, PartialEq, Eq)]
pub struct Census {
    unparked: usize,
    running: usize,
    switches: u64,
    pub contexts: usize,
    /// The driver has a thread for the program's host callbacks.
    pub has_callbacks: bool,
}

impl Census {
    pub fn is_at_rest(&self) -> bool {
        self.running == 0
    }
}

pub struct Parking {
    signalled: [i32; MAX_THREADS],
    count: usize,
}

impl Parking {
    pub fn begin() -> Self {
        signal::handle(park_signal(), wait_until_released);
        start_round();
        Self { signalled: [0; MAX_THREADS], count: 0 }
    }

    /// From the next parking on, each thread notes its current context. That is a driver call in
    /// a signal handler, so it is made only where the primary contexts are not all that there are.
    /// False if this was asked for already.
    pub fn note_contexts(&self) -> bool {
        !NOTE_CONTEXTS.swap(true, SeqCst)
    }

    /// Parks every thread that can be parked, new ones included.
    pub fn settle(&mut self) -> Result<Census, Obstacle> {
        let began = Instant::now();
        loop {
            let (census, found_new) = self.survey()?;
            let patience =
                if census.is_at_rest() && !found_new { SLEEPER_PATIENCE } else { RUNNER_PATIENCE };
            if census.unparked == 0 || began.elapsed() > patience {
                return Ok(census);
            }
            sleep(Duration::from_micros(100));
        }
    }

    /// Lets the threads run during `meanwhile`, so that one can leave a lock that it holds.
    pub fn release(&mut self, meanwhile: impl FnOnce()) {
        current_contexts::forget_all();
        ARRIVAL_COUNT.store(0, SeqCst);
        ROUND.fetch_add(1, SeqCst);
        futex::wake_all(&ROUND);
        let began = Instant::now();
        while WAITING.load(SeqCst) > 0 && began.elapsed() < DEPARTURE_PATIENCE {
            yield_now();
        }
        meanwhile();
        start_round();
        // Signal the threads that are already known, since listing them again would take far longer
        // than the release.
        for &thread in &self.signalled[..self.count] {
            signal::send_to_thread(thread, park_signal());
        }
    }

    fn survey(&mut self) -> Result<(Census, bool), Obstacle> {
        let round = ROUND.load(SeqCst);
        let known = self.count;
        let mut census = Census::default();
        threads::for_each(|thread| {
            if self.count < MAX_THREADS && !self.signalled[..self.count].contains(&thread.id) {
                self.signalled[self.count] = thread.id;
                self.count += 1;
                signal::send_to_thread(thread.id, park_signal());
            }
            let has_arrived = |is_parked| {
                let mut arrivals = ARRIVALS.iter().take(ARRIVAL_COUNT.load(SeqCst));
                arrivals.any(|slot| slot.load(SeqCst) == arrival(round, thread.id, is_parked))
            };
            let is_parked = has_arrived(true);
            // A program can give a thread of its own the name that the driver's have.
            let is_namesake = is_parked && origin::can_tell_driver_threads();
            census.contexts += usize::from(thread.has_context_name && !is_namesake);
            census.has_callbacks |= has_arrived(false) && !thread.has_driver_name;
            if !is_parked && !has_arrived(false) {
                census.unparked += 1;
                census.running += usize::from(thread.is_running);
                census.switches += thread.switches;
            }
        })?;
        Ok((census, self.count > known))
    }
}
