//! The phases of a tenant, and the ways from one to the next.

use std::mem;
use std::time::{Duration, Instant};

use mps_shim_console::exit::Exit;
use mps_shim_protocol::Departure;
use mps_shim_protocol::status::tenant::Snapshot;
use nix::unistd::Pid;

use crate::event::{Action, Cause, Event, Note};
use crate::rules::Rules;
use crate::snapshot;
use crate::stopping::Stopping;
use crate::turn::{Counters, Turn};
use crate::workload::Workload;

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(10);
/// Becoming an orphan's parent raises no signal, and nor does the death of a grandchild.
const SCAN_INTERVAL: Duration = Duration::from_millis(20);

pub struct Machine {
    rules: Rules,
    phase: Phase,
    counters: Counters,
    backoff: Duration,
}

enum Phase {
    /// The workload has not started. It waits for the end of a restart's back-off, if a time is
    /// given, and for the gate.
    Starting(Option<Instant>),
    Running(Box<Workload>),
    Stopping(Box<Stopping>),
}

impl Machine {
    pub fn new(rules: Rules) -> Self {
        let departures = Departure::ALL.map(|kind| (kind.name(), 0)).into();
        let counters = Counters { departures, ..Counters::default() };
        Self { rules, phase: Phase::Starting(None), counters, backoff: FIRST_BACKOFF }
    }

    pub fn handle(&mut self, event: Event, now: Instant) -> Vec<Action> {
        let Self { rules, phase, counters, backoff } = self;
        let mut turn = Turn { now, rules, counters, actions: Vec::new() };
        *phase = match mem::replace(phase, Phase::Starting(None)) {
            Phase::Starting(Some(until)) if matches!(event, Event::Innocent) && now < until => {
                *backoff = FIRST_BACKOFF;
                turn.act(Action::Restart { after: Duration::ZERO });
                Phase::Starting(None)
            }
            waiting @ Phase::Starting(_) => start(event, &mut turn).unwrap_or(waiting),
            Phase::Running(mut workload) => match workload.apply(event, false, &mut turn) {
                None => Phase::Running(workload),
                Some(cause) => Phase::Stopping(Stopping::begin(*workload, cause, &mut turn).into()),
            },
            Phase::Stopping(mut stopping) => {
                stopping.apply(event, &mut turn);
                Phase::Stopping(stopping)
            }
        };
        match phase {
            Phase::Starting(_) => {}
            Phase::Running(workload) => workload.advance(&mut turn),
            Phase::Stopping(stopping) => {
                if let Some(exit) = stopping.advance(&mut turn) {
                    *phase = Phase::Starting(conclude(stopping, exit, backoff, &mut turn));
                }
            }
        }
        turn.actions
    }

    /// When to send [`Event::Tick`] at the latest. With no client and no stop, never.
    pub fn next_wake(&self, now: Instant) -> Option<Instant> {
        let due = self.workload()?.next_wake(&self.rules, self.is_running());
        let step = self.stopping().and_then(|stopping| stopping.next_wake(now));
        let scan = self.wants_scan(now).then(|| now + SCAN_INTERVAL);
        [due, step, scan].into_iter().flatten().min()
    }

    /// Whether to follow each batch of events with an [`Event::Scanned`].
    pub fn wants_scan(&self, now: Instant) -> bool {
        self.workload().is_some_and(|workload| !self.is_running() || workload.wants_scan(now))
    }

    /// Whether the stop under way leads to a restart, limits aside.
    pub fn will_restart(&self) -> bool {
        self.stopping().is_some_and(|stopping| stopping.will_restart(&self.rules))
    }

    /// Whether the workload has started, and no stop has.
    pub fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running(_))
    }

    pub fn main_process(&self) -> Option<Pid> {
        self.workload()?.main.pid()
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    /// The tenant's status. The caller fills in the shim's own pid, name, command and share.
    pub fn snapshot(&self, now: Instant) -> Snapshot {
        let timeline = self.stopping().map(|stopping| &stopping.timeline);
        let of_workload = self.workload().map(|workload| snapshot::of(workload, timeline, now));
        Snapshot { restarts: self.counters.restarts, ..of_workload.unwrap_or_default() }
    }

    fn workload(&self) -> Option<&Workload> {
        match &self.phase {
            Phase::Starting(_) => None,
            Phase::Running(workload) => Some(workload),
            Phase::Stopping(stopping) => Some(&stopping.workload),
        }
    }

    pub(crate) fn stopping(&self) -> Option<&Stopping> {
        if let Phase::Stopping(stopping) = &self.phase { Some(stopping) } else { None }
    }
}

fn start(event: Event, turn: &mut Turn) -> Option<Phase> {
    match event {
        Event::Started { main, resident_probe, mps_required } => {
            let workload = Workload::new(main, resident_probe, mps_required, turn.now);
            return Some(Phase::Running(workload.into()));
        }
        Event::Signal(signal) if turn.rules.ends_the_wait(signal) => {
            turn.act(Action::Exit(Exit::Signal(signal)))
        }
        Event::StopCommand => turn.act(Action::Exit(Exit::Signal(libc::SIGTERM))),
        Event::StopDirective(_) => {
            let chosen = turn.rules.evacuated_status.map(Exit::Code);
            turn.act(Action::Exit(chosen.unwrap_or(Exit::Signal(libc::SIGTERM))))
        }
        Event::Linked { client, .. } | Event::Held { client, .. } => {
            turn.act(Action::Release(client))
        }
        _ => {}
    }
    None
}

/// Exits or schedules a restart once a stop is over. Returns the time of the restart, if there is
/// one.
fn conclude(
    stopped: &Stopping,
    exit: Exit,
    backoff: &mut Duration,
    turn: &mut Turn,
) -> Option<Instant> {
    turn.counters.last_stop = Some(turn.now - stopped.timeline.began);
    turn.actions.extend(stopped.workload.clients.ids().map(Action::Release));
    let restarts = turn.counters.restarts;
    if !stopped.will_restart(turn.rules) {
        // A workload that had ended by itself before the order came keeps its own status.
        let was_ordered = matches!(stopped.timeline.cause, Cause::Directive(_));
        let chosen = turn.rules.evacuated_status.filter(|_| was_ordered);
        turn.act(Action::Exit(chosen.map_or(exit, Exit::Code)));
    } else if turn.rules.max_restarts.is_some_and(|limit| restarts >= limit) {
        turn.actions.extend([Action::Log(Note::OutOfRestarts(restarts)), Action::Exit(exit)]);
    } else {
        let is_innocent = stopped.workload.is_innocent;
        if is_innocent || turn.now - stopped.workload.began > LONGEST_BACKOFF {
            *backoff = FIRST_BACKOFF;
        }
        let after = if is_innocent { Duration::ZERO } else { *backoff };
        *backoff = (after * 2).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
        turn.counters.restarts += 1;
        turn.act(Action::Restart { after });
        return Some(turn.now + after);
    }
    None
}
