//! The questions that each control daemon is asked, and the trial clients that attach to it.

use std::time::Duration;

use mps_shim_mps::control::{self, Answer};
use mps_shim_mps::gpus::Card;
use mps_shim_mps::log::LogTrouble;
use mps_shim_protocol::status::daemon::State;
use tracing::{info, warn};

use super::watchdog::Finding;
use super::{News, Servers, Stage};
use crate::machine::event::{Action, Attach};
use crate::machine::facts::{ServerId, Sighting};
use crate::machine::turn::Turn;

/// The time between checks while newcomers wait for a fault to end, or while the log can't be
/// relied on to show clients.
const SHORT_INTERVAL: Duration = Duration::from_millis(200);
/// A fault that has lasted this long is unlikely to end soon, so checks return to their usual
/// interval.
const SHORT_FAULT: Duration = Duration::from_secs(10);

/// Gives a client's command by its pid.
type Commands<'a> = &'a dyn Fn(i32) -> Option<String>;

impl Servers {
    pub fn check_soon(&mut self, id: ServerId) {
        self.servers.entry(id).and_modify(|server| server.check_soon());
    }

    pub(super) fn start_due_checks(&mut self, turn: &mut Turn) {
        for (&id, server) in &mut self.servers {
            if !server.is_serving() || server.checking_since.is_some() {
                continue;
            }
            if turn.now < server.check_at {
                turn.wake_at(server.check_at);
                continue;
            }
            server.checking_since = Some(turn.now);
            server.check_at = turn.now + turn.rules.check_interval;
            turn.act(Action::Check(id));
        }
    }

    pub fn checked(
        &mut self,
        id: ServerId,
        answer: Answer,
        log_trouble: Option<LogTrouble>,
        commands: Commands<'_>,
        turn: &mut Turn,
    ) {
        let Some(server) = self.servers.get_mut(&id).filter(|it| it.is_serving()) else { return };
        let group = server.place.group;
        server.checked = server.checking_since.take().unwrap_or(turn.now);
        if log_trouble.is_some() {
            server.check_at = server.check_at.min(turn.now + SHORT_INTERVAL);
        }
        let slots = turn.groups[group].cards.iter().map(Card::client_slots).sum();
        let finding = server.watchdog.judge(&answer, &turn.rules, slots, turn.now);
        let was_in_trouble = server.own_trouble.take().is_some();
        // Only a list of clients can make up for lost lines, and `take_list` then clears this.
        server.has_unknown_clients |= server.log.has_lost_lines;
        match answer {
            Answer::NotAsked(cause) => {
                if !was_in_trouble {
                    let gpu = turn.gpu(group);
                    warn!(gpu, cause, "cannot check the control daemon, so it is left running");
                }
                server.own_trouble = Some(cause);
            }
            Answer::Missed(_) => {}
            Answer::Servers(listed) => {
                self.take_list(id, listed, turn);
                self.judge_log(id, log_trouble, turn);
            }
        }
        finding.into_iter().for_each(|finding| self.act_on(id, finding, commands, turn));
    }

    fn take_list(&mut self, id: ServerId, listed: Vec<control::Server>, turn: &mut Turn) {
        let Some(server) = self.servers.get_mut(&id) else { return };
        if let Some(&control::Server { pid, .. }) = listed.last()
            && server.mps_server_pid.replace(pid) != Some(pid)
        {
            turn.act(Action::Watch { server: id, pid });
        }
        let is_faulted = listed.iter().any(control::Server::is_faulted);
        (server.listed, server.has_unknown_clients) = (listed, false);
        let (pids, asked) = (server.listed_clients().collect(), server.checked);
        self.report(id, Sighting::Listed { pids, asked, is_faulted });
    }

    fn act_on(&mut self, id: ServerId, finding: Finding, commands: Commands<'_>, turn: &mut Turn) {
        let Finding { state, mut detail, is_new_fault, wants_trial } = finding;
        if is_new_fault {
            self.begin_fault(id);
        }
        if state == State::Faulted {
            detail = Some(self.describe_fault(id, commands));
            self.follow_fault(id, turn);
        }
        self.set_state(id, state, detail, turn);
        if wants_trial && self.servers[&id].stage == Stage::Current {
            self.start_trial(id, turn);
        }
    }

    fn follow_fault(&mut self, id: ServerId, turn: &Turn) {
        let Some(server) = self.servers.get_mut(&id) else { return };
        let lasted = turn.now.saturating_sub(server.watchdog.faulted_since.unwrap_or(turn.now));
        if lasted < SHORT_FAULT {
            server.check_at = server.check_at.min(turn.now + SHORT_INTERVAL);
        }
        if turn.rules.evict_faulted_after.is_some_and(|patience| lasted >= patience) {
            self.news.push(News::Overstayed(server.listed_clients().collect()));
        }
        // A client that arrived after the check began may have arrived after the fault ended.
        let arrived_by = server.checked.saturating_sub(Duration::from_nanos(1));
        self.report_cancelled_work(id, arrived_by);
    }

    fn describe_fault(&self, id: ServerId, commands: Commands<'_>) -> String {
        let describe = |pid| match (pid, commands(pid)) {
            (1.., Some(command)) => format!("{pid} ({command})"),
            (1.., None) => pid.to_string(),
            _ => "one outside this pid namespace".into(),
        };
        let clients: Vec<_> = self.servers[&id].listed_clients().map(describe).collect();
        if clients.is_empty() {
            return "the server is in FAULT, and lists no client".into();
        }
        format!("the server stays in FAULT until these clients have ended: {}", clients.join(", "))
    }

    pub(super) fn start_trial(&mut self, id: ServerId, turn: &mut Turn) {
        let Some(server) = self.servers.get_mut(&id).filter(|it| !it.is_on_trial) else { return };
        server.is_on_trial = true;
        let uid = server.uid.filter(|_| !server.listed.is_empty());
        turn.act(Action::Try { server: id, uid });
    }

    pub fn tried(&mut self, id: ServerId, attach: Option<Attach>, turn: &mut Turn) {
        let Some(server) = self.servers.get_mut(&id) else { return };
        server.is_on_trial = false;
        match (server.stage, attach) {
            (Stage::Starting, Some(Attach::Failed(why))) => return self.failed(id, why, turn),
            (_, Some(attach)) => server.watchdog.tried(attach, turn.now),
            (_, None) => {}
        }
        if server.stage == Stage::Starting {
            self.link(id, turn);
        }
    }

    /// Sets the server's state, and logs a change.
    pub(super) fn set_state(
        &mut self,
        id: ServerId,
        state: State,
        detail: Option<String>,
        turn: &Turn,
    ) {
        let Some(server) = self.servers.get_mut(&id) else { return };
        if (state, &detail) == (server.state, &server.detail) {
            return;
        }
        (server.state, server.detail) = (state, detail);
        let (gpu, cell) = (turn.gpu(server.place.group), server.place.cell.as_deref());
        let (pid, detail) = (server.control_pid, server.detail.as_deref());
        let which =
            if matches!(server.stage, Stage::Retiring { .. }) { "a retiring" } else { "the" };
        if state.is_healthy() {
            info!(gpu, cell, pid, detail, "{which} control daemon is {state}");
        } else {
            warn!(gpu, cell, pid, detail, "{which} control daemon is {state}");
        }
    }
}
