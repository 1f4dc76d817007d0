//! One CUDA process, from the connection of its agent to its departure.

use std::time::{Duration, Instant};

use mps_shim_protocol::{ClientState, Departure, Escrow, Order, Report};
use nix::unistd::Pid;

use crate::event::{Action, ClientId, Note};
use crate::hold::Hold;
use crate::rules::{OnFault, Rules};
use crate::turn::Turn;

/// An exit under escrow waits up to 2 s for the GPU. A process that outlives this has not exited.
pub const LONGEST_EXIT: Duration = Duration::from_millis(2500);
/// An exit that took longer than this was waiting for queued work.
const IDLE_EXIT: Duration = Duration::from_millis(150);
/// Work that has been seen running for less than this is not called stuck before the deadline.
const SHORTEST_LONG_WAIT: Duration = Duration::from_secs(2);

pub struct Client {
    pub pid: Pid,
    pub command: String,
    pub state: ClientState,
    pub step: Step,
    /// The kind of departure to record for the client, once that is known.
    pub fate: Option<Departure>,
    /// The client was killed, or is otherwise known not to have waited for its GPU work.
    pub left_work: bool,
    pub last_beat: Option<Instant>,
    /// The time of the last heartbeat, or of the last change in the client's contexts.
    pub last_progress: Instant,
    pub is_stalled: bool,
    /// When the client was first told of a stop.
    pub asked_at: Option<Instant>,
    pub unlinked_at: Option<Instant>,
    pub poisoned_at: Option<Instant>,
    /// When the client was chosen to be ended, to bring its tenant within its memory budget.
    pub evicted_at: Option<Instant>,
    /// The agent has caught a fatal signal, of which the client will die after its drain.
    pub is_signalled: bool,
    /// Since when the agent has seen GPU work running, during a drain or an exit.
    pub work_seen_since: Option<Instant>,
    /// That work has run for so long that the client counts as stuck if it ends now, for any
    /// reason.
    pub has_waited_long: bool,
    /// When the agent last reported that the client, though not parked, has no work on the GPU.
    pub idle_at: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Working,
    Arming {
        until: Instant,
    },
    Armed,
    /// The client is frozen at `until` unless it has parked by then. A drain that the agent began
    /// on a signal has no such deadline yet.
    Draining {
        until: Option<Instant>,
    },
    Parked,
    /// Parked with no work on the GPU, until its tenant's other clients are too.
    Quiet {
        since: Instant,
        is_frozen: bool,
    },
    /// The drain has failed, so the client is about to be frozen.
    Undrainable,
    Frozen,
    /// The client was quiet, and has been told to die of the signal that it caught.
    Dismissed,
    Killed,
}

impl Client {
    pub fn new(pid: Pid, command: String, now: Instant) -> Self {
        Self {
            pid,
            command,
            state: ClientState::default(),
            step: Step::Working,
            fate: None,
            left_work: false,
            last_beat: None,
            last_progress: now,
            is_stalled: false,
            asked_at: None,
            unlinked_at: None,
            poisoned_at: None,
            evicted_at: None,
            is_signalled: false,
            work_seen_since: None,
            has_waited_long: false,
            idle_at: None,
        }
    }

    pub fn apply_report(&mut self, report: Report, turn: &mut Turn) {
        let (pid, is_draining) = (self.pid, self.is_draining());
        let is_arming = matches!(self.step, Step::Arming { .. });
        match report {
            Report::State(state) => {
                self.state = ClientState { fault: self.state.fault.or(state.fault), ..state };
                self.poisoned_at = self.poisoned_at.or(self.state.fault.and(Some(turn.now)));
                self.last_progress = turn.now;
            }
            Report::Beat { .. } => {
                (self.last_beat, self.last_progress) = (Some(turn.now), turn.now)
            }
            Report::Limitation(text) => turn.note(Note::Limitation { pid, text }),
            Report::Armed if is_arming => self.step = Step::Armed,
            Report::Signalled => {
                self.is_signalled = true;
                self.asked_at.get_or_insert(turn.now);
                if self.runs_on() {
                    self.step = Step::Draining { until: None };
                }
            }
            Report::Parked if is_draining => self.step = Step::Parked,
            Report::Work { is_running: true } if self.step != Step::Frozen => {
                self.work_seen_since.get_or_insert(turn.now);
            }
            Report::Work { is_running: false } => self.forget_work(turn),
            Report::Quiet { parkings } if is_draining || self.step == Step::Frozen => {
                self.step = Step::Quiet { since: turn.now, is_frozen: self.step == Step::Frozen };
                self.fate = Some(Departure::Drained);
                self.forget_work(turn);
                turn.note(Note::Quiet { pid, parkings });
            }
            Report::Idle => self.idle_at = Some(turn.now),
            Report::CannotDrain(obstacle) => {
                turn.note(Note::CannotDrain { pid, obstacle });
                if is_draining {
                    self.step = Step::Undrainable;
                }
            }
            Report::Leaving { drained: true, of_signal } if !self.is_stuck() => {
                self.fate = Some(if of_signal { Departure::Drained } else { Departure::Exited });
            }
            Report::Leaving { drained: false, of_signal } => {
                self.left_work = true;
                // An exit gives up early where another thread keeps launching.
                if self.has_waited_long || (of_signal && self.work_seen_since.is_some()) {
                    self.declare_stuck(turn);
                }
                self.forget_work(turn);
            }
            Report::Descriptors
            | Report::Destination(_)
            | Report::OwnLimits(_)
            | Report::MemoryLimit { .. }
            | Report::Armed
            | Report::Parked
            | Report::Work { .. }
            | Report::Quiet { .. }
            | Report::Leaving { .. } => {}
        }
    }

    /// Starts or advances the client's drain. A drain with no deadline yet must park by `until`.
    pub fn drain(&mut self, id: ClientId, until: Instant, turn: &mut Turn) {
        self.asked_at.get_or_insert(turn.now);
        match self.step {
            Step::Killed => {}
            _ if self.is_wholly_poisoned() => self.kill(turn),
            Step::Working | Step::Arming { .. } | Step::Armed => {
                self.step = Step::Draining { until: Some(until) };
                turn.act(Action::Tell { client: id, order: Order::Drain });
            }
            Step::Draining { until: None } => self.step = Step::Draining { until: Some(until) },
            Step::Draining { until: Some(until) } if turn.now >= until => {
                self.step = Step::Undrainable
            }
            _ => {}
        }
    }

    /// Lets a quiet client run for `length`. Until it is quiet again, it counts as having GPU work.
    pub fn give_turn(&mut self, id: ClientId, length: Duration, turn: &mut Turn) {
        (self.step, self.fate, self.work_seen_since) = (Step::Parked, None, Some(turn.now));
        turn.act(Action::Tell { client: id, order: Order::TakeTurn { length } });
    }

    /// Ends a quiet client, by the signal that it caught if possible, and otherwise by SIGKILL.
    pub fn dismiss(&mut self, id: ClientId, turn: &mut Turn) {
        if self.is_signalled && matches!(self.step, Step::Quiet { is_frozen: false, .. }) {
            self.step = Step::Dismissed;
            turn.act(Action::Tell { client: id, order: Order::Leave });
        } else {
            self.kill(turn);
        }
    }

    /// A frozen agent cannot report that the client's work has ended, so that work is forgotten.
    pub fn freeze(&mut self, turn: &mut Turn) {
        self.step = Step::Frozen;
        self.forget_work(turn);
    }

    /// Reports a stuck client before killing it, so that the daemon knows before the client dies.
    pub fn kill(&mut self, turn: &mut Turn) {
        if self.work_seen_since.is_some() {
            self.declare_stuck(turn);
        }
        self.step = Step::Killed;
        turn.signal(self.pid, libc::SIGKILL);
    }

    /// Records that the agent's socket has closed: the client is dying, or has called `exec`. Its
    /// work may be waiting for a launch that a parked peer will never make.
    pub fn unlink(&mut self, has_parked_peer: bool, turn: &mut Turn) {
        self.unlinked_at = Some(turn.now);
        if self.has_waited_long || (has_parked_peer && self.work_seen_since.is_some()) {
            self.declare_stuck(turn);
        }
    }

    fn declare_stuck(&mut self, turn: &mut Turn) {
        if !self.is_wholly_poisoned() && !self.is_stuck() {
            self.fate = Some(Departure::Stuck);
            turn.note(Note::Stuck(self.pid));
        }
    }

    fn forget_work(&mut self, turn: &mut Turn) {
        self.work_seen_since = None;
        if std::mem::take(&mut self.has_waited_long) && !self.is_stuck() {
            turn.note(Note::LongWait { pid: self.pid, is_waiting: false });
        }
    }

    /// When the client's wait for the GPU will have lasted long enough for it to count as stuck.
    pub fn long_wait_at(&self, rules: &Rules) -> Option<Instant> {
        let is_open = !self.has_waited_long && self.is_linked() && self.step != Step::Killed;
        Some(
            self.work_seen_since.filter(|_| is_open)? + rules.drain_timeout.max(SHORTEST_LONG_WAIT),
        )
    }

    fn is_stuck(&self) -> bool {
        self.fate == Some(Departure::Stuck)
    }

    /// Whether the client's threads still run freely.
    pub fn runs_on(&self) -> bool {
        matches!(self.step, Step::Working | Step::Arming { .. } | Step::Armed)
    }

    pub fn quiet_since(&self) -> Option<Instant> {
        if let Step::Quiet { since, .. } = self.step { Some(since) } else { None }
    }

    pub fn is_linked(&self) -> bool {
        self.unlinked_at.is_none()
    }

    pub fn is_poisoned(&self) -> bool {
        self.state.fault.is_some()
    }

    /// Whether the client has faulted and has no other GPU, which might still be running its work.
    pub fn is_wholly_poisoned(&self) -> bool {
        self.is_poisoned() && self.state.gpus.len() <= 1
    }

    pub fn departure(&self) -> Departure {
        if self.is_wholly_poisoned() {
            Departure::Poisoned
        } else {
            self.fate.unwrap_or(Departure::Abrupt)
        }
    }

    pub fn is_draining(&self) -> bool {
        matches!(self.step, Step::Draining { .. } | Step::Parked)
    }

    pub fn stalls_at(&self, timeout: Option<Duration>) -> Option<Instant> {
        let beats = self.step == Step::Working
            && self.is_linked()
            && self.fate.is_none()
            && !self.is_poisoned();
        Some(self.last_progress + timeout.filter(|_| beats && !self.state.gpus.is_empty())?)
    }

    pub fn eviction_deadline(&self, rules: &Rules) -> Option<Instant> {
        let is_due = self.is_linked() && self.step != Step::Killed;
        Some(self.evicted_at.filter(|_| is_due)? + rules.drain_timeout)
    }

    /// When `--on-fault clients` next drains or kills this client, if it is poisoned.
    pub fn ends_at(&self, rules: &Rules) -> Option<Instant> {
        let is_due =
            rules.on_fault == OnFault::Clients && self.is_linked() && self.step != Step::Killed;
        let drain = if self.step == Step::Working { Duration::ZERO } else { rules.drain_timeout };
        Some(self.poisoned_at.filter(|_| is_due)? + rules.fault_grace + drain)
    }

    pub fn hold(&self, length: Duration, now: Instant) -> Option<Hold> {
        let may_have_work = matches!(self.departure(), Departure::Abrupt | Departure::Stuck)
            && self.state.escrow != Escrow::Pending;
        let had_queue = self.left_work || self.is_stuck() || now - self.unlinked_at? > IDLE_EXIT;
        Hold::new(self.pid, now, length, had_queue).filter(|_| may_have_work)
    }
}
