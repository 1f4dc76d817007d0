//! A server's way from its start, through taking newcomers and retiring, to its end.

use std::time::Duration;

use mps_shim_protocol::status::daemon::State;
use tracing::{info, warn};

use super::Machine;
use super::event::{Action, ServerId};
use super::server::{Server, Stage};
use super::succession::Reason;

/// For a client that called just before the link moved to show in the log.
const LAST_CALL: Duration = Duration::from_millis(250);

impl Machine {
    pub(super) fn spawned(&mut self, id: ServerId, pid: i32) {
        self.servers.entry(id).and_modify(|server| server.control_pid = Some(pid));
    }

    /// Beside another, a server must first show that it can work at all.
    pub(super) fn started(&mut self, id: ServerId) {
        let Some(server) = self.servers.get(&id).filter(|it| it.stage == Stage::Starting) else {
            return;
        };
        let place = server.place.clone();
        if self.servers_of(place.group).any(|(other, _)| other != id) {
            self.start_trial(id);
        } else {
            self.actions.push(Action::Link { server: id, place });
        }
    }

    pub(super) fn linked(&mut self, id: ServerId) {
        let Some(server) = self.servers.get(&id) else { return };
        let place = server.place.clone();
        if server.stage != Stage::Starting {
            return self.actions.push(Action::Unlink(place));
        }
        let cell = self.cells.entry(place.clone()).or_default();
        (cell.failure, cell.is_replacement_asked) = (None, false);
        let reason = cell.reason.take().unwrap_or(Reason::Asked);
        if let Some(old) = self.server_at(&place, Stage::Current) {
            self.replaced(old, reason);
            self.retire(old);
        }
        self.servers.entry(id).and_modify(|server| server.stage = Stage::Current);
        self.groups[place.group].has_served = true;
        self.enter(id, State::Ready, None);
    }

    pub(super) fn failed(&mut self, id: ServerId, why: String) {
        let Some(Server { place, stage, .. }) = self.servers.get(&id) else { return };
        match (place.clone(), *stage) {
            (_, Stage::Ending) => return,
            (place, Stage::Starting) => self.cannot_start(&place, why),
            (_, stage) => {
                self.enter(id, State::Dead, Some(why));
                if stage == Stage::Current {
                    self.replaced(id, Reason::Dead);
                }
            }
        }
        self.end(id, Some("its control daemon has died".into()));
    }

    pub(super) fn displaced(&mut self, id: ServerId) {
        if self.servers.get(&id).is_some_and(|server| server.stage == Stage::Current) {
            self.replaced(id, Reason::Displaced);
            self.retire(id);
        }
    }

    pub(super) fn replaced(&mut self, id: ServerId, reason: Reason) {
        let Server { place, born, control_pid: pid, .. } = &self.servers[&id];
        let (group, cell) = (&mut self.groups[place.group], place.cell.as_deref());
        warn!(gpu = group.uuid(), cell, pid, %reason, "replacing the control daemon");
        *group.counts.replacements.entry(reason.to_string()).or_default() += 1;
        self.cells
            .entry(place.clone())
            .or_default()
            .lose_server(self.now.saturating_sub(*born), self.now);
    }

    pub(super) fn retire(&mut self, id: ServerId) {
        self.servers.entry(id).and_modify(|server| {
            server.stage = Stage::Retiring { since: self.now };
            server.check_soon();
        });
    }

    pub(super) fn end_if_done(&mut self, id: ServerId) {
        let Server { stage: Stage::Retiring { since }, checked, .. } = self.servers[&id] else {
            return;
        };
        if self.keeps_servers() {
            return;
        }
        let is_occupied = self.is_occupied(id);
        let is_overdue = self.stop_deadline.is_some_and(|deadline| self.has_come(deadline));
        if is_overdue && is_occupied {
            let gpu = self.groups[self.servers[&id].place.group].uuid();
            let clients: Vec<_> = self.clients_of(id).map(|client| client.identity.pid).collect();
            warn!(
                gpu,
                ?clients,
                "clients are still attached at the stop timeout, and lose their server"
            );
        }
        if is_overdue || (!is_occupied && checked >= since && self.has_come(since + LAST_CALL)) {
            self.end(id, Some("the host's daemon is stopping".into()));
        }
    }

    /// Any tenant that it still has is told `reason`.
    pub(super) fn end(&mut self, id: ServerId, reason: Option<String>) {
        reason.into_iter().for_each(|reason| self.lose_clients(id, &reason));
        let Some(server) = self.servers.get_mut(&id) else { return };
        if server.stage == Stage::Current {
            self.actions.push(Action::Unlink(server.place.clone()));
        }
        server.stage = Stage::Ending;
        let (gpu, cell) = (self.groups[server.place.group].uuid(), server.place.cell.as_deref());
        info!(gpu, cell, pid = server.control_pid, "ending a control daemon");
        self.actions.push(Action::End(id));
    }
}
