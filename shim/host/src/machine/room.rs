//! Whether a GPU has room for another server, and a server for another context.

use std::collections::BTreeSet;
use std::time::Duration;

use mps_shim_protocol::status::daemon::State;

use super::Machine;
use super::admission::{Phase, Shim};
use super::clients::Client;
use super::event::{Place, ServerId, ShimId};

/// On one GPU.
pub const MOST_SERVERS: usize = 8;
/// Cells leave room for successors.
const MOST_CELLS: usize = MOST_SERVERS - 3;
/// How long a place is kept for a tenant that was admitted, and has no client yet.
const PROMISE: Duration = Duration::from_secs(60);

impl Machine {
    /// What is known to rule out another server.
    pub(super) fn obstacle(&self, place: &Place) -> Option<String> {
        let servers = self.servers_of(place.group).count();
        if servers >= MOST_SERVERS {
            Some(format!("the GPU has {MOST_SERVERS} servers, which is the most"))
        } else if !self.cells_in_the_way(place).is_empty() {
            Some(format!("the GPU has {MOST_CELLS} cells, which is the most"))
        } else if servers == 0 && place.cell.is_none() {
            None
        } else {
            self.groups[place.group].memory.why_no_second_server()
        }
    }

    /// All of the GPU's, if this would be one too many.
    pub(super) fn cells_in_the_way(&self, place: &Place) -> BTreeSet<&Place> {
        let places = self.servers_of(place.group).map(|(_, server)| &server.place);
        let cells: BTreeSet<_> = places.filter(|it| it.cell.is_some()).collect();
        let is_new = place.cell.is_some() && !cells.contains(place);
        if is_new && cells.len() >= MOST_CELLS { cells } else { BTreeSet::new() }
    }

    /// The server has just refused a context.
    pub(super) fn note_limit(&mut self, id: ServerId) {
        let contexts = self.clients_of(id).map(|client| client.contexts).sum();
        self.servers.entry(id).and_modify(|server| server.full_at = Some(contexts));
    }

    /// Whether the next context is sure to get a place and memory.
    pub(super) fn has_room(&self, id: ServerId) -> bool {
        let server = &self.servers[&id];
        let is_promised = |&(&id, shim): &(&ShimId, &Shim)| {
            let is_its_own =
                |it: &Client| it.shim == Some(id) && it.is_tenant_s() && it.is_attached();
            shim.group == server.place.group
                && matches!(shim.phase, Phase::Admitted { since } if self.since(since) < PROMISE)
                && !self.clients.values().any(is_its_own)
        };
        let promised: Vec<_> = self.shims.iter().filter(is_promised).map(|it| &it.1.cell).collect();
        let taken =
            self.clients_of(id).map(|it| it.contexts.max(usize::from(!it.identity.is_probe)));
        let taken = taken.sum::<usize>()
            + server.unseen_clients()
            + promised.iter().filter(|cell| ***cell == server.place.cell).count();
        let slots = self.groups[server.place.group].cards[0].client_slots();
        server.state == State::Ready
            && !server.watchdog.has_bad_news()
            && taken + 1 < server.full_at.unwrap_or(slots).min(slots)
            && self.has_memory_for(server.place.group, promised.len() + 1)
    }
}
