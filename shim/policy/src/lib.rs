//! Every decision of the supervisor, as a pure state machine: `(state, event, now) -> actions`.
//!
//! It does no I/O, reads no clock, and knows nothing of the log or of metrics.
#![forbid(unsafe_code)]

mod client;
mod event;
mod life;
mod reports;
mod rules;
mod snapshot;
mod steps;
mod stop;
#[cfg(test)]
mod tests;
mod tree;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use mps_shim_console::exit::Exit;
use mps_shim_protocol::{Code, Departure};

use life::Life;

pub use event::{Action, Cause, ClientId, Event, Note};
pub use rules::{OnFault, OnUnprotected, Rules};
pub use tree::{Process, Tree};

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(10);

pub struct Machine {
    rules: Rules,
    /// `None` while the start-up gate holds the workload back.
    life: Option<Life>,
    counters: Counters,
    restarts: u64,
    backoff: Duration,
}

/// Totals over the shim's life, restarts included.
#[derive(Debug, Default)]
pub struct Counters {
    pub faults: BTreeMap<Code, u64>,
    /// By the kind's name, such as `drained`; every kind is present.
    pub departures: BTreeMap<&'static str, u64>,
    /// How long the last finished stop took.
    pub last_stop: Option<Duration>,
}

/// What every transition may read and write besides its own state.
struct Turn<'a> {
    now: Instant,
    rules: &'a Rules,
    counters: &'a mut Counters,
    actions: Vec<Action>,
}

impl Turn<'_> {
    fn act(&mut self, action: Action) {
        self.actions.push(action);
    }

    fn note(&mut self, note: Note) {
        self.act(Action::Log(note));
    }
}

impl Machine {
    pub fn new(rules: Rules) -> Self {
        let departures = BTreeMap::from(Departure::ALL.map(|kind| (kind.name(), 0)));
        let counters = Counters { departures, ..Counters::default() };
        Self { rules, life: None, counters, restarts: 0, backoff: FIRST_BACKOFF }
    }

    pub fn handle(&mut self, event: Event, now: Instant) -> Vec<Action> {
        let mut turn =
            Turn { now, rules: &self.rules, counters: &mut self.counters, actions: Vec::new() };
        let Some(life) = &mut self.life else {
            match event {
                Event::Started { main, resident_probe, mps_required } => {
                    self.life = Some(Life::new(main, resident_probe, mps_required, now));
                }
                Event::Signal(signal) if turn.rules.ends_the_wait(signal) => {
                    turn.act(Action::Exit(Exit::Signal(signal)))
                }
                Event::StopCommand => turn.act(Action::Exit(Exit::Signal(libc::SIGTERM))),
                Event::Linked { client, .. } => turn.act(Action::Release(client)),
                _ => {}
            }
            return turn.actions;
        };

        life.apply(event, &mut turn);
        let ending = life.advance(&mut turn);
        let mut actions = turn.actions;
        if let Some(exit) = ending {
            actions.extend(self.conclude(exit, now));
        }
        actions
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    /// When to send [`Event::Tick`] at the latest. With no client and no stop, never.
    pub fn next_wake(&self, now: Instant) -> Option<Instant> {
        self.life.as_ref()?.next_wake(&self.rules, now)
    }

    /// Whether to follow each batch of events with an [`Event::Scanned`].
    pub fn wants_scan(&self, now: Instant) -> bool {
        self.life.as_ref().is_some_and(|life| life.wants_scan(now))
    }

    /// Whether the stop under way leads to a restart, limits aside.
    pub fn will_restart(&self) -> bool {
        self.rules.on_fault == OnFault::Restart && self.life.as_ref().is_some_and(Life::may_restart)
    }

    fn conclude(&mut self, exit: Exit, now: Instant) -> Vec<Action> {
        let restartable = self.will_restart();
        let Some(life) = self.life.take() else { return Vec::new() };
        let mut actions: Vec<_> = life.client_ids().map(Action::Release).collect();
        if !restartable {
            actions.push(Action::Exit(exit));
        } else if self.rules.max_restarts.is_some_and(|limit| self.restarts >= limit) {
            actions.extend([Action::Log(Note::OutOfRestarts(self.restarts)), Action::Exit(exit)]);
        } else {
            if now - life.began > LONGEST_BACKOFF {
                self.backoff = FIRST_BACKOFF;
            }
            self.restarts += 1;
            actions.push(Action::Restart { after: self.backoff });
            self.backoff = (self.backoff * 2).min(LONGEST_BACKOFF);
        }
        actions
    }
}
