//! How much memory each tenant has, alive and held.

use std::collections::{BTreeMap, BTreeSet};

use mps_shim_mps::usage::Usage;

use super::Tenants;
use super::client::Client;
use crate::machine::facts::{Holds, MemoryUse, ProcessUse, ShimId, TenantId};

fn by_pid(usage: &Usage) -> BTreeMap<i32, u64> {
    usage.users.iter().filter(|it| it.pid > 0).filter_map(|it| Some((it.pid, it.bytes?))).collect()
}

impl Tenants {
    /// Records the clients' memory from one read of a card. Returns the total of each tenant that
    /// has a shim.
    pub fn note_memory(&mut self, usage: &Usage) -> Vec<(ShimId, u64)> {
        let (figures, mut totals) = (by_pid(usage), BTreeMap::<_, u64>::new());
        for client in self.clients.values_mut().filter(|it| it.is_attached()) {
            // A client that the read omits keeps its last figure, since it may be dying with its
            // memory still mapped.
            if let Some(&bytes) = figures.get(&client.identity.pid) {
                client.memory_bytes.insert(usage.gpu.clone(), bytes);
                *totals.entry(client.tenant).or_default() += bytes;
            }
        }
        for (id, &total) in &totals {
            let tenant = id.and_then(|id| self.tenants.get_mut(&id));
            tenant.into_iter().for_each(|it| it.peak_bytes = it.peak_bytes.max(total));
        }
        totals.into_iter().filter_map(|(id, total)| Some((id?.shim()?, total))).collect()
    }

    /// The memory use on one card of each tenant that has or had a shim.
    pub fn memory_uses(&self, usage: &Usage) -> BTreeMap<ShimId, MemoryUse> {
        let (figures, mut uses) = (by_pid(usage), BTreeMap::<_, MemoryUse>::new());
        for client in self.clients.values().filter(|it| !it.identity.is_probe) {
            let (Some(shim), pid) = (client.tenant.and_then(TenantId::shim), client.identity.pid)
            else {
                continue;
            };
            if let Some(&bytes) = figures.get(&pid).filter(|_| client.is_attached()) {
                let (number, command) =
                    (client.introduction.map(|it| it.1), client.identity.command.clone());
                uses.entry(shim).or_default().processes.push(ProcessUse {
                    pid,
                    number,
                    command,
                    bytes,
                });
            } else if let Some(bytes) =
                client.memory_bytes.get(&usage.gpu).filter(|_| client.is_held())
            {
                let used = uses.entry(shim).or_default();
                used.held_bytes += bytes;
                used.stuck_bytes += if client.has_stuck_hold() { *bytes } else { 0 };
            }
        }
        uses
    }

    pub fn has_memory(&self, shim: ShimId) -> bool {
        self.clients
            .values()
            .any(|it| it.tenant == Some(TenantId::WithShim(shim)) && !it.is_released())
    }

    /// The holds on this shim's clients, and on the clients of earlier containers of the same name.
    pub fn holds_of(&self, shim: ShimId) -> Holds {
        let id = TenantId::WithShim(shim);
        let Some(own) = self.tenants.get(&id) else { return Holds::None };
        let is_its = |client: &&Client| {
            let earlier = self.tenant_of(client).filter(|it| it.connected_shim().is_none());
            own.shim.as_ref().is_some_and(|it| it.group == client.group)
                && (client.tenant == Some(id) || earlier.is_some_and(|it| it.name == own.name))
        };
        let held = self.clients.values().filter(|it| it.is_held()).filter(is_its);
        held.map(|it| if it.has_stuck_hold() { Holds::Stuck } else { Holds::Passing })
            .max()
            .unwrap_or(Holds::None)
    }

    /// The shims whose budget MPS's per-process cap cannot enforce: they have several clients,
    /// alive or held, or a client with no agent to set its cap.
    pub fn shims_not_bounded_by_a_cap(&self) -> BTreeSet<ShimId> {
        let (mut seen, mut unbounded) = (BTreeSet::new(), BTreeSet::new());
        for client in self.clients.values().filter(|it| it.is_attached() || it.is_held()) {
            let Some(shim) = client.tenant.and_then(TenantId::shim) else { continue };
            let sets_caps = self
                .tenant_of(client)
                .and_then(|it| it.shim.as_ref())
                .is_some_and(|it| it.request.knows_budgets());
            if !seen.insert(shim) || client.introduction.is_none() || !sets_caps {
                unbounded.insert(shim);
            }
        }
        unbounded
    }
}
