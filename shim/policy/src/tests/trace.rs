//! What was true, and what the machine did, at each event of one run.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use nix::unistd::Pid;

use crate::Tree;
use crate::{Action, ClientId, Event, Note};

#[derive(Default)]
pub struct Trace {
    pub moments: Vec<Moment>,
    pub rests: Vec<Rest>,
}

pub struct Moment {
    pub at: Instant,
    pub event: Event,
    pub actions: Vec<Action>,
    /// The real processes, which the machine may not have seen yet.
    pub tree: Tree,
    pub links: BTreeMap<ClientId, Pid>,
    /// The deadline after this event.
    pub deadline: Option<Instant>,
}

/// The loop going to sleep.
pub struct Rest {
    pub at: Instant,
    pub wake: Option<Instant>,
    /// No stop, no link open or held, and no GPU opened without an agent.
    pub is_idle: bool,
}

impl Moment {
    pub fn signals(&self) -> impl Iterator<Item = (Pid, i32)> {
        self.actions.iter().filter_map(|action| match *action {
            Action::Signal { pid, signal } => Some((pid, signal)),
            _ => None,
        })
    }

    pub fn killed(&self) -> BTreeSet<Pid> {
        let all = self.tree.processes.keys().filter(|_| self.actions.contains(&Action::KillAll));
        let single = self.signals().filter(|&(_, signal)| signal == libc::SIGKILL);
        single.map(|(pid, _)| pid).chain(all.copied()).collect()
    }
}

impl Trace {
    pub fn actions(&self) -> impl Iterator<Item = (Instant, &Action)> {
        self.moments.iter().flat_map(|moment| moment.actions.iter().map(|act| (moment.at, act)))
    }

    pub fn when(&self, wanted: impl Fn(&Action) -> bool) -> Option<Instant> {
        self.actions().find(|(_, action)| wanted(action)).map(|(at, _)| at)
    }

    pub fn stop_began(&self) -> Option<Instant> {
        self.when(|action| matches!(action, Action::Log(Note::Stopping { .. })))
    }

    pub fn stop_requested(&self) -> Option<Instant> {
        let is_request = |moment: &&Moment| {
            matches!(moment.event, Event::StopCommand | Event::Signal(libc::SIGTERM | libc::SIGINT))
        };
        self.moments.iter().find(is_request).map(|moment| moment.at)
    }

    pub fn last_deadline(&self) -> Option<Instant> {
        self.moments.iter().rev().find_map(|moment| moment.deadline)
    }

    pub fn ending(&self) -> Option<(Instant, &Action)> {
        self.actions()
            .find(|(_, action)| matches!(action, Action::Exit(_) | Action::Restart { .. }))
    }
}
