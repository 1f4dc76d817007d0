//! The timeline of one stop.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::{Cause, Note, Turn};

/// After the last client, a `tee` gets this long to finish by itself.
const LINGER: Duration = Duration::from_millis(200);

pub struct Stop {
    pub cause: Cause,
    pub began: Instant,
    /// When step 1 ends and clients are drained.
    pub drain_at: Instant,
    pub deadline: Instant,
    /// `None` after a fault, lest a handler save a checkpoint from a poisoned GPU.
    pub signal: Option<i32>,
    pub asked: BTreeSet<Pid>,
    /// Orphans from before the stop, known from the first scan. The main process may still need them.
    pub daemons: Option<BTreeSet<Pid>>,
    pub frozen: BTreeSet<Pid>,
    pub last_saw_client: Option<Instant>,
    pub is_overdue: bool,
}

impl Stop {
    pub fn begin(cause: Cause, turn: &mut Turn) -> Self {
        let (now, rules) = (turn.now, turn.rules);
        let ask = |received| {
            (Some(rules.stop_signal.unwrap_or(received)), rules.stop_timeout - rules.drain_timeout)
        };
        let (signal, first_step) = match cause {
            Cause::Fault(_) => (None, rules.fault_grace),
            Cause::Signal(received) => ask(received),
            _ => ask(libc::SIGTERM),
        };
        turn.note(Note::Stopping { cause, deadline_in: first_step + rules.drain_timeout });
        Self {
            cause,
            began: now,
            drain_at: now + first_step,
            deadline: now + first_step + rules.drain_timeout,
            signal,
            asked: BTreeSet::new(),
            daemons: None,
            frozen: BTreeSet::new(),
            last_saw_client: None,
            is_overdue: false,
        }
    }

    pub fn clients_have_gone(&self, now: Instant) -> bool {
        self.last_saw_client.is_none_or(|seen| now >= seen + LINGER)
    }

    /// Ends step 1 within `time`. A fault, or a stop asked for during one, never makes a stop longer.
    pub fn hasten(&mut self, time: Duration, turn: &Turn) {
        self.drain_at = self.drain_at.min(turn.now + time);
        self.deadline = self.drain_at + turn.rules.drain_timeout;
    }

    /// Gives the workload `asked` from now, as far as `--max-stop-timeout` allows.
    pub fn extend(&mut self, asked: Duration, turn: &mut Turn) {
        if self.signal.is_none() {
            return turn.note(Note::ExtensionRefused("the GPU has faulted"));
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
