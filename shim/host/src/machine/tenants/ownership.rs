//! Which tenant each client belongs to, and what a shim may say about it.

use mps_shim_protocol::Departure;
use mps_shim_protocol::host::{ClientLimit, Hello};
use mps_shim_protocol::status::host::short_id;

use super::client::Client;
use super::{News, Shim, Tenant, Tenants};
use crate::machine::facts::{
    Applicant, ClientId, Identity, ServerId, ShimId, TenantId, TenantName, tenant_name,
};
use crate::machine::turn::Turn;

const MOST_CLIENTS_OF_A_SHIM: usize = 128;

impl Tenants {
    pub fn register(
        &mut self,
        shim: ShimId,
        group: usize,
        process: Identity,
        request: Hello,
    ) -> Applicant {
        let names = [&request.name, &process.container_name, &Some(request.host_name.clone())];
        let name = names.into_iter().flatten().find_map(|name| tenant_name(name));
        let name = name.or_else(|| process.container.as_deref().map(short_id));
        let name = name.unwrap_or_else(|| "unnamed".into());
        let name = TenantName { name, project: process.project.clone() };
        let (cell, share, instance) =
            (request.cell.clone(), request.share, request.instance.clone());
        let is_scheduled = !request.nomad_devices.is_empty();
        let shim_state = Some(Shim { group, request, left: None, wait_micros: None });
        let tenant = Tenant { name: name.clone(), process, shim: shim_state, peak_bytes: 0 };
        let applicant = Applicant {
            name,
            id: tenant.id(),
            allocation: tenant.allocation(),
            cell,
            share,
            is_scheduled,
            knows_budgets: instance.is_some(),
            instance: instance.unwrap_or_else(|| tenant.process_id()),
            pid: tenant.process.pid,
            started: tenant.process.started,
        };
        self.tenants.insert(TenantId::WithShim(shim), tenant);

        // After a restart of the daemon, a shim's clients are known before the shim registers.
        let unclaimed = self.clients.iter().filter(|(_, client)| {
            client.is_attached() && client.tenant.is_some() && !self.is_with_own_shim(client)
        });
        let moves = unclaimed.filter_map(|(&id, client)| Some((id, self.find_shim(client)?)));
        for (id, shim) in moves.collect::<Vec<_>>() {
            self.assign(id, TenantId::WithShim(shim));
        }
        applicant
    }

    pub fn note_wait(&mut self, shim: ShimId, micros: u64) {
        let tenant = self.tenants.get_mut(&TenantId::WithShim(shim));
        tenant
            .and_then(|it| it.shim.as_mut())
            .into_iter()
            .for_each(|it| it.wait_micros = Some(micros));
    }

    pub fn unregister(&mut self, shim: ShimId, turn: &Turn) {
        let tenant = self.tenants.get_mut(&TenantId::WithShim(shim));
        tenant.and_then(|it| it.shim.as_mut()).into_iter().for_each(|it| it.left = Some(turn.now));
    }

    pub fn identified(&mut self, id: ClientId, identity: Identity, turn: &mut Turn) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        client.identity = identity;
        let client = &self.clients[&id];
        // The client's shim may have introduced it already.
        if client.tenant.is_none() && !client.identity.is_probe {
            let shim = self.find_shim(client).map(TenantId::WithShim);
            let tenant = shim.unwrap_or_else(|| self.bare_tenant(id));
            self.assign(id, tenant);
            self.announce_arrival(id);
        }
        self.copy_uvm_descriptors(id, turn);
    }

    /// Announces the shim's clients that attached while no daemon ran. A client on another group is
    /// left out, since the shim may yet register there and claim it.
    pub fn announce_clients_of(&mut self, shim: ShimId) {
        let own = self.clients.iter().filter(|(_, client)| {
            client.is_attached()
                && self.shim_of(client) == Some(shim)
                && self.is_with_own_shim(client)
        });
        own.map(|(&id, _)| id)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.announce_arrival(id));
    }

    /// Announces only the shim's descendants. A client started from outside, as by `docker exec`,
    /// is not the workload's doing.
    fn announce_arrival(&mut self, id: ClientId) {
        let client = &self.clients[&id];
        let (Some(shim), Some(tenant)) = (self.shim_of(client), self.tenant_of(client)) else {
            return;
        };
        if client.identity.ancestors.contains(&tenant.process.pid) {
            self.news.extend(client.servers.iter().map(|&server| News::Joined { shim, server }));
        }
    }

    /// A shim introduces only the clients that have its agent, and may do so late. So this looks
    /// among the client's ancestors, then in its container, and last among the shims of other GPUs.
    fn find_shim(&self, client: &Client) -> Option<ShimId> {
        let Identity { ancestors, container, .. } = &client.identity;
        let shim_where = |is_here: bool, fits: &dyn Fn(&Identity) -> bool| {
            self.tenants.iter().find_map(|(id, tenant)| {
                let group = tenant.connected_shim()?.group;
                ((group == client.group) == is_here && fits(&tenant.process)).then_some(id.shim()?)
            })
        };
        let above =
            |is_here| ancestors.iter().find_map(|&pid| shim_where(is_here, &|it| it.pid == pid));
        let beside = || shim_where(true, &|it| container.is_some() && it.container == *container);
        above(true).or_else(beside).or_else(|| above(false))
    }

    fn is_with_own_shim(&self, client: &Client) -> bool {
        let shim = self.tenant_of(client).and_then(Tenant::connected_shim);
        shim.is_some_and(|shim| shim.group == client.group)
    }

    /// The tenant of a client with no shim: all such processes of its container, or of its command.
    pub(super) fn bare_tenant(&mut self, id: ClientId) -> TenantId {
        let process = &self.clients[&id].identity;
        let container_id = process.container.as_deref().map(short_id);
        let name = process.container_name.clone().or(container_id);
        let name = name.unwrap_or_else(|| process.command.clone());
        let name = TenantName { name, project: process.project.clone() };
        let is_same = |tenant: &Tenant| {
            tenant.shim.is_none()
                && (&tenant.name, &tenant.process.container) == (&name, &process.container)
        };
        if let Some((&known, _)) = self.tenants.iter().find(|(_, tenant)| is_same(tenant)) {
            return known;
        }
        let tenant = Tenant { name, process: process.clone(), shim: None, peak_bytes: 0 };
        self.tenants.insert(TenantId::Bare(id), tenant);
        TenantId::Bare(id)
    }

    fn assign(&mut self, id: ClientId, tenant: TenantId) {
        self.clients.entry(id).and_modify(|client| client.tenant = Some(tenant));
    }

    /// A shim may introduce only a process that it could kill, and that no other shim has claimed.
    /// `server` is the server that the shim was admitted to.
    pub fn introduced(
        &mut self,
        shim: ShimId,
        number: u64,
        identity: Identity,
        server: Option<ServerId>,
        turn: &mut Turn,
    ) {
        let owner = TenantId::WithShim(shim);
        let Some(tenant) = self.tenants.get(&owner) else { return };
        let (speaker, Some(&Shim { group, .. })) = (&tenant.process, tenant.connected_shim())
        else {
            return;
        };
        let is_within_reach = (speaker.pid == 0) == (identity.pid == 0)
            && speaker.container == identity.container
            && (speaker.uid == Some(0) || speaker.uid == identity.uid || identity.pid == 0);
        let known = self.attached_client(identity.pid);
        let claimant = known.and_then(|id| self.shim_of(&self.clients[&id]));
        let is_claimed = claimant.is_some_and(|other| other != shim)
            && !identity.ancestors.contains(&speaker.pid);
        let own = self.clients.values().filter(|it| it.tenant == Some(owner) && !it.is_released());
        if !is_within_reach || is_claimed || own.count() >= MOST_CLIENTS_OF_A_SHIM {
            return;
        }
        let id = known.unwrap_or_else(|| self.add_client(group, identity.clone(), turn.now));
        // After an `exec` the number belongs to the new program, and the shim will report nothing
        // more about the old one.
        let earlier =
            self.clients.values_mut().filter(|it| it.introduction == Some((shim, number)));
        earlier
            .filter(|it| it.reported.is_none() && !it.is_attached())
            .for_each(|it| it.introduction = None);
        self.clients.entry(id).and_modify(|client| {
            // The log can't tell one process outside our pid namespace from another.
            client.servers.extend(server.filter(|_| identity.pid == 0));
            (client.introduction, client.identity) = (Some((shim, number)), identity);
        });
        self.assign(id, owner);
        self.tell_shim_if_covered(id, turn);
    }

    pub fn departed(&mut self, shim: ShimId, number: u64, how: Departure, turn: &Turn) {
        self.set_stuck(shim, number, how == Departure::Stuck);
        let client = self.introduced_as(shim, number).and_then(|id| self.clients.get_mut(&id));
        let Some(client) = client else { return };
        client.reported = Some(how);
        // Any other client's departure is seen in its server's log or by the end of its process.
        if client.identity.pid == 0 || client.servers.is_empty() {
            client.depart(turn.now);
        }
    }

    pub fn note_limit(&mut self, shim: ShimId, number: u64, limit: ClientLimit) {
        if let Some(client) =
            self.introduced_as(shim, number).and_then(|id| self.clients.get_mut(&id))
        {
            client.limit = Some(limit);
        }
    }

    /// The number may belong to a later client too, such as the next program of one that called `exec`.
    pub fn released_by_shim(&mut self, shim: ShimId, number: u64, turn: &Turn) {
        let clients =
            self.clients.values_mut().filter(|it| it.introduction == Some((shim, number)));
        for client in clients.filter(|client| client.reported.is_some()) {
            client.released_by_shim.get_or_insert(turn.now);
        }
    }

    pub fn attached_as(&self, shim: ShimId, number: u64) -> Option<ClientId> {
        self.introduced_as(shim, number).filter(|id| self.clients[id].is_attached())
    }

    /// The servers of the client that a shim calls by this number.
    pub fn servers_of(&self, shim: ShimId, number: u64) -> impl Iterator<Item = ServerId> {
        let client = self.introduced_as(shim, number).map(|id| &self.clients[&id]);
        client.into_iter().flat_map(|client| client.servers.iter().copied())
    }

    pub(super) fn introduced_as(&self, shim: ShimId, number: u64) -> Option<ClientId> {
        let mut newest_first = self.clients.iter().rev();
        newest_first.find(|(_, it)| it.introduction == Some((shim, number))).map(|(&id, _)| id)
    }
}
