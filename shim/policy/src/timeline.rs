//! When the steps of one stop are due.

use std::time::{Duration, Instant};

use crate::event::{Cause, Note};
use crate::turn::Turn;

pub struct Timeline {
    pub cause: Cause,
    pub began: Instant,
    /// When the workload's time to leave by itself ends, and its clients are drained.
    pub drain_at: Instant,
    pub deadline: Instant,
    /// The stop signal. `None` after a fault, since a handler might save a checkpoint from a
    /// poisoned GPU.
    pub signal: Option<i32>,
    /// Whether the stop was requested from outside, at its beginning or later.
    pub was_requested: bool,
}

impl Timeline {
    pub fn begin(cause: Cause, turn: &mut Turn) -> Self {
        let (began, rules) = (turn.now, turn.rules);
        let ask = |received| {
            (Some(rules.stop_signal.unwrap_or(received)), rules.stop_timeout - rules.drain_timeout)
        };
        let (signal, first_step) = match cause {
            Cause::Fault(_) => (None, rules.fault_grace),
            Cause::Signal(received) => ask(received),
            _ => ask(libc::SIGTERM),
        };
        let (drain_at, deadline) = (began + first_step, began + first_step + rules.drain_timeout);
        turn.note(Note::Stopping { cause: cause.clone(), deadline_in: deadline - began });
        Self { was_requested: cause.is_request(), cause, began, drain_at, deadline, signal }
    }

    pub fn next_step(&self, now: Instant) -> Option<Instant> {
        [self.drain_at, self.deadline].into_iter().find(|&time| time > now)
    }

    /// Adds a cause that arose during the stop. It can shorten the stop, but never makes it longer.
    pub fn add_cause(&mut self, cause: &Cause, turn: &Turn) {
        self.was_requested |= cause.is_request();
        if let Cause::Fault(_) = cause {
            self.signal = None;
            self.drain_at = self.drain_at.min(turn.now + turn.rules.fault_grace);
        } else if cause.is_request() && self.signal.is_none() {
            let first_step = turn.rules.stop_timeout - turn.rules.drain_timeout;
            self.drain_at = self.drain_at.min(turn.now + first_step);
        }
        self.deadline = self.drain_at + turn.rules.drain_timeout;
    }

    /// Gives the workload `asked` from now, as far as `--max-stop-timeout` allows.
    pub fn extend(&mut self, asked: Duration, turn: &mut Turn) {
        if self.signal.is_none() {
            return turn.note(Note::ExtensionRefused("a client is poisoned"));
        }
        if turn.now >= self.drain_at {
            return turn.note(Note::ExtensionRefused("the drain has begun; ask earlier"));
        }
        let latest = self.began + turn.rules.max_stop_timeout - turn.rules.drain_timeout;
        let granted = asked.min(latest - turn.now);
        self.drain_at = self.drain_at.max(turn.now + granted);
        self.deadline = self.drain_at + turn.rules.drain_timeout;
        turn.note(Note::Extended { asked, granted, deadline_in: self.deadline - turn.now });
    }
}
