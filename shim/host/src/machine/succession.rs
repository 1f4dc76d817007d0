//! Which servers there should be: one for the newcomers of each place, and old ones while in use.

use std::collections::BTreeSet;
use std::time::Duration;

use mps_shim_protocol::status::daemon::State;
use strum::{Display, EnumIter};
use tracing::warn;

use super::Machine;
use super::event::{Action, Place, ServerId, Time};
use super::server::{Server, Stage};
use crate::options::OnWedge;

/// A server that lives this long has its successor started without a pause.
const SETTLED: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// How long a fault may last before a successor takes the newcomers.
const FAULT_PATIENCE: Duration = Duration::from_secs(1);
/// The same where every client has a shim, and so is about to leave.
const FAULT_PATIENCE_WITH_SHIMS: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumIter)]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    Dead,
    Wedged,
    Unattachable,
    Faulted,
    Asked,
    Displaced,
}

/// What lasts across the servers of one place.
#[derive(Default)]
pub struct Cell {
    /// Why its latest server could not be started.
    pub failure: Option<String>,
    pub is_replacement_asked: bool,
    /// Why a successor is starting.
    pub reason: Option<Reason>,
    idle_since: Option<Time>,
    start_at: Time,
    pause: Duration,
}

impl Cell {
    pub fn ask_for_replacement(&mut self) {
        *self = Self { is_replacement_asked: true, ..Self::default() };
    }

    /// Its current server, which has lived this long, is going.
    pub fn lose_server(&mut self, age: Duration, now: Time) {
        if age >= SETTLED {
            self.pause = Duration::ZERO;
        }
        self.failure = None;
        self.back_off(now);
    }

    fn back_off(&mut self, now: Time) {
        self.start_at = now + self.pause;
        self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
    }
}

impl Machine {
    pub(super) fn server_at(&self, place: &Place, stage: Stage) -> Option<ServerId> {
        let mut servers = self.servers.iter();
        servers.find(|(_, it)| it.place == *place && it.stage == stage).map(|(&id, _)| id)
    }

    pub(super) fn servers_of(&self, group: usize) -> impl Iterator<Item = (ServerId, &Server)> {
        self.servers.iter().map(|(&id, it)| (id, it)).filter(move |(_, it)| it.place.group == group)
    }

    pub(super) fn settle_servers(&mut self) {
        let in_use = self.places_in_use();
        let common = (0..self.groups.len()).map(Place::common);
        let places: BTreeSet<_> =
            common.chain(self.cells.keys().cloned()).chain(in_use.iter().cloned()).collect();
        for place in places {
            if self.is_wanted(&place, in_use.contains(&place)) {
                self.provide(&place);
            } else {
                self.withdraw(&place);
            }
        }
        for id in self.servers.keys().copied().collect::<Vec<_>>() {
            let is_busy = self.servers[&id].unseen_clients() > 0
                || self.clients_of(id).any(|client| client.is_tenant_s());
            self.servers.entry(id).and_modify(|server| {
                server.busy_since = is_busy.then(|| server.busy_since.unwrap_or(self.now));
            });
            self.end_if_done(id);
        }
    }

    fn is_wanted(&mut self, place: &Place, has_shims: bool) -> bool {
        let current = self.server_at(place, Stage::Current);
        let is_used = has_shims || current.is_some_and(|id| self.is_occupied(id));
        let cell = self.cells.entry(place.clone()).or_default();
        cell.idle_since = (!is_used).then(|| cell.idle_since.unwrap_or(self.now));
        let idle_since = cell.idle_since;
        match idle_since {
            _ if self.stop_deadline.is_some() => false,
            // A tenant that is saving its work may yet need a new context.
            _ if self.is_evacuating(place.group) => is_used && current.is_some(),
            Some(since) if place.cell.is_some() => {
                current.is_some() && !self.has_come(since + self.rules.cell_timeout)
            }
            _ => true,
        }
    }

    fn withdraw(&mut self, place: &Place) {
        self.server_at(place, Stage::Starting).into_iter().for_each(|id| self.end(id, None));
        if let Some(id) = self.server_at(place, Stage::Current).filter(|_| !self.keeps_servers()) {
            self.retire(id);
            self.actions.push(Action::Unlink(place.clone()));
        }
        if self.has_come(self.cells.get(place).map_or(self.now, |cell| cell.start_at)) {
            self.cells.remove(place);
        }
    }

    fn provide(&mut self, place: &Place) {
        if self.server_at(place, Stage::Starting).is_some() {
            return;
        }
        let Some(current) = self.server_at(place, Stage::Current) else {
            // What is left of the last one may keep the GPU from the next.
            if self.server_at(place, Stage::Ending).is_none() {
                self.start(place, None);
            }
            return;
        };
        let Some(reason) = self.reason_to_replace(current) else { return };
        let is_forced = self.rules.on_wedge == OnWedge::Replace && reason != Reason::Asked;
        let has_no_successor =
            self.cells[place].failure.is_some() || self.obstacle(place).is_some();
        if is_forced || (has_no_successor && !self.is_occupied(current)) {
            self.replaced(current, reason);
            self.end(
                current,
                Some(format!("the control daemon is {reason}, and is being replaced")),
            );
        } else {
            self.start(place, Some(reason));
        }
    }

    fn reason_to_replace(&mut self, id: ServerId) -> Option<Reason> {
        let server = &self.servers[&id];
        match (server.state, self.rules.on_wedge) {
            _ if self.cells[&server.place].is_replacement_asked => Some(Reason::Asked),
            (_, OnWedge::Report) => None,
            (State::Wedged, _) => Some(Reason::Wedged),
            (State::Unattachable, _) => Some(Reason::Unattachable),
            (State::Faulted, OnWedge::WhenIdle) => {
                let have_shims = server.unseen_clients() == 0
                    && self.clients_of(id).all(|client| client.shim.is_some());
                let patience = if have_shims { FAULT_PATIENCE_WITH_SHIMS } else { FAULT_PATIENCE };
                (server.checked >= server.watchdog.faulted_since? + patience)
                    .then_some(Reason::Faulted)
            }
            _ => None,
        }
    }

    fn start(&mut self, place: &Place, reason: Option<Reason>) {
        if !self.has_come(self.cells[place].start_at) {
            return;
        }
        if let Some(empty) = self.cell_to_give_up(place) {
            return self.withdraw(&empty);
        }
        if let Some(why) = self.obstacle(place) {
            return self.cannot_start(place, why);
        }
        while self.servers.contains_key(&self.next_server) {
            self.next_server += 1;
        }
        let server = self.next_server;
        self.next_server += 1;
        self.cells.entry(place.clone()).or_default().reason = reason;
        self.servers.insert(server, Server::new(place.clone(), Stage::Starting, self.now));
        self.actions.push(Action::Start { server, place: place.clone() });
    }

    /// The cell that should go early, for this place to have one: that which has been empty longest.
    fn cell_to_give_up(&self, place: &Place) -> Option<Place> {
        // One that is already going has no entry, and so comes first.
        let idle_since = |it| self.cells.get(it).map_or(Some(Time::ZERO), |cell| cell.idle_since);
        let is_empty = |cell: &&Place| {
            self.servers_of(cell.group).all(|(id, it)| it.place != **cell || !self.is_occupied(id))
        };
        let empty = self.cells_in_the_way(place).into_iter().filter(is_empty);
        empty.filter_map(|cell| Some((idle_since(cell)?, cell))).min().map(|it| it.1.clone())
    }

    pub(super) fn cannot_start(&mut self, place: &Place, why: String) {
        let cell = self.cells.entry(place.clone()).or_default();
        if cell.failure.as_ref() != Some(&why) {
            let (gpu, cell) = (self.groups[place.group].uuid(), place.cell.as_deref());
            warn!(gpu, cell, cause = why, "cannot start a server, and will try again");
        }
        (cell.failure, cell.is_replacement_asked) = (Some(why), false);
        cell.pause = cell.pause.max(FIRST_PAUSE);
        cell.back_off(self.now);
        let start_at = cell.start_at;
        self.has_come(start_at);
    }
}
