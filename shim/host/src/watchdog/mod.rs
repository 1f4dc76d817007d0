//! What the checks of one control daemon mean, and what to do about it. No clock and no effects.

#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use mps_shim_mps::control::Server;
use mps_shim_mps::log::News;
pub use mps_shim_protocol::status::daemon::State;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum OnWedge {
    /// Replace it once it has no running client
    WhenIdle,
    /// Replace it at once, which ends its running clients
    Replace,
    /// Only say so
    Report,
}

#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub on_wedge: OnWedge,
    pub misses: u32,
    pub attach_interval: Duration,
    pub evict_faulted_after: Option<Duration>,
}

/// How a trial client fared.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Attach {
    Attached,
    Full,
    Failed(String),
}

pub struct Check {
    /// `Err` says how the daemon failed to answer.
    pub answer: Result<Vec<Server>, String>,
    /// A trial that has ended since the last check.
    pub attach: Option<Attach>,
    pub news: News,
    /// Whether any client may still be running.
    pub occupied: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Finding {
    pub state: State,
    pub detail: Option<String>,
    pub new_faults: u64,
    pub action: Option<Action>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    /// Start a trial client, unless one is running.
    TryAttach,
    Evict(Vec<i32>),
    Replace,
}

pub struct Watchdog {
    rules: Rules,
    slots: usize,
    unanswered: u32,
    failed_attaches: u32,
    last_attach: Option<(Instant, Attach)>,
    faulted_since: Option<Instant>,
    /// The log has counted a fault that no answer has shown yet.
    fault_foretold: bool,
}

impl Watchdog {
    /// `slots` is how many clients the server can take.
    pub fn new(rules: Rules, slots: usize) -> Self {
        Self {
            rules,
            slots,
            unanswered: 0,
            failed_attaches: 0,
            last_attach: None,
            faulted_since: None,
            fault_foretold: false,
        }
    }

    pub fn judge(&mut self, check: Check, now: Instant) -> Finding {
        let Check { answer, attach, news, occupied } = check;
        let faulted = answer.as_ref().ok().map(|servers| servers.iter().any(Server::is_faulted));
        let new_faults = self.count_faults(faulted, news.faults, now);
        if let Some(attach) = attach {
            let failed = matches!(attach, Attach::Failed(_));
            self.failed_attaches = if failed { self.failed_attaches.saturating_add(1) } else { 0 };
            self.last_attach = Some((now, attach));
        }
        // A fault turns newcomers away for a reason of its own, which passes.
        if faulted == Some(true) || new_faults > 0 {
            (self.failed_attaches, self.last_attach) = (0, None);
        }
        // A daemon that is letting a crowd in keeps us waiting, but is not stuck.
        let alive = answer.is_ok() || news.served_a_client;
        self.unanswered = if alive { 0 } else { self.unanswered.saturating_add(1) };

        let (state, detail, action) = match answer {
            Err(why) if self.unanswered < self.rules.misses => (State::Busy, Some(why), None),
            Err(why) => self.stuck(State::Wedged, why, occupied, None),
            Ok(servers) if faulted == Some(true) => {
                (State::Faulted, None, self.eviction(&servers, now))
            }
            Ok(servers) => self.answering(&servers, news, occupied, now),
        };
        Finding { state, detail, new_faults, action }
    }

    /// Most faults pass between two checks and show in the log alone; a driver may word it otherwise.
    fn count_faults(&mut self, faulted: Option<bool>, logged: u64, now: Instant) -> u64 {
        let begins = faulted == Some(true) && self.faulted_since.is_none();
        let unlogged = begins && logged == 0 && !self.fault_foretold;
        self.fault_foretold = logged > 0 || (faulted.is_none() && self.fault_foretold);
        if faulted == Some(false) || logged > 0 {
            self.faulted_since = None;
        }
        if faulted == Some(true) {
            self.faulted_since.get_or_insert(now);
        }
        logged + u64::from(unlogged)
    }

    fn eviction(&self, servers: &[Server], now: Instant) -> Option<Action> {
        let holders = servers.iter().filter(|server| server.is_faulted());
        (now - self.faulted_since? >= self.rules.evict_faulted_after?)
            .then(|| Action::Evict(holders.flat_map(|server| server.clients.clone()).collect()))
    }

    fn answering(&self, servers: &[Server], news: News, occupied: bool, now: Instant) -> Judgement {
        let clients: usize = servers.iter().map(|server| server.clients.len()).sum();
        let due = self.last_attach.as_ref().is_none_or(|(when, attach)| {
            *attach != Attach::Attached || now - *when >= self.rules.attach_interval
        });
        let trial = (due && clients + 1 < self.slots).then_some(Action::TryAttach);
        match self.last_attach.as_ref().map(|(_, attach)| attach) {
            _ if clients >= self.slots || news.turned_away_as_full => (State::Full, None, None),
            Some(Attach::Full) => (State::Full, None, trial),
            Some(Attach::Failed(why)) if self.failed_attaches >= self.rules.misses => {
                self.stuck(State::Unattachable, why.clone(), occupied, trial)
            }
            _ => (State::Ready, None, trial),
        }
    }

    fn stuck(
        &self,
        state: State,
        why: String,
        occupied: bool,
        meanwhile: Option<Action>,
    ) -> Judgement {
        let plan = match self.rules.on_wedge {
            OnWedge::WhenIdle if occupied => "it will be replaced once its clients have left",
            OnWedge::Report => {
                "kill the control daemon to have it replaced, which ends its clients"
            }
            OnWedge::WhenIdle | OnWedge::Replace => {
                return (state, Some(why), Some(Action::Replace));
            }
        };
        (state, Some(format!("{why}; {plan}")), meanwhile)
    }
}

type Judgement = (State, Option<String>, Option<Action>);
