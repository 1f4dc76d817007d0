//! What the other modules and the operator may know about servers.

use std::collections::BTreeMap;

use mps_shim_protocol::status::daemon::{self, State};
use mps_shim_protocol::status::host::{self, BlindTo, Blindness};
use strum::IntoEnumIterator;

use super::succession::Reason;
use super::{Server, Servers, Stage, log};
use crate::machine::facts::{PRIORITY_CELL, Place, ServerId, Time};
use crate::machine::stored::StoredServer;
use crate::options::{OnWedge, Rules};

/// Whether newcomers can be sent to a place.
#[derive(Debug, PartialEq, Eq)]
pub enum Availability {
    Open {
        server: ServerId,
        /// Nothing suggests that the server would turn a newcomer away.
        looks_ready: bool,
    },
    Starting,
    /// Why no server can be started.
    Failed(String),
}

impl Servers {
    pub fn current(&self, place: &Place) -> Option<ServerId> {
        self.at(place, Stage::Current)
    }

    pub fn place_of(&self, id: ServerId) -> Option<Place> {
        self.servers.get(&id).map(|server| server.place.clone())
    }

    pub fn has_any(&self, group: usize) -> bool {
        self.of_group(group).next().is_some()
    }

    pub fn lacks_a_client_list(&self, group: usize) -> bool {
        self.of_group(group).any(|(_, server)| server.has_unknown_clients)
    }

    pub fn availability(&self, place: &Place) -> Availability {
        let is_starting = self.at(place, Stage::Starting).is_some();
        match (self.current(place), self.succession(place).1) {
            (Some(id), failure) => {
                let server = &self.servers[&id];
                let looks_ready =
                    server.state == State::Ready && !server.watchdog.has_unjudged_trouble();
                // A newcomer that joined now would keep the old server beside its successor. That
                // is no reason to wait for a successor that keeps failing.
                if is_starting && !(failure.is_some() && looks_ready) {
                    return Availability::Starting;
                }
                Availability::Open { server: id, looks_ready }
            }
            (None, Some(why)) if place.cell.is_none() || !is_starting => Availability::Failed(why),
            (None, _) => Availability::Starting,
        }
    }

    /// Whether a replacement has been asked for, and why the latest server could not be started.
    pub fn succession(&self, place: &Place) -> (bool, Option<String>) {
        let succession = self.places.get(place);
        succession.map_or((false, None), |it| (it.is_replacement_asked, it.failure.clone()))
    }

    /// `None` until each group has its first server, has failed to get one, or needs none.
    pub fn outcome_of_start(
        &self,
        groups: usize,
        needs_none: impl Fn(usize) -> bool,
    ) -> Option<Result<(), String>> {
        let mut failures = Vec::new();
        for place in (0..groups).filter(|&group| !needs_none(group)).map(Place::common) {
            if self.current(&place).is_none() {
                failures.push(self.succession(&place).1?);
            }
        }
        let is_useless = failures.len() == groups && !self.servers.values().any(Server::is_serving);
        Some(failures.into_iter().next().filter(|_| is_useless).map_or(Ok(()), Err))
    }

    /// Whether a daemon that is stopping has nothing more to do for its servers.
    pub fn are_settled(&self, are_kept: bool) -> bool {
        self.servers.values().all(|server| are_kept && server.is_serving())
    }

    /// The state of the server that takes the group's newcomers, and what there is to say about it.
    pub fn condition(&self, group: usize, rules: &Rules) -> (State, Vec<String>) {
        let (_, failure) = self.succession(&Place::common(group));
        let Some(server) = self.current(&Place::common(group)).map(|id| &self.servers[&id]) else {
            let is_first = failure.is_none() && !self.served.contains(&group);
            return (if is_first { State::Starting } else { State::Dead }, Vec::from_iter(failure));
        };
        let is_stuck = matches!(server.state, State::Wedged | State::Unattachable);
        let plan = match failure {
            _ if is_stuck && rules.on_wedge == OnWedge::Report => {
                Some("`mps-shim gpu replace` would start a new server for new clients".into())
            }
            Some(why) if !server.state.is_healthy() => Some(format!(
                "no successor can start, as {why}, so it stays until its clients have left"
            )),
            _ => None,
        };
        (server.state, server.detail.clone().into_iter().chain(plan).collect())
    }

    /// What the daemon cannot see of the group's servers. Each kind is reported once, for the first
    /// server that it affects.
    pub fn blindness(&self, group: usize) -> Vec<Blindness> {
        let first = |to, detail: &dyn Fn(&Server) -> Option<String>| {
            let mut servers = self.of_group(group).filter(|(_, server)| server.is_serving());
            Some(Blindness { to, detail: servers.find_map(|(_, server)| detail(server))? })
        };
        let unchecked = |cause| format!("it cannot be checked: {cause}");
        let found = [
            first(BlindTo::Checks, &|it| it.own_trouble.clone().map(unchecked)),
            first(BlindTo::Log, &|it| it.log.trouble.map(log::describe)),
            first(BlindTo::LogWrites, &|it| {
                it.log.unwatched.as_deref().map(log::describe_unwatched)
            }),
        ];
        found.into_iter().flatten().collect()
    }

    pub fn control_pid(&self, place: &Place) -> Option<i32> {
        self.servers[&self.current(place)?].control_pid
    }

    /// The control daemons' last answers, with that of the group's current one first.
    pub fn answers(
        &self,
        group: usize,
        command_of: impl Fn(i32) -> Option<String>,
    ) -> Vec<daemon::Server> {
        let serving = self.of_group(group).map(|(_, it)| it).filter(|it| it.is_serving());
        let mut servers: Vec<_> = serving.collect();
        servers.sort_by_key(|it| (it.stage != Stage::Current, it.place.cell.is_some()));
        let client = |&pid| daemon::Client { pid, command: command_of(pid) };
        let answers = servers.iter().flat_map(|server| &server.listed).map(|it| daemon::Server {
            pid: it.pid,
            state: it.state.clone(),
            clients: it.clients.iter().map(client).collect(),
        });
        answers.collect()
    }

    /// How many servers have been replaced, for every reason, including those with a count of zero.
    pub fn replacements(&self, group: usize) -> BTreeMap<String, u64> {
        let count = |reason| self.replacements.get(&(group, reason)).copied().unwrap_or(0);
        Reason::iter().map(|reason| (reason.to_string(), count(reason))).collect()
    }

    /// Since when more than one of the group's servers has had tenants. The high-priority server is
    /// meant to share the GPU's time with the others, so it does not count.
    pub fn split_since(&self, group: usize) -> Option<Time> {
        let ordinary =
            self.of_group(group).filter(|(_, it)| it.place.cell.as_deref() != Some(PRIORITY_CELL));
        let mut busy: Vec<_> = ordinary.filter_map(|(_, it)| it.busy_since).collect();
        busy.sort();
        busy.get(1).copied()
    }

    pub fn unseen_clients_of(&self, id: ServerId) -> usize {
        self.servers.get(&id).map_or(0, Server::unseen_clients)
    }

    pub fn unseen_clients(&self, group: usize) -> usize {
        self.of_group(group).map(|(_, server)| server.unseen_clients()).sum()
    }

    pub fn rows(&self, group: usize, visible: impl Fn(ServerId) -> usize) -> Vec<host::Server> {
        let row = |(id, server): (ServerId, &Server)| host::Server {
            id,
            cell: server.place.cell.clone(),
            current: server.stage == Stage::Current,
            state: server.state,
            control_pid: server.control_pid,
            server_pid: server.listed.first().map(|listed| listed.pid),
            clients: visible(id) + server.unseen_clients(),
        };
        self.of_group(group).map(row).collect()
    }

    /// The servers' state for the next daemon. The caller fills in their clients.
    pub fn stored(&self) -> BTreeMap<ServerId, StoredServer> {
        let store = |server: &Server| StoredServer {
            clients: Vec::new(),
            stuck: Vec::new(),
            has_unknown_clients: server.has_unknown_clients,
            unseen: server.log.unseen,
            uid: server.uid,
            is_faulted: server.state == State::Faulted,
            busy_since: server.busy_since.map(|time| time.as_secs()),
        };
        self.servers.iter().map(|(&id, server)| (id, store(server))).collect()
    }
}
