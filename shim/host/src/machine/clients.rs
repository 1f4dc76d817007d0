//! The processes that are attached to a server: how they are found, whose they are, and their going.

use std::collections::BTreeSet;
use std::process::ExitStatus;
use std::time::Duration;

use mps_shim_protocol::Departure;
use mps_shim_protocol::host::Directive;

use super::Machine;
use super::event::{Action, ClientId, Identity, ServerId, ShimId, Time};
use super::server::Stage;

/// What one shim may introduce.
const MOST_CLIENTS_OF_A_SHIM: usize = 128;
/// For a new context to show in `nvidia-smi`, with those that follow it closely.
const SAMPLE_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Client {
    pub identity: Identity,
    pub group: usize,
    /// A context that is made after a succession may be on the new one.
    pub servers: BTreeSet<ServerId>,
    pub shim: Option<ShimId>,
    /// What its shim calls it.
    pub number: Option<u64>,
    /// Empty until it has been identified.
    pub tenant: String,
    pub arrived: Time,
    pub contexts: usize,
    pub has_had_context: bool,
    pub is_covered: bool,
    pub poisoned: Option<Time>,
    /// When it ended, or left its server in another way.
    pub gone: Option<Time>,
    pub has_ended: bool,
    pub status: Option<ExitStatus>,
    /// By its shim.
    pub reported: Option<Departure>,
    pub released: Option<Time>,
    pub is_recorded: bool,
    /// The log told of its arrival, and so will tell of its departure.
    is_logged: bool,
    is_evicted: bool,
}

impl Client {
    pub fn is_attached(&self) -> bool {
        self.gone.is_none()
    }

    /// Dead, with its memory still mapped by us.
    pub fn is_held(&self) -> bool {
        self.is_covered && self.gone.is_some() && self.released.is_none()
    }

    pub fn is_tenant_s(&self) -> bool {
        !self.identity.is_probe && !self.tenant.is_empty()
    }
}

impl Machine {
    pub(super) fn clients_of(&self, server: ServerId) -> impl Iterator<Item = &Client> {
        self.clients.values().filter(move |it| it.is_attached() && it.servers.contains(&server))
    }

    /// Whether ending the server could take anything from anyone.
    pub(super) fn is_occupied(&self, id: ServerId) -> bool {
        let server = &self.servers[&id];
        let uses = |it: &Client| it.servers.contains(&id) && (it.is_attached() || it.is_held());
        server.unseen_clients() > 0
            || self.clients.values().any(uses)
            || (server.has_unknown_clients && self.may_have_outsiders(server.place.group))
    }

    fn attached_client(&self, pid: i32) -> Option<ClientId> {
        let mut clients = self.clients.iter().filter(|_| pid > 0);
        clients.find(|(_, it)| it.identity.pid == pid && it.is_attached()).map(|(&id, _)| id)
    }

    pub fn attached_as(&self, shim: ShimId, number: u64) -> Option<ClientId> {
        self.introduced_client(shim, number).filter(|id| self.clients[id].is_attached())
    }

    pub(super) fn introduced_client(&self, shim: ShimId, number: u64) -> Option<ClientId> {
        let mut newest_first = self.clients.iter().rev();
        newest_first
            .find(|(_, it)| (it.shim, it.number) == (Some(shim), Some(number)))
            .map(|it| *it.0)
    }

    pub(super) fn command_of(&self, pid: i32) -> Option<String> {
        let client = self.clients.values().rev().find(|it| pid > 0 && it.identity.pid == pid)?;
        Some(client.identity.command.clone()).filter(|command| !command.is_empty())
    }

    fn add_client(&mut self, group: usize, pid: i32) -> ClientId {
        self.next_client += 1;
        let identity = Identity { pid, born: self.now, ..Identity::default() };
        let client = Client { identity, group, arrived: self.now, ..Client::default() };
        self.clients.insert(ClientId(self.next_client), client);
        ClientId(self.next_client)
    }

    /// The client with this pid, which is followed from now on if it is new.
    pub(super) fn meet(
        &mut self,
        server: ServerId,
        pid: i32,
        started: Option<u64>,
    ) -> Option<&mut Client> {
        let group = self.servers.get(&server).filter(|_| pid > 0)?.place.group;
        let id = self.attached_client(pid).unwrap_or_else(|| {
            let client = self.add_client(group, pid);
            self.actions.push(Action::Follow { client, pid, started });
            client
        });
        let client = self.clients.get_mut(&id)?;
        client.servers.insert(server);
        Some(client)
    }

    pub(super) fn attached(&mut self, server: ServerId, pid: i32) {
        self.meet(server, pid, None).into_iter().for_each(|client| client.is_logged = true);
    }

    /// Its UVM descriptors are all open by now, and it has queued no work yet.
    pub(super) fn context_opened(&mut self, server: ServerId, pid: i32) {
        let Some(client) = self.meet(server, pid, None) else { return };
        // It has outlived a fault, and can have work again.
        if client.contexts == 0 {
            client.poisoned = None;
            client.reported.take_if(|how| *how == Departure::Poisoned);
        }
        (client.contexts, client.has_had_context) = (client.contexts + 1, true);
        self.attached_client(pid).into_iter().for_each(|client| self.cover(client));
        self.sample_within(SAMPLE_DELAY);
    }

    pub(super) fn context_closed(&mut self, pid: i32) {
        if let Some(client) = self.attached_client(pid).and_then(|id| self.clients.get_mut(&id)) {
            client.contexts = client.contexts.saturating_sub(1);
        }
    }

    pub(super) fn detached(&mut self, server: ServerId, pid: i32) {
        let Some(id) = self.attached_client(pid) else { return };
        let Some(client) = self.clients.get_mut(&id) else { return };
        if client.servers.iter().any(|&other| other != server) {
            client.servers.remove(&server);
        } else {
            client.gone = Some(self.now);
            self.actions.push(Action::Examine(id));
        }
    }

    /// An answer is as old as its question, and the log may have told of more since.
    pub(super) fn listed(&mut self, server: ServerId, pids: &[i32], asked: Time) {
        let is_missing = |it: &&Client| {
            !it.is_logged && it.arrived < asked && it.is_covered && !pids.contains(&it.identity.pid)
        };
        let missing = self.clients_of(server).filter(is_missing).map(|it| it.identity.pid);
        for pid in missing.collect::<Vec<_>>() {
            self.detached(server, pid);
        }
        for &pid in pids {
            if !self.clients.values().any(|it| it.identity.pid == pid && it.gone.is_some()) {
                self.meet(server, pid, None);
            }
            let uncovered = self.attached_client(pid).filter(|id| !self.clients[id].is_covered);
            uncovered.into_iter().for_each(|client| self.cover(client));
        }
    }

    pub(super) fn identified(&mut self, id: ClientId, identity: Identity) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        // Its shim may have introduced it first, and the shim's name for it stands.
        if client.shim.is_none() && client.number.is_none() {
            client.tenant = identity.name().unwrap_or_else(|| identity.command.clone());
        }
        client.identity = identity;
        self.find_shim(id);
        self.cover(id);
    }

    /// A shim introduces only the clients that have its agent, and may do so late.
    pub(super) fn find_shim(&mut self, id: ClientId) {
        let Some(client) = self.clients.get_mut(&id).filter(|it| it.shim.is_none()) else { return };
        let Identity { ancestors, container, .. } = &client.identity;
        let shim_where = |fits: &dyn Fn(&Identity) -> bool| {
            self.shims.iter().find(|(_, shim)| shim.group == client.group && fits(&shim.identity))
        };
        let above = ancestors.iter().find_map(|&pid| shim_where(&|shim| shim.pid == pid));
        let beside = || shim_where(&|shim| container.is_some() && shim.container == *container);
        if let Some((&id, shim)) = above.or_else(beside) {
            (client.shim, client.tenant) = (Some(id), shim.name.clone());
        }
    }

    /// A shim may speak only for a process that it could kill, and that no other has claimed.
    pub(super) fn introduced(&mut self, id: ShimId, number: u64, identity: Identity) {
        let Some(shim) = self.shims.get(&id) else { return };
        let (speaker, place, tenant) = (&shim.identity, shim.place(), shim.name.clone());
        let is_within_reach = (speaker.pid == 0) == (identity.pid == 0)
            && speaker.container == identity.container
            && (speaker.uid == Some(0) || speaker.uid == identity.uid || identity.pid == 0);
        let known = self.attached_client(identity.pid);
        let is_claimed = known.and_then(|it| self.clients[&it].shim).is_some_and(|owner| {
            let is_above = || identity.ancestors.contains(&speaker.pid);
            owner != id && self.shims.contains_key(&owner) && !is_above()
        });
        let count = self.clients.values().filter(|it| it.shim == Some(id) && it.released.is_none());
        if !is_within_reach || is_claimed || count.count() >= MOST_CLIENTS_OF_A_SHIM {
            return;
        }
        let server = self.server_at(&place, Stage::Current).filter(|_| identity.pid == 0);
        let client = known.unwrap_or_else(|| self.add_client(place.group, identity.pid));
        self.clients.entry(client).and_modify(|client| {
            client.servers.extend(server);
            (client.shim, client.number) = (Some(id), Some(number));
            (client.identity, client.tenant) = (identity, tenant);
        });
    }

    pub(super) fn exiting(&mut self, id: ClientId, status: ExitStatus) {
        self.clients.entry(id).and_modify(|client| client.status = Some(status));
    }

    pub(super) fn ended(&mut self, id: ClientId) {
        if let Some(client) = self.clients.get_mut(&id).filter(|it| it.released.is_none()) {
            (client.gone, client.has_ended) = (Some(self.now), true);
        }
    }

    /// The work of those that had arrived by then has been cancelled.
    pub(super) fn poison(&mut self, server: ServerId, by: Time) {
        let clients = self.clients.values_mut().filter(|it| it.servers.contains(&server));
        for client in clients.filter(|client| client.arrived <= by) {
            client.poisoned.get_or_insert(self.now);
        }
    }

    /// Its MPS server is going, through no tenant's fault.
    pub(super) fn lose_clients(&mut self, server: ServerId, reason: &str) {
        for shim in self.clients_of(server).filter_map(|it| it.shim).collect::<BTreeSet<_>>() {
            self.actions
                .push(Action::Tell(shim, Directive::ServerEnding { reason: reason.into() }));
        }
        self.poison(server, self.now);
        for client in self.clients.values_mut().filter(|it| it.servers.contains(&server)) {
            client.gone.get_or_insert(self.now);
        }
        self.servers.entry(server).and_modify(|server| {
            (server.unseen, server.has_unknown_clients) = (None, false);
            server.listed.clear();
        });
    }

    pub(super) fn evict(&mut self, server: ServerId) {
        let holders = self.servers[&server].listed_clients();
        let holders = holders.filter_map(|pid| self.attached_client(pid));
        let holders: Vec<_> = holders.filter(|id| !self.clients[id].is_evicted).collect();
        self.actions.extend(holders.into_iter().map(Action::Evict));
    }

    pub(super) fn evicted(&mut self, id: ClientId) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        let (group, Identity { pid, command, .. }) =
            (&mut self.groups[client.group], &client.identity);
        tracing::warn!(
            gpu = group.uuid(),
            pid,
            command,
            "killed a client that held the server in FAULT"
        );
        client.is_evicted = true;
        group.counts.evictions += 1;
    }
}
