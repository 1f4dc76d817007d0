//! A server's way from its start or adoption, through taking newcomers and retiring, to its end.

use std::time::Duration;

use mps_shim_mps::log::Entry;
use mps_shim_protocol::status::daemon::State;
use tracing::{info, warn};

use super::succession::Reason;
use super::{Demand, News, Server, Servers, Stage};
use crate::machine::event::{Action, Adopted};
use crate::machine::facts::{ServerId, Sighting, Time};
use crate::machine::stored::StoredServer;
use crate::machine::turn::Turn;

/// How long a retiring server is kept at least, so that a client that connected just before the
/// link moved shows in its log.
const LATE_ARRIVAL: Duration = Duration::from_millis(250);

impl Servers {
    pub fn adopt(&mut self, adopted: Adopted, turn: &mut Turn) {
        let Adopted { id, place, gpus, control_pid: pid, is_current, stored } = adopted;
        info!(gpu = turn.gpu(place.group), cell = place.cell, pid, "adopted a control daemon");
        self.served.insert(place.group);
        self.places.entry(place.clone()).or_default();
        let stage = if is_current { Stage::Current } else { Stage::Retiring { since: turn.now } };
        let mut server = Server::new(place, gpus, stage, turn.now);
        server.has_unknown_clients = stored.as_ref().is_none_or(|it| it.has_unknown_clients);
        let StoredServer { clients, unseen, uid, is_faulted, busy_since, stuck, .. } =
            stored.unwrap_or_default();
        (server.control_pid, server.uid) = (Some(pid), uid);
        (server.log.unseen, server.log.gap_until) = (unseen, Some(turn.now));
        server.busy_since = busy_since.map(Time::from_secs);
        if is_faulted {
            // The last daemon has counted and judged this fault, so it must not look new.
            server.watchdog.read(Entry::Fault);
        }
        self.servers.insert(id, server);
        for (pid, started) in clients {
            self.report(id, Sighting::Remembered { pid, started });
        }
        stuck.into_iter().for_each(|stuck| self.report(id, Sighting::RememberedStuck(stuck)));
        // Our options may differ from the last daemon's.
        turn.act(Action::SetLimits(id));
    }

    pub fn spawned(&mut self, id: ServerId, pid: i32) {
        self.servers.entry(id).and_modify(|server| server.control_pid = Some(pid));
    }

    /// If the GPU has another server, the new one must pass a trial before it is linked.
    pub fn started(&mut self, id: ServerId, turn: &mut Turn) {
        let Some(server) = self.servers.get(&id).filter(|it| it.stage == Stage::Starting) else {
            return;
        };
        let place = server.place.clone();
        if self.of_group(place.group).any(|(other, _)| other != id) {
            self.start_trial(id, turn);
        } else {
            self.link(id, turn);
        }
    }

    pub(super) fn link(&mut self, id: ServerId, turn: &mut Turn) {
        let Some(server) = self.servers.get_mut(&id) else { return };
        server.is_being_linked = true;
        turn.act(Action::Link { server: id, place: server.place.clone() });
    }

    pub fn linked(&mut self, id: ServerId, turn: &mut Turn) {
        let Some(Server { place, stage, .. }) = self.servers.get(&id) else { return };
        let (place, stage) = (place.clone(), *stage);
        if stage != Stage::Starting {
            return turn.act(Action::Unlink(place));
        }
        let reason = self.places.entry(place.clone()).or_default().server_linked();
        if let Some(old) = self.at(&place, Stage::Current) {
            self.count_replacement(old, reason.unwrap_or(Reason::Asked), turn);
            self.retire(old, turn);
        }
        for (&other, server) in self.servers.iter_mut().filter(|(_, it)| it.place == place) {
            server.is_linked = other == id;
        }
        self.servers.entry(id).and_modify(|server| server.stage = Stage::Current);
        self.served.insert(place.group);
        self.set_state(id, State::Ready, None, turn);
    }

    pub fn failed(&mut self, id: ServerId, why: String, turn: &mut Turn) {
        let Some(Server { place, stage, .. }) = self.servers.get(&id) else { return };
        match (place.clone(), *stage) {
            (_, Stage::Ending) => return,
            (place, Stage::Starting) => self.cannot_start(&place, why, turn),
            (_, stage) => {
                self.set_state(id, State::Dead, Some(why), turn);
                if stage == Stage::Current {
                    self.count_replacement(id, Reason::Dead, turn);
                }
            }
        }
        self.lose_clients(id, "its control daemon has died");
        self.end(id, turn);
    }

    /// `has_known_clients` covers only the clients inside our pid namespace.
    pub fn mps_server_died(
        &mut self,
        id: ServerId,
        pid: i32,
        has_known_clients: bool,
        turn: &Turn,
    ) {
        let Some(server) = self.servers.get_mut(&id).filter(|it| it.is_serving()) else { return };
        server.check_soon();
        // An idle single-user server ends to make way for one of another uid.
        let was_needed = turn.rules.multi_user || has_known_clients || server.unseen_clients() > 0;
        if server.mps_server_pid == Some(pid) && was_needed {
            self.news.push(News::Died { server: id, place: server.place.clone() });
            self.lose_clients(id, "the MPS server died");
        }
    }

    pub fn displaced(&mut self, id: ServerId, turn: &Turn) {
        if self.servers.get(&id).is_some_and(|server| server.stage == Stage::Current) {
            self.count_replacement(id, Reason::Displaced, turn);
            self.retire(id, turn);
        }
    }

    pub fn gone(&mut self, id: ServerId) {
        self.servers.remove(&id);
    }

    pub(super) fn count_replacement(&mut self, id: ServerId, reason: Reason, turn: &Turn) {
        let Server { place, born, control_pid: pid, .. } = &self.servers[&id];
        let (gpu, cell) = (turn.gpu(place.group), place.cell.as_deref());
        warn!(gpu, cell, pid, %reason, "replacing the control daemon");
        *self.replacements.entry((place.group, reason)).or_default() += 1;
        let succession = self.places.entry(place.clone()).or_default();
        succession.lose_server(turn.now.saturating_sub(*born), reason, turn.now);
    }

    pub(super) fn retire(&mut self, id: ServerId, turn: &Turn) {
        self.servers.entry(id).and_modify(|server| {
            server.stage = Stage::Retiring { since: turn.now };
            server.check_soon();
        });
    }

    /// Ends a retiring server once it is empty, or when our own stop runs out of time.
    pub(super) fn end_if_done(&mut self, id: ServerId, demand: &Demand, turn: &mut Turn) {
        let Server { stage: Stage::Retiring { since }, checked, .. } = self.servers[&id] else {
            return;
        };
        let is_occupied = self.is_occupied(id, demand);
        let is_overdue = demand.stop_deadline.is_some_and(|deadline| turn.now >= deadline);
        if is_overdue && is_occupied {
            let gpu = turn.gpu(self.servers[&id].place.group);
            let clients = demand.occupancy.get(&id).map_or(&[][..], |it| &it.pids);
            warn!(
                gpu,
                ?clients,
                "clients are still attached at the stop timeout, and lose their server"
            );
        }
        turn.wake_at(since + LATE_ARRIVAL);
        if is_overdue || (!is_occupied && checked >= since && turn.now >= since + LATE_ARRIVAL) {
            self.lose_clients(id, "the host's daemon is stopping");
            self.end(id, turn);
        }
    }

    pub(super) fn lose_clients(&mut self, id: ServerId, reason: &str) {
        let Some(server) = self.servers.get_mut(&id) else { return };
        (server.log.unseen, server.has_unknown_clients) = (None, false);
        server.listed.clear();
        self.news.push(News::Lost { server: id, reason: reason.into() });
    }

    pub(super) fn unlink(&mut self, id: ServerId, turn: &mut Turn) {
        if let Some(server) = self.servers.get_mut(&id).filter(|server| server.is_linked) {
            server.is_linked = false;
            turn.act(Action::Unlink(server.place.clone()));
        }
    }

    pub(super) fn end(&mut self, id: ServerId, turn: &mut Turn) {
        self.unlink(id, turn);
        let Some(server) = self.servers.get_mut(&id) else { return };
        server.stage = Stage::Ending;
        let (gpu, cell) = (turn.gpu(server.place.group), server.place.cell.as_deref());
        info!(gpu, cell, pid = server.control_pid, "ending a control daemon");
        turn.act(Action::End(id));
    }
}
