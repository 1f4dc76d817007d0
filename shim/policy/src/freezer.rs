//! Decides which processes a stop freezes with SIGSTOP, so that their GPU queues run dry, and which
//! it continues.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use crate::event::Note;
use crate::tree::Tree;
use crate::turn::Turn;

#[derive(Default)]
pub struct Freezer {
    frozen_at: BTreeMap<Pid, Instant>,
    continued: BTreeSet<Pid>,
}

impl Freezer {
    pub fn has(&self, pid: Pid) -> bool {
        self.frozen_at.contains_key(&pid)
    }

    /// Stops `ancestors` first, because a job-control shell carries on, and may exit, when its
    /// child stops.
    pub fn freeze(&mut self, client: Pid, ancestors: &[Pid], turn: &mut Turn) {
        if !self.has(client) {
            turn.note(Note::Frozen(client));
        }
        for &pid in ancestors.iter().rev().chain([&client]) {
            if !self.has(pid) {
                self.frozen_at.insert(pid, turn.now);
                turn.signal(pid, libc::SIGSTOP);
            }
        }
    }

    /// Whether a process that was sent SIGSTOP within `patience` is still running. Until it has
    /// stopped, the stop signal would kill it.
    pub fn is_settling(&self, tree: &Tree, patience: Duration, now: Instant) -> bool {
        let runs = |pid| tree.processes.get(pid).is_some_and(|process| !process.is_stopped);
        self.frozen_at.iter().any(|(pid, &since)| now < since + patience && runs(pid))
    }

    /// Continues the processes that somebody else has stopped, which could neither drain nor handle
    /// a signal. Also lets a frozen process die of `signal` once its queue has had the time to run
    /// dry.
    pub fn thaw(&mut self, tree: &Tree, signal: Option<i32>, turn: &mut Turn) {
        for (&pid, process) in tree.processes.iter().filter(|(_, process)| process.is_stopped) {
            let is_due = self.frozen_at.get(&pid).is_none_or(|&since| {
                turn.now >= since + turn.rules.drain_timeout
                    && signal.is_some_and(|it| process.pending.has(it) && process.dies_of(it))
            });
            if is_due && self.continued.insert(pid) {
                turn.signal(pid, libc::SIGCONT);
            }
        }
    }
}
