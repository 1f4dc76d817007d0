//! One CUDA process, from its agent's first word to its departure.

use std::time::{Duration, Instant};

use mps_shim_protocol::{ClientState, Departure, Escrow, Order, Report};
use nix::unistd::Pid;

use crate::event::{Action, ClientId, Note};
use crate::rules::{OnFault, Rules};
use crate::turn::Turn;

/// An exit under escrow waits up to 2 s for the GPU. A process that outlives this has not exited.
pub const LONGEST_EXIT: Duration = Duration::from_millis(2500);
/// An exit that took longer than this was waiting for queued work.
const IDLE_EXIT: Duration = Duration::from_millis(150);
/// Covers the one kernel, of up to 1 s, that can be running after an exit that did not wait.
const BRIEF_HOLD: Duration = Duration::from_millis(1100);

pub struct Client {
    pub pid: Pid,
    pub command: String,
    pub state: ClientState,
    pub step: Step,
    /// How it will have left, once that is known.
    pub fate: Option<Departure>,
    /// It was killed, or is otherwise known not to have waited for its work.
    pub left_work: bool,
    pub last_beat: Option<Instant>,
    /// The last beat, or the last change of its contexts.
    pub last_progress: Instant,
    pub is_stalled: bool,
    /// When it was first told of a stop.
    pub asked_at: Option<Instant>,
    pub unlinked_at: Option<Instant>,
    pub poisoned_at: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Working,
    Arming {
        until: Instant,
    },
    Armed,
    /// Frozen at `until` unless it has parked by then.
    Draining {
        until: Instant,
    },
    Parked,
    /// Cannot be drained, and is about to be frozen.
    Stuck,
    Frozen,
    Killed,
}

/// A dead client's UVM descriptors, kept open while its last kernels may still be running.
pub struct Hold {
    pub pid: Pid,
    since: Instant,
    length: Duration,
    had_queue: bool,
}

impl Hold {
    pub fn new(pid: Pid, since: Instant, length: Duration, had_queue: bool) -> Option<Self> {
        (!length.is_zero()).then_some(Self { pid, since, length, had_queue })
    }

    /// A workload that runs on may need the memory back, and one that has succeeded is waited for.
    pub fn until(&self, is_pressed: bool) -> Instant {
        let is_brief = is_pressed && !self.had_queue;
        self.since + if is_brief { self.length.min(BRIEF_HOLD) } else { self.length }
    }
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
        }
    }

    pub fn hear(&mut self, report: Report, turn: &mut Turn) {
        let (pid, is_draining) = (self.pid, self.is_draining());
        let is_armed = matches!(self.step, Step::Arming { .. } | Step::Armed);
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
            Report::Armed if is_armed => self.step = Step::Armed,
            // An armed client drains unasked when its signal comes.
            Report::Parked if is_draining || is_armed => self.step = Step::Parked,
            Report::Quiet { parkings } if is_draining || self.step == Step::Frozen => {
                self.fate = Some(Departure::Drained);
                turn.note(Note::Quiet { pid, parkings });
                self.kill(turn);
            }
            Report::CannotDrain(obstacle) => {
                turn.note(Note::CannotDrain { pid, obstacle });
                if is_draining {
                    self.step = Step::Stuck;
                }
            }
            Report::Leaving { drained: true, of_signal } => {
                self.fate = Some(if of_signal { Departure::Drained } else { Departure::Exited });
            }
            Report::Leaving { drained: false, .. } => self.left_work = true,
            Report::Descriptors
            | Report::Destination(_)
            | Report::MemoryLimit { .. }
            | Report::Armed
            | Report::Parked
            | Report::Quiet { .. } => {}
        }
    }

    /// Takes its drain a step further. One that begins now has `until` to park.
    pub fn drain(&mut self, id: ClientId, until: Instant, turn: &mut Turn) {
        self.asked_at.get_or_insert(turn.now);
        match self.step {
            Step::Killed => {}
            _ if self.is_wholly_poisoned() => self.kill(turn),
            Step::Working | Step::Arming { .. } | Step::Armed => {
                self.step = Step::Draining { until };
                turn.act(Action::Tell { client: id, order: Order::Drain });
            }
            Step::Draining { until } if turn.now >= until => self.step = Step::Stuck,
            Step::Draining { .. } | Step::Parked | Step::Stuck | Step::Frozen => {}
        }
    }

    pub fn kill(&mut self, turn: &mut Turn) {
        self.step = Step::Killed;
        turn.signal(self.pid, libc::SIGKILL);
    }

    pub fn is_linked(&self) -> bool {
        self.unlinked_at.is_none()
    }

    pub fn is_poisoned(&self) -> bool {
        self.state.fault.is_some()
    }

    /// With several GPUs, those that have not faulted may still be running its work.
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

    /// When `--on-fault clients` next acts on it.
    pub fn ends_at(&self, rules: &Rules) -> Option<Instant> {
        let is_due =
            rules.on_fault == OnFault::Clients && self.is_linked() && self.step != Step::Killed;
        let drain = if self.step == Step::Working { Duration::ZERO } else { rules.drain_timeout };
        Some(self.poisoned_at.filter(|_| is_due)? + rules.fault_grace + drain)
    }

    pub fn hold(&self, length: Duration, now: Instant) -> Option<Hold> {
        let may_have_work =
            self.departure() == Departure::Abrupt && self.state.escrow != Escrow::Pending;
        let had_queue = self.left_work || now - self.unlinked_at? > IDLE_EXIT;
        Hold::new(self.pid, now, length, had_queue).filter(|_| may_have_work)
    }
}
