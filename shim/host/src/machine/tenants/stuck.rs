//! Dead clients whose kernels may never end. Their memory is held until their servers have ended.

use std::collections::BTreeSet;

use mps_shim_console::values::Limit;
use mps_shim_protocol::Gpu;
use mps_shim_protocol::host::{DaemonLimit, Directive};
use mps_shim_protocol::status::host::StuckClient;
use tracing::{info, warn};

use super::Tenants;
use super::client::{Client, Presence};
use crate::machine::event::Action;
use crate::machine::facts::{ClientId, Identity, ServerId, ShimId, Time, seconds};
use crate::machine::stored::{Keeper, StoredStuck};
use crate::machine::turn::Turn;
use crate::options::Rules;

#[derive(Default)]
pub struct Stuck {
    ended_servers: BTreeSet<ServerId>,
    is_announced: bool,
    keeper: Option<Keeper>,
    /// An earlier daemon began the hold, so the keeper alone has the descriptors.
    is_adopted: bool,
}

impl Client {
    /// The servers on which its work may still run, if it is stuck and we hold its memory.
    pub fn stuck_on(&self) -> Vec<ServerId> {
        let stuck = self.stuck.as_ref().filter(|_| self.is_held() && self.poisoned.is_none());
        stuck.map_or(Vec::new(), |it| {
            self.servers_at_risk().difference(&it.ended_servers).copied().collect()
        })
    }

    pub fn has_stuck_hold(&self) -> bool {
        !self.stuck_on().is_empty()
    }

    /// Whether its hold will outlast this daemon.
    pub fn has_keeper(&self) -> bool {
        self.stuck.as_ref().is_some_and(|stuck| stuck.keeper.is_some())
    }
}

/// `None` means that the hold has no time limit. A stuck client is held at least as long as any
/// other.
pub fn end_of_stuck_hold(departed: Time, rules: &Rules) -> Option<Time> {
    rules.stuck_hold.0.map(|limit| departed + limit.max(rules.hold))
}

impl Tenants {
    /// Tells the shim that the daemon will hold this client's memory if it gets stuck, so that the
    /// shim's own messages are accurate.
    pub(super) fn tell_shim_if_covered(&self, id: ClientId, turn: &mut Turn) {
        let Rules { stuck_hold: Limit(limit), hold, .. } = turn.rules;
        let client = self.clients.get(&id).filter(|it| it.has_descriptors);
        if let Some((shim, number)) = client.and_then(|it| it.introduction)
            && limit.is_none_or(|limit| limit > hold)
        {
            let daemon_limit = Some(DaemonLimit { bytes: turn.rules.limits.memory_limit_bytes() });
            turn.act(Action::Tell(shim, Directive::Covered { client: number, daemon_limit }));
        }
    }

    pub fn set_stuck(&mut self, shim: ShimId, number: u64, is_stuck: bool) {
        let client = self.introduced_as(shim, number).and_then(|id| self.clients.get_mut(&id));
        if let Some(client) = client.filter(|it| it.reported.is_none()) {
            client.stuck = is_stuck.then(|| client.stuck.take().unwrap_or_default());
        }
    }

    pub(super) fn begin_stuck_holds(&mut self, turn: &mut Turn) {
        for (&id, client) in self.clients.iter_mut().filter(|(_, it)| it.has_stuck_hold()) {
            let (servers, pid) = (client.stuck_on(), client.identity.pid);
            let Some(stuck) = client.stuck.as_mut().filter(|it| !it.is_announced) else { continue };
            stuck.is_announced = true;
            let tenant = client.tenant.and_then(|id| self.tenants.get(&id));
            warn!(
                gpu = turn.gpu(client.group),
                tenant = tenant.map(|it| it.name.to_string()),
                pid,
                "a client is stuck, so its memory is held until its server has no other client"
            );
            turn.act(Action::StartKeeper { client: id, servers });
        }
    }

    pub fn keeper_started(&mut self, id: ClientId, keeper: Keeper) {
        let stuck = self.clients.get_mut(&id).and_then(|client| client.stuck.as_mut());
        stuck.into_iter().for_each(|stuck| stuck.keeper = Some(keeper));
    }

    pub fn keeper_ended(&mut self, id: ClientId, turn: &mut Turn) {
        let Some(Client { stuck: Some(stuck), presence, identity, .. }) = self.clients.get_mut(&id)
        else {
            return;
        };
        stuck.keeper = None;
        if let (true, Presence::Departed { at }) = (stuck.is_adopted, *presence) {
            info!(
                pid = identity.pid,
                "the keeper of a stuck client's memory has ended, and the hold with it"
            );
            self.release_at(id, at, turn.now, turn);
        }
    }

    /// The MPS server's process has gone, and the work of all its clients with it.
    pub fn server_ended(&mut self, server: ServerId, turn: &Turn) {
        for client in self.clients.values_mut().filter(|it| it.stuck_on().contains(&server)) {
            client.stuck.iter_mut().for_each(|stuck| _ = stuck.ended_servers.insert(server));
            if !client.has_stuck_hold() {
                client.poisoned = Some(turn.now);
                client.delist(turn.now);
            }
        }
    }

    pub(super) fn adopt_stuck(
        &mut self,
        server: ServerId,
        group: usize,
        stored: StoredStuck,
        turn: &mut Turn,
    ) {
        let StoredStuck { tenant, project, container, pid, departed, memory_bytes, keeper } =
            stored;
        let has_this_keeper =
            |it: &&mut Client| it.stuck.as_ref().is_some_and(|it| it.keeper == Some(keeper));
        if let Some(known) = self.clients.values_mut().find(has_this_keeper) {
            known.servers.insert(server);
            return;
        }
        let (at, container_name) = (Time::from_secs(departed), Some(tenant));
        let identity = Identity { pid, container, container_name, project, ..Identity::default() };
        let id = self.add_client(group, identity, at);
        let tenant = Some(self.bare_tenant(id));
        self.clients.entry(id).and_modify(|client| {
            (client.tenant, client.servers, client.memory_bytes) =
                (tenant, [server].into(), memory_bytes);
            client.presence = Presence::Departed { at };
            (client.has_descriptors, client.has_ended, client.is_in_history) = (true, true, true);
            let keeper = Some(keeper);
            client.stuck =
                Some(Stuck { keeper, is_announced: true, is_adopted: true, ..Stuck::default() });
        });
        turn.act(Action::FollowKeeper { client: id, keeper });
    }

    /// The stuck clients to store for the next daemon, with each server that they are stuck on.
    pub fn stuck_to_remember(&self) -> Vec<(ServerId, StoredStuck)> {
        let mut all = Vec::new();
        for (client, departed) in self.stuck_holds() {
            let keeper = client.stuck.as_ref().and_then(|stuck| stuck.keeper);
            let Some((tenant, keeper)) = self.tenant_of(client).zip(keeper) else { continue };
            let stored = StoredStuck {
                tenant: tenant.name.name.clone(),
                project: tenant.name.project.clone(),
                container: tenant.process.container.clone(),
                pid: client.identity.pid,
                departed: departed.as_secs(),
                memory_bytes: client.memory_bytes.clone(),
                keeper,
            };
            all.extend(client.stuck_on().into_iter().map(|server| (server, stored.clone())));
        }
        all
    }

    pub fn stuck_rows(
        &self,
        group: usize,
        gpu: &Gpu,
        rules: &Rules,
        now: Time,
    ) -> Vec<StuckClient> {
        let is_here =
            |it: &Client| it.group == group && it.gpus().is_none_or(|own| own.contains(gpu));
        let row = |(client, departed): (&Client, Time)| {
            let name = &self.tenant_of(client)?.name;
            let end = end_of_stuck_hold(departed, rules);
            Some(StuckClient {
                tenant: name.name.clone(),
                project: name.project.clone(),
                pid: client.identity.pid,
                memory_bytes: client.memory_bytes.get(gpu).copied(),
                servers: client.stuck_on(),
                held_seconds: seconds(departed, now),
                released_in_seconds: end.map(|end| seconds(now, end)),
            })
        };
        self.stuck_holds().filter(|(client, _)| is_here(client)).filter_map(row).collect()
    }

    /// The clients that have a stuck hold, each with the time of its departure.
    fn stuck_holds(&self) -> impl Iterator<Item = (&Client, Time)> {
        self.clients.values().filter_map(|client| match client.presence {
            Presence::Departed { at } if client.has_stuck_hold() => Some((client, at)),
            _ => None,
        })
    }
}
