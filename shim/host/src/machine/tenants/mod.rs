//! Who is on the GPUs: each tenant, its shim and its clients, and the holds on dead clients' memory.

mod client;
mod holds;
mod memory;
mod ownership;
mod sightings;
mod stuck;
#[cfg(test)]
mod tests;
mod views;

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use mps_shim_protocol::host::Hello;
use mps_shim_protocol::status::host::Departed;

use self::client::Client;
use super::facts::{ClientId, Identity, ServerId, ShimId, TenantId, TenantName, Time, tenant_name};

#[derive(Default)]
pub struct Tenants {
    tenants: BTreeMap<TenantId, Tenant>,
    /// Each client refers to its tenant. A client may arrive before its tenant is known, and may
    /// move to another tenant when a shim registers.
    clients: BTreeMap<ClientId, Client>,
    clients_created: u64,
    departures: VecDeque<Departed>,
    /// How many clients have left, by group and by kind of departure.
    departure_counts: BTreeMap<(usize, &'static str), u64>,
    /// How many clients have been evicted, by group.
    evictions: BTreeMap<usize, u64>,
    has_warned_of_rights: bool,
    news: Vec<News>,
}

/// A container, or what stands for one: a shim with its descendants, or the processes of one name.
/// It lasts until its shim and all of its clients have been forgotten.
struct Tenant {
    name: TenantName,
    /// The process of the tenant's shim, or else of its first client.
    process: Identity,
    shim: Option<Shim>,
    /// The tenant's highest memory use in any read of a card.
    peak_bytes: u64,
}

struct Shim {
    group: usize,
    request: Hello,
    /// When its connection closed.
    left: Option<Time>,
    /// How long its heartbeats wait for the GPU.
    wait_micros: Option<u64>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum News {
    /// A descendant of this shim has just attached to the server.
    Joined {
        shim: ShimId,
        server: ServerId,
    },
    ContextOpened {
        group: usize,
    },
    /// We have closed our copies of a client's descriptors.
    Released {
        group: usize,
    },
}

impl Tenants {
    pub fn new(earlier_departures: Vec<Departed>) -> Self {
        Self { departures: earlier_departures.into(), ..Self::default() }
    }

    pub fn take_news(&mut self) -> Vec<News> {
        mem::take(&mut self.news)
    }

    fn tenant_of(&self, client: &Client) -> Option<&Tenant> {
        self.tenants.get(&client.tenant?)
    }

    /// The shim of the client's tenant, while it is connected.
    fn shim_of(&self, client: &Client) -> Option<ShimId> {
        self.tenant_of(client)?.connected_shim().and(client.tenant?.shim())
    }

    fn attached_client(&self, pid: i32) -> Option<ClientId> {
        let mut clients = self.clients.iter().filter(|_| pid > 0);
        clients.find(|(_, it)| it.identity.pid == pid && it.is_attached()).map(|(&id, _)| id)
    }

    fn add_client(&mut self, group: usize, identity: Identity, now: Time) -> ClientId {
        self.clients_created += 1;
        let id = ClientId(self.clients_created);
        self.clients.insert(id, Client::new(identity, group, now));
        id
    }
}

impl Tenant {
    /// The id of the tenant's container, or else its shim's instance id, or else its first
    /// process's pid and start time.
    fn id(&self) -> String {
        let instance = self.shim.as_ref().and_then(|it| it.request.instance.clone());
        self.process.container.clone().or(instance).unwrap_or_else(|| self.process_id())
    }

    fn process_id(&self) -> String {
        format!("{}-{}", self.process.pid, self.process.started.unwrap_or(0))
    }

    fn allocation(&self) -> Option<String> {
        tenant_name(self.shim.as_ref()?.request.allocation.as_ref()?)
    }

    fn connected_shim(&self) -> Option<&Shim> {
        self.shim.as_ref().filter(|shim| shim.left.is_none())
    }
}
