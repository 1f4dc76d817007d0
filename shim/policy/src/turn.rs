use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use mps_shim_protocol::Code;
use nix::unistd::Pid;

use crate::event::{Action, Note};
use crate::rules::Rules;

/// Totals over the shim's life, restarts included.
#[derive(Debug, Default)]
pub struct Counters {
    pub faults: BTreeMap<Code, u64>,
    /// By the kind's name, such as `drained`; every kind is present.
    pub departures: BTreeMap<&'static str, u64>,
    pub restarts: u64,
    /// How long the last finished stop took.
    pub last_stop: Option<Duration>,
}

/// What a handler may read and write, besides its own state, while one event is processed. It is
/// unrelated to the turns that clients take in a drain.
pub struct Turn<'a> {
    pub now: Instant,
    pub rules: &'a Rules,
    pub counters: &'a mut Counters,
    pub actions: Vec<Action>,
}

impl Turn<'_> {
    pub fn act(&mut self, action: Action) {
        self.actions.push(action);
    }

    pub fn note(&mut self, note: Note) {
        self.act(Action::Log(note));
    }

    pub fn signal(&mut self, pid: Pid, signal: i32) {
        self.act(Action::Signal { pid, signal });
    }
}
