//! What the checks of one control daemon mean.

#[cfg(test)]
mod tests;

use std::mem;

use mps_shim_mps::control::{Answer, Server};
use mps_shim_mps::log::Entry;
use mps_shim_protocol::status::daemon::State;

use crate::machine::event::Attach;
use crate::machine::facts::Time;
use crate::options::Rules;

#[derive(Debug, PartialEq, Eq)]
pub struct Finding {
    pub state: State,
    pub detail: Option<String>,
    /// The answer shows a fault of which the log has said nothing.
    pub is_new_fault: bool,
    pub wants_trial: bool,
}

/// What the log has shown since the last check.
#[derive(Default)]
struct News {
    served_a_client: bool,
    turned_away_as_full: bool,
    fault: bool,
}

#[derive(Default)]
pub struct Watchdog {
    pub faulted_since: Option<Time>,
    news: News,
    unanswered: u32,
    failed_attaches: u32,
    last_attach: Option<(Time, Attach)>,
    /// The log has told of a fault that no answer has shown yet.
    has_unconfirmed_fault: bool,
    has_lost_a_newcomer: bool,
}

impl Watchdog {
    pub fn read(&mut self, entry: Entry) {
        match entry {
            Entry::Served => self.news.served_a_client = true,
            Entry::Full => self.news.turned_away_as_full = true,
            Entry::Fault => self.news.fault = true,
            Entry::LostNewcomer => self.has_lost_a_newcomer = true,
            Entry::ServerStarted { .. } => self.has_lost_a_newcomer = false,
            _ => {}
        }
    }

    /// Whether the log has shown a reason to turn newcomers away, which no check has judged yet.
    pub fn has_unjudged_trouble(&self) -> bool {
        self.news.fault || self.news.turned_away_as_full || self.has_lost_a_newcomer
    }

    pub fn tried(&mut self, attach: Attach, now: Time) {
        let failed = matches!(attach, Attach::Failed(_));
        self.failed_attaches = if failed { self.failed_attaches.saturating_add(1) } else { 0 };
        self.last_attach = Some((now, attach));
    }

    /// `slots` is how many clients the server can take. Returns `None` if the check never reached
    /// the control daemon.
    pub fn judge(
        &mut self,
        answer: &Answer,
        rules: &Rules,
        slots: usize,
        now: Time,
    ) -> Option<Finding> {
        let servers = match answer {
            Answer::Servers(servers) => Ok(servers),
            Answer::Missed(how) => Err(how),
            Answer::NotAsked(_) => return None,
        };
        let news = mem::take(&mut self.news);
        let faulted = servers.ok().map(|servers| servers.iter().any(Server::is_faulted));
        let is_new_fault = self.follow_fault(faulted, news.fault, now);
        // A fault turns newcomers away only while it lasts, so failed trials are forgotten.
        if faulted == Some(true) || news.fault {
            (self.failed_attaches, self.last_attach) = (0, None);
        }
        // A control daemon that is attaching many clients is slow to answer, but is not stuck.
        let alive = servers.is_ok() || news.served_a_client;
        self.unanswered = if alive { 0 } else { self.unanswered.saturating_add(1) };

        let (state, detail, wants_trial) = match servers {
            Err(how) if self.unanswered < rules.misses => (State::Busy, self.explain(how), false),
            Err(how) => (State::Wedged, self.explain(how), false),
            Ok(_) if faulted == Some(true) => (State::Faulted, None, false),
            Ok(_) if news.turned_away_as_full => (State::Full, None, false),
            Ok(servers) => {
                let clients: usize = servers.iter().map(|server| server.clients.len()).sum();
                self.judge_responsive(slots.saturating_sub(clients), rules, now)
            }
        };
        Some(Finding { state, detail, is_new_fault, wants_trial })
    }

    /// Returns whether the answer shows a new fault that the log did not report. Most faults begin
    /// and end between two checks and show only in the log, but an unknown driver may word its log
    /// differently.
    fn follow_fault(&mut self, faulted: Option<bool>, logged: bool, now: Time) -> bool {
        let begins = faulted == Some(true) && self.faulted_since.is_none();
        let unlogged = begins && !logged && !self.has_unconfirmed_fault;
        self.has_unconfirmed_fault = logged || (faulted.is_none() && self.has_unconfirmed_fault);
        if faulted == Some(false) || logged {
            self.faulted_since = None;
        }
        if faulted == Some(true) {
            self.faulted_since.get_or_insert(now);
        }
        unlogged
    }

    fn judge_responsive(
        &self,
        free: usize,
        rules: &Rules,
        now: Time,
    ) -> (State, Option<String>, bool) {
        let due = self.last_attach.as_ref().is_none_or(|(when, attach)| {
            *attach != Attach::Attached || now >= *when + rules.attach_interval
        });
        let trial = due && free > 1;
        match self.last_attach.as_ref().map(|(_, attach)| attach) {
            _ if free == 0 => (State::Full, None, false),
            Some(Attach::Full) => (State::Full, None, trial),
            Some(Attach::Failed(why)) if self.failed_attaches >= rules.misses => {
                (State::Unattachable, Some(why.clone()), trial)
            }
            _ => (State::Ready, None, trial),
        }
    }

    fn explain(&self, silence: &str) -> Option<String> {
        let cause = ": a client died while it attached, which leaves the server stuck";
        Some(format!("{silence}{}", if self.has_lost_a_newcomer { cause } else { "" }))
    }
}
