//! Which servers should run: one for the newcomers of each place, and older ones for as long as
//! they have clients.

use std::collections::BTreeSet;
use std::time::Duration;

use mps_shim_protocol::status::daemon::State;
use strum::{Display, EnumIter};
use tracing::warn;

use super::{Demand, MOST_SERVERS, Server, Servers, Stage};
use crate::machine::event::Action;
use crate::machine::facts::{Place, ServerId, Time};
use crate::machine::turn::Turn;
use crate::options::OnWedge;

/// Cells may not use all of a GPU's servers, so that successors can still start.
const MOST_CELLS: usize = MOST_SERVERS - 3;
/// A server that lives this long has its successor started without a pause.
const SETTLED: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// How long a fault may last before a successor takes the newcomers.
const FAULT_PATIENCE: Duration = Duration::from_secs(1);
/// The same limit for a server whose clients all have shims, which are about to end those clients.
const FAULT_PATIENCE_WITH_SHIMS: Duration = Duration::from_secs(5);

/// Why a server is replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumIter)]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    Dead,
    Wedged,
    Unattachable,
    Faulted,
    Asked,
    Displaced,
    /// Somebody has told the server to quit, so it turns newcomers away.
    Quit,
    /// Only a stuck client's work is left on the server, and only ending the server can stop that
    /// work.
    Stuck,
}

/// The state of a place that carries over from one server to the next.
#[derive(Default)]
pub struct Succession {
    /// Why the latest server could not be started.
    pub failure: Option<String>,
    pub is_replacement_asked: bool,
    /// Why a successor is starting.
    reason: Option<Reason>,
    idle_since: Option<Time>,
    start_at: Time,
    pause: Duration,
}

impl Succession {
    /// Records that a new server is current. Returns the reason for starting it, if it replaces
    /// another.
    pub fn server_linked(&mut self) -> Option<Reason> {
        (self.failure, self.is_replacement_asked) = (None, false);
        self.reason.take()
    }

    /// Records that the current server is being replaced at this age, and sets the pause before the
    /// next start.
    pub fn lose_server(&mut self, age: Duration, reason: Reason, now: Time) {
        if age >= SETTLED {
            self.pause = Duration::ZERO;
        } else if reason == Reason::Quit {
            // A server that was told to quit is no sign that its successor will fail.
            self.pause = self.pause.min(FIRST_PAUSE);
        }
        self.failure = None;
        self.back_off(now);
    }

    fn back_off(&mut self, now: Time) {
        self.start_at = now + self.pause;
        self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
    }
}

impl Servers {
    /// Asks to replace the group's common server, and each current cell server of the group that is
    /// among `others`.
    pub fn ask_for_replacement(&mut self, group: usize, others: impl Iterator<Item = ServerId>) {
        let others = others.filter_map(|id| self.servers.get(&id));
        let cells = others.filter(|it| it.stage == Stage::Current && it.place.group == group);
        for place in cells.map(|it| it.place.clone()).chain([Place::common(group)]) {
            self.places
                .insert(place, Succession { is_replacement_asked: true, ..Default::default() });
        }
    }

    pub fn settle(&mut self, demand: &Demand, turn: &mut Turn) {
        let are_kept = turn.rules.keep_servers && demand.stop_deadline.is_some();
        let common = (0..demand.groups.len()).map(Place::common);
        let others = self.places.keys().chain(&demand.places).cloned();
        for place in common.chain(others).collect::<BTreeSet<_>>() {
            if !self.is_wanted(&place, demand, turn) {
                self.withdraw(&place, are_kept, turn);
            } else if !demand.groups[place.group].is_broken {
                self.provide(&place, demand, turn);
            }
        }
        for (id, server) in &mut self.servers {
            let has_tenant = demand.occupancy.get(id).is_some_and(|it| it.has_tenant);
            let is_busy = has_tenant || server.unseen_clients() > 0;
            server.busy_since = is_busy.then(|| server.busy_since.unwrap_or(turn.now));
        }
        if !are_kept {
            let ids: Vec<_> = self.servers.keys().copied().collect();
            ids.into_iter().for_each(|id| self.end_if_done(id, demand, turn));
        }
        self.start_due_checks(turn);
    }

    fn is_wanted(&mut self, place: &Place, demand: &Demand, turn: &mut Turn) -> bool {
        let current = self.at(place, Stage::Current);
        let is_used =
            demand.places.contains(place) || current.is_some_and(|id| self.is_occupied(id, demand));
        let idle_since = &mut self.places.entry(place.clone()).or_default().idle_since;
        *idle_since = (!is_used).then(|| idle_since.unwrap_or(turn.now));
        match *idle_since {
            _ if demand.stop_deadline.is_some() => false,
            // A tenant that is saving its work may yet need a new context.
            _ if demand.groups[place.group].is_evacuating => is_used && current.is_some(),
            Some(since) if place.cell.is_some() => {
                turn.wake_at(since + turn.rules.cell_timeout);
                current.is_some() && turn.now < since + turn.rules.cell_timeout
            }
            _ => true,
        }
    }

    fn withdraw(&mut self, place: &Place, keeps_current: bool, turn: &mut Turn) {
        let unlinked =
            self.at(place, Stage::Starting).filter(|id| !self.servers[id].is_being_linked);
        unlinked.into_iter().for_each(|id| self.end(id, turn));
        if let Some(id) = self.at(place, Stage::Current).filter(|_| !keeps_current) {
            self.retire(id, turn);
            self.unlink(id, turn);
        }
        // The entry stays until its pause is over, so that a new demand can't skip the pause.
        let start_at = self.places.get(place).map_or(turn.now, |it| it.start_at);
        turn.wake_at(start_at);
        if turn.now >= start_at {
            self.places.remove(place);
        }
    }

    fn provide(&mut self, place: &Place, demand: &Demand, turn: &mut Turn) {
        if self.at(place, Stage::Starting).is_some() {
            return;
        }
        let Some(current) = self.at(place, Stage::Current) else {
            // A server that is still ending may keep the next one from using the GPU.
            if self.at(place, Stage::Ending).is_none() {
                self.start(place, None, demand, turn);
            }
            return;
        };
        let Some(reason) = self.reason_to_replace(current, demand, turn) else { return };
        let is_forced = turn.rules.on_wedge == OnWedge::Replace
            && !matches!(reason, Reason::Asked | Reason::Stuck);
        let has_no_successor =
            self.places[place].failure.is_some() || self.obstacle(place, demand).is_some();
        if is_forced || (has_no_successor && !self.is_occupied(current, demand)) {
            let reason_told = format!("the control daemon is {reason}, and is being replaced");
            self.count_replacement(current, reason, turn);
            self.lose_clients(current, &reason_told);
            self.end(current, turn);
        } else {
            self.start(place, Some(reason), demand, turn);
        }
    }

    fn reason_to_replace(&self, id: ServerId, demand: &Demand, turn: &Turn) -> Option<Reason> {
        let server = &self.servers[&id];
        let has_stuck_hold = demand.occupancy.get(&id).is_some_and(|it| it.has_stuck_hold);
        match (server.state, turn.rules.on_wedge) {
            _ if self.places[&server.place].is_replacement_asked => Some(Reason::Asked),
            // The old server must be empty first, or its stuck kernel would take half of the GPU's
            // time from the successor.
            _ if has_stuck_hold && !self.is_occupied(id, demand) => Some(Reason::Stuck),
            (_, OnWedge::Report) => None,
            (State::Wedged, _) => Some(Reason::Wedged),
            (State::Unattachable, _) => Some(Reason::Unattachable),
            (State::Faulted, OnWedge::WhenIdle) => {
                let may_linger = server.unseen_clients() > 0
                    || demand.occupancy.get(&id).is_some_and(|it| it.has_client_without_shim);
                let patience = if may_linger { FAULT_PATIENCE } else { FAULT_PATIENCE_WITH_SHIMS };
                (server.checked >= server.watchdog.faulted_since? + patience)
                    .then_some(Reason::Faulted)
            }
            _ => None,
        }
    }

    fn start(&mut self, place: &Place, reason: Option<Reason>, demand: &Demand, turn: &mut Turn) {
        let start_at = self.places[place].start_at;
        if turn.now < start_at {
            return turn.wake_at(start_at);
        }
        if let Some(empty) = self.cell_to_give_up(place, demand) {
            return self.withdraw(&empty, false, turn);
        }
        if let Some(why) = self.obstacle(place, demand) {
            return self.cannot_start(place, why, turn);
        }
        while self.servers.contains_key(&self.next_id) {
            self.next_id += 1;
        }
        let (id, gpus) = (self.next_id, turn.groups[place.group].gpus().cloned().collect());
        self.next_id += 1;
        self.places.entry(place.clone()).or_default().reason = reason;
        self.servers.insert(id, Server::new(place.clone(), gpus, Stage::Starting, turn.now));
        turn.act(Action::Start { server: id, place: place.clone() });
    }

    /// Why another server cannot be started here, if a reason is known in advance.
    fn obstacle(&self, place: &Place, demand: &Demand) -> Option<String> {
        let servers = self.of_group(place.group).count();
        if servers >= MOST_SERVERS {
            Some(format!("the GPU has {MOST_SERVERS} servers, which is the most"))
        } else if !self.cells_in_the_way(place).is_empty() {
            Some(format!("the GPU has {MOST_CELLS} cells, which is the most"))
        } else if servers == 0 && place.cell.is_none() {
            None
        } else {
            demand.groups[place.group].why_no_second_server.clone()
        }
    }

    /// All of the GPU's cells, if this place would be one too many.
    fn cells_in_the_way(&self, place: &Place) -> BTreeSet<&Place> {
        let places = self.of_group(place.group).map(|(_, server)| &server.place);
        let cells: BTreeSet<_> = places.filter(|it| it.cell.is_some()).collect();
        let is_new = place.cell.is_some() && !cells.contains(place);
        if is_new && cells.len() >= MOST_CELLS { cells } else { BTreeSet::new() }
    }

    /// The cell to end early so that this place can have one: the cell that has been empty longest.
    fn cell_to_give_up(&self, place: &Place, demand: &Demand) -> Option<Place> {
        // A cell that is already ending has no entry, and so comes first.
        let idle_since = |cell| self.places.get(cell).map_or(Some(Time::ZERO), |it| it.idle_since);
        let is_empty = |cell: &&Place| {
            let mut servers = self.of_group(cell.group);
            servers.all(|(id, it)| it.place != **cell || !self.is_occupied(id, demand))
        };
        let empty = self.cells_in_the_way(place).into_iter().filter(is_empty);
        empty.filter_map(|cell| Some((idle_since(cell)?, cell))).min().map(|it| it.1.clone())
    }

    pub(super) fn cannot_start(&mut self, place: &Place, why: String, turn: &mut Turn) {
        let succession = self.places.entry(place.clone()).or_default();
        if succession.failure.as_ref() != Some(&why) {
            let (gpu, cell) = (turn.gpu(place.group), place.cell.as_deref());
            warn!(gpu, cell, cause = why, "cannot start a server, and will try again");
        }
        (succession.failure, succession.is_replacement_asked) = (Some(why), false);
        succession.pause = succession.pause.max(FIRST_PAUSE);
        succession.back_off(turn.now);
        turn.wake_at(succession.start_at);
    }
}
