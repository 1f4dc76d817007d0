//! What the other modules and the operator may know about tenants.

use std::collections::{BTreeMap, BTreeSet};

use mps_shim_mps::usage::Usage;
use mps_shim_protocol::host::ClientLimit;
use mps_shim_protocol::status::host::{self, Departed};

use super::client::Client;
use super::{Tenant, Tenants};
use crate::machine::facts::{Involved, Occupancy, ServerId, ShimId, TenantId, TenantName, Time};

/// A row of `ps`, with the parts that this module knows.
pub struct Row {
    pub tenant: host::Tenant,
    pub shim: Option<ShimId>,
    pub born: Time,
    /// The memory limit of each of the tenant's clients, if its shim has reported it.
    pub limits: Vec<Option<ClientLimit>>,
}

impl Tenants {
    pub(super) fn clients_on(&self, server: ServerId) -> impl Iterator<Item = &Client> {
        self.clients.values().filter(move |client| client.servers.contains(&server))
    }

    /// The group's attached clients that belong to a tenant, which leaves out probes.
    fn tenant_clients_in(&self, group: usize) -> impl Iterator<Item = &Client> {
        let attached = self.clients.values().filter(|it| it.is_attached() && it.tenant.is_some());
        attached.filter(move |client| client.group == group)
    }

    /// Whether a client is attached to the server, or held on it.
    pub fn uses(&self, server: ServerId) -> bool {
        self.clients_on(server).any(|client| client.is_attached() || client.is_held())
    }

    pub fn occupancy(&self) -> BTreeMap<ServerId, Occupancy> {
        let mut all = BTreeMap::new();
        for client in self.clients.values() {
            for server in client.servers_at_risk() {
                self.add_to_occupancy(client, all.entry(server).or_default());
            }
        }
        all
    }

    pub fn occupancy_of(&self, server: ServerId) -> Occupancy {
        let mut occupancy = Occupancy::default();
        self.clients_on(server).for_each(|client| self.add_to_occupancy(client, &mut occupancy));
        occupancy
    }

    /// How many contexts the server has on its fullest GPU, apart from those of clients outside our
    /// pid namespace.
    pub fn contexts_on_fullest_gpu(&self, server: ServerId) -> usize {
        let clients =
            || self.clients_on(server).filter(|it| it.is_attached() && it.identity.pid > 0);
        let gpus: BTreeSet<_> = clients().flat_map(|it| &it.contexts.gpus).map(Some).collect();
        let count = |gpu| clients().map(|client| client.most_contexts_on(gpu)).sum();
        gpus.into_iter().chain([None]).map(count).max().unwrap_or(0)
    }

    fn add_to_occupancy(&self, client: &Client, occupancy: &mut Occupancy) {
        occupancy.has_stuck_hold |= client.has_stuck_hold();
        occupancy.has_hold |= client.is_held() && !client.has_stuck_hold();
        if client.is_attached() {
            let (is_probe, contexts) = (client.identity.is_probe, client.open_contexts());
            occupancy.pids.push(client.identity.pid);
            occupancy.has_tenant |= client.tenant.is_some();
            occupancy.has_client_without_shim |= !is_probe && self.shim_of(client).is_none();
            occupancy.contexts_to_come += usize::from(!is_probe && contexts == 0);
        }
    }

    /// Every client of the server that a verdict must consider, the newest first.
    pub fn involved(&self, server: ServerId) -> Vec<Involved> {
        let clients = self.clients.iter().rev();
        let clients = clients
            .filter(|(_, it)| it.servers_at_risk().contains(&server) && !it.identity.is_probe);
        let describe = |(&id, client): (_, &Client)| Involved {
            client: id,
            pid: client.identity.pid,
            tenant: client.tenant.zip(self.tenant_of(client).map(|it| it.name.clone())),
            gpus: client.gpus().cloned(),
            arrived: client.arrived,
            is_attached: client.is_attached(),
            has_descriptors: client.has_descriptors,
            poisoned: client.poisoned,
            exposure: self.exposure(client),
        };
        clients.map(describe).collect()
    }

    /// For the next daemon: each attached client, and each dead one that may yet cause a fault.
    pub fn processes_to_remember(&self) -> impl Iterator<Item = (ServerId, (i32, Option<u64>))> {
        let may_yet_fault = |client: &Client| {
            // A client leaves its server a moment before its exit is complete.
            (client.has_ended || client.status.is_some())
                && client.identity.started.is_some()
                && !client.is_drained()
                && client.poisoned.is_none()
                && !client.has_keeper()
        };
        let clients = self.clients.values().filter(|client| client.identity.pid > 0);
        let clients = clients
            .filter(move |it| it.is_attached() || (may_yet_fault(it) && !it.identity.is_probe));
        clients.flat_map(|client| {
            let process = (client.identity.pid, client.identity.started);
            client.servers.iter().map(move |&server| (server, process))
        })
    }

    /// Each tenant that is in a container, with that container's id.
    pub fn containers(&self) -> impl Iterator<Item = (&TenantName, &str)> {
        self.tenants.values().filter_map(|it| Some((&it.name, it.process.container.as_deref()?)))
    }

    pub fn command_of(&self, pid: i32) -> Option<String> {
        let client = self.clients.values().rev().find(|it| pid > 0 && it.identity.pid == pid)?;
        Some(client.identity.command.clone()).filter(|command| !command.is_empty())
    }

    pub fn known_pids(&self) -> BTreeSet<i32> {
        self.clients.values().map(|client| client.identity.pid).collect()
    }

    pub fn attached_pids(&self, group: usize) -> Vec<i32> {
        self.tenant_clients_in(group).map(|client| client.identity.pid).collect()
    }

    pub fn shims_with_clients(&self, group: usize) -> BTreeSet<ShimId> {
        self.tenant_clients_in(group).filter_map(|client| self.shim_of(client)).collect()
    }

    pub fn shims_with_contexts(&self, group: usize) -> BTreeSet<ShimId> {
        let clients = self.tenant_clients_in(group).filter(|client| client.open_contexts() > 0);
        clients.filter_map(|client| self.shim_of(client)).collect()
    }

    pub fn count_on(&self, group: usize) -> usize {
        let with_clients = self.tenant_clients_in(group).filter_map(|client| client.tenant);
        let with_shims = self.registered_in(group).map(|(id, _)| id);
        with_clients.chain(with_shims).collect::<BTreeSet<_>>().len()
    }

    fn registered_in(&self, group: usize) -> impl Iterator<Item = (TenantId, &Tenant)> {
        let tenants = self.tenants.iter().map(|(&id, tenant)| (id, tenant));
        tenants.filter(move |(_, it)| it.connected_shim().is_some_and(|shim| shim.group == group))
    }

    pub fn has_released_all(&self, group: usize) -> bool {
        self.clients.values().all(|client| client.group != group || client.is_released())
    }

    /// Whether any hold has no keeper, and so would end if the daemon exited.
    pub fn is_holding(&self) -> bool {
        self.clients.values().any(|client| client.is_held() && !client.has_keeper())
    }

    pub fn holds(&self, group: usize) -> usize {
        self.clients.values().filter(|client| client.group == group && client.is_held()).count()
    }

    /// Tenants' clients that are inside our pid namespace.
    pub fn visible_clients(&self, server: ServerId) -> usize {
        let attached = self.clients_on(server).filter(|it| it.is_attached() && it.tenant.is_some());
        attached.filter(|client| client.identity.pid > 0).count()
    }

    pub fn evictions(&self, group: usize) -> u64 {
        self.evictions.get(&group).copied().unwrap_or(0)
    }

    pub fn departures(&self) -> Vec<Departed> {
        self.departures.iter().cloned().collect()
    }

    /// How many clients have left, by group and by kind of departure.
    pub fn departure_counts(&self) -> impl Iterator<Item = (usize, &str, u64)> {
        self.departure_counts.iter().map(|(&(group, how), &count)| (group, how, count))
    }

    /// A tenant with no shim has a row for each cell that it is in.
    pub fn rows(
        &self,
        group: usize,
        usage: Option<&Usage>,
        cell_of: impl Fn(ServerId) -> Option<String>,
    ) -> Vec<Row> {
        let registered = self.registered_in(group).map(|(id, it)| ((id, None), it.row(id, None)));
        let mut rows: BTreeMap<_, _> = registered.collect();
        for client in self.tenant_clients_in(group) {
            let (Some(id), Some(tenant)) = (client.tenant, self.tenant_of(client)) else {
                continue;
            };
            let (pid, server) = (client.identity.pid, client.servers.first().copied());
            let cell = server.and_then(&cell_of);
            let key = (id, cell.clone().filter(|_| tenant.connected_shim().is_none()));
            let Row { tenant: row, limits, .. } =
                rows.entry(key).or_insert_with(|| tenant.row(id, cell));
            limits.push(client.limit.clone());
            let mut users = usage.iter().flat_map(|usage| &usage.users);
            let memory_bytes = users.find(|it| pid > 0 && it.pid == pid).and_then(|it| it.bytes);
            let (command, covered) = (client.identity.command.clone(), client.has_descriptors);
            row.memory_bytes += memory_bytes.unwrap_or(0);
            row.clients.push(host::Client { pid, command, memory_bytes, covered, server });
        }
        let mut rows: Vec<_> = rows.into_values().collect();
        rows.sort_by_cached_key(|row| (row.tenant.name.clone(), row.tenant.project.clone()));
        rows
    }
}

impl Tenant {
    fn row(&self, id: TenantId, cell: Option<String>) -> Row {
        let request = self.connected_shim().map(|shim| &shim.request);
        let tenant = host::Tenant {
            id: self.id(),
            name: self.name.name.clone(),
            peak_memory_bytes: self.peak_bytes,
            priority: request.map(|it| it.share.priority).unwrap_or_default(),
            share_percent: request.and_then(|it| it.share.share_percent),
            wait_seconds: self
                .connected_shim()
                .and_then(|it| it.wait_micros)
                .map(|it| it as f64 / 1e6),
            project: self.name.project.clone(),
            container: self.process.container.clone(),
            allocation: self.allocation(),
            nomad_devices: request.map(|it| it.nomad_devices.clone()).unwrap_or_default(),
            cell,
            shim: request.is_some(),
            shim_version: request.map(|it| it.release.clone()),
            shim_pid: request.map(|_| self.process.pid),
            memory_limit: request.and_then(|it| it.memory_limit.clone()),
            stop_timeout_seconds: request.map(|it| it.stop_timeout_millis as f64 / 1000.0),
            ..host::Tenant::default()
        };
        Row { tenant, shim: request.and(id.shim()), born: self.process.born, limits: Vec::new() }
    }
}
