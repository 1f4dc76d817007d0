//! Updates clients from their servers' logs and checks, and when a server faults or is lost.

use std::collections::BTreeSet;
use std::process::ExitStatus;

use mps_shim_protocol::Gpu;
use mps_shim_protocol::host::Directive;

use super::client::{Client, Presence};
use super::{News, Tenants};
use crate::machine::event::Action;
use crate::machine::facts::{ClientId, Identity, ServerId, Sighting, Time};
use crate::machine::turn::Turn;

impl Tenants {
    pub fn sighted(&mut self, server: ServerId, group: usize, sighting: Sighting, turn: &mut Turn) {
        match sighting {
            Sighting::Remembered { pid, started } => {
                self.track_client(server, group, pid, started, turn);
            }
            Sighting::RememberedStuck(stored) => self.adopt_stuck(server, group, stored, turn),
            Sighting::Attached(pid) => {
                if let Some(client) = self.track_client(server, group, pid, None, turn) {
                    // A client that comes from another server may have contexts that no log
                    // reported.
                    client.contexts.is_complete |= client.servers.len() == 1;
                    client.listed_until = Time::MAX;
                }
            }
            Sighting::ContextOpened(pid) => self.context_opened(server, group, pid, turn),
            Sighting::ContextLocated(pid, gpu) => {
                if let Some(client) = self.attached_client_mut(pid) {
                    client.contexts.located += 1;
                    client.contexts.gpus.insert(gpu);
                }
            }
            Sighting::ContextClosed(pid) => {
                if let Some(client) = self.attached_client_mut(pid) {
                    client.contexts.open = client.contexts.open.saturating_sub(1);
                }
            }
            Sighting::Detached(pid) => {
                let same = self.clients_on_mut(server).filter(|it| it.identity.pid == pid);
                same.for_each(|client| client.delist(turn.now));
                self.detached(server, pid, turn);
            }
            Sighting::Listed { pids, asked, is_faulted } => {
                self.listed(server, group, &pids, asked, turn);
                if !is_faulted {
                    self.recover(server, &pids, asked);
                }
            }
            Sighting::Gap => {
                let attached = self.clients_on_mut(server).filter(|it| it.is_attached());
                attached.for_each(|client| client.contexts.is_complete = false);
            }
        }
    }

    fn attached_client_mut(&mut self, pid: i32) -> Option<&mut Client> {
        self.attached_client(pid).and_then(|id| self.clients.get_mut(&id))
    }

    fn clients_on_mut(&mut self, server: ServerId) -> impl Iterator<Item = &mut Client> {
        self.clients.values_mut().filter(move |client| client.servers.contains(&server))
    }

    /// The attached client with this pid, which is followed from now on if it is new.
    fn track_client(
        &mut self,
        server: ServerId,
        group: usize,
        pid: i32,
        started: Option<u64>,
        turn: &mut Turn,
    ) -> Option<&mut Client> {
        if pid > 0 && self.attached_client(pid).is_none() {
            let identity = Identity { pid, started, born: turn.now, ..Identity::default() };
            let client = self.add_client(group, identity, turn.now);
            turn.act(Action::Follow { client, pid, started });
        }
        let client = self.attached_client_mut(pid)?;
        client.servers.insert(server);
        Some(client)
    }

    /// This is the moment to copy the client's UVM descriptors: all are open, and it has queued no
    /// work yet.
    fn context_opened(&mut self, server: ServerId, group: usize, pid: i32, turn: &mut Turn) {
        let Some(client) = self.track_client(server, group, pid, None, turn) else { return };
        // A client that has survived a fault can have work again in a new context.
        client.poisoned = None;
        client.contexts.open += 1;
        client.contexts.ever_opened += 1;
        self.attached_client(pid).into_iter().for_each(|id| self.copy_uvm_descriptors(id, turn));
        self.news.push(News::ContextOpened { group });
    }

    fn detached(&mut self, server: ServerId, pid: i32, turn: &mut Turn) {
        let Some(id) = self.attached_client(pid) else { return };
        let Some(client) = self.clients.get_mut(&id) else { return };
        if client.servers.iter().any(|&other| other != server) {
            client.servers.remove(&server);
            client.past_servers.insert(server);
        } else {
            client.depart(turn.now);
            turn.act(Action::Examine(id));
        }
    }

    /// The list dates from when the check began, and the log may have reported more since. So the
    /// list removes only clients whose departure the log will not report.
    fn listed(
        &mut self,
        server: ServerId,
        group: usize,
        pids: &[i32],
        asked: Time,
        turn: &mut Turn,
    ) {
        let (mut missing, mut departed) = (Vec::new(), Vec::new());
        for client in self.clients_on_mut(server) {
            let pid = client.identity.pid;
            if pid > 0 && pids.contains(&pid) {
                client.listed_until = Time::MAX;
            } else {
                client.delist(turn.now);
            }
            let was_there = client.arrived < asked && client.has_descriptors;
            if !client.is_attached() {
                departed.push(pid);
            } else if was_there && !client.is_listed() && !client.contexts.is_complete {
                missing.push(pid);
            }
        }
        missing.into_iter().for_each(|pid| self.detached(server, pid, turn));
        for &pid in pids {
            if !departed.contains(&pid) {
                self.track_client(server, group, pid, None, turn);
            }
            let id = self.attached_client(pid).filter(|id| !self.clients[id].has_descriptors);
            id.into_iter().for_each(|id| self.copy_uvm_descriptors(id, turn));
        }
    }

    /// A server leaves FAULT once every poisoned context has gone. So the clients that it still has
    /// can have work again, even if the log has not told of their new contexts.
    fn recover(&mut self, server: ServerId, pids: &[i32], asked: Time) {
        let survivors = self.clients_on_mut(server).filter(|it| pids.contains(&it.identity.pid));
        for client in survivors.filter(|client| client.is_attached()) {
            client.poisoned.take_if(|time| *time < asked);
        }
    }

    pub fn exiting(&mut self, id: ClientId, status: ExitStatus) {
        self.clients.entry(id).and_modify(|client| client.status = Some(status));
    }

    /// A hold counts from the end of the process, even if the client left its server earlier.
    pub fn ended(&mut self, id: ClientId, turn: &Turn) {
        if let Some(client) = self.clients.get_mut(&id).filter(|it| !it.is_released()) {
            (client.presence, client.has_ended) = (Presence::Departed { at: turn.now }, true);
        }
    }

    /// The server has cancelled the work of the clients that had arrived by then: on these GPUs, or
    /// on all of its own. A client that may have work anywhere else keeps its hold.
    pub fn poison(
        &mut self,
        server: ServerId,
        gpus: Option<&BTreeSet<Gpu>>,
        arrived_by: Time,
        turn: &Turn,
    ) {
        for client in self.clients_on_mut(server).filter(|it| it.arrived <= arrived_by) {
            let is_only_there = |faulted| client.gpus().is_some_and(|own| own.is_subset(faulted));
            if client.servers.len() == 1 && gpus.is_none_or(is_only_there) {
                client.poisoned.get_or_insert(turn.now);
            }
        }
    }

    /// The MPS server is going, through no tenant's fault.
    pub fn lose_server(&mut self, server: ServerId, reason: &str, turn: &mut Turn) {
        let attached = self.clients_on(server).filter(|client| client.is_attached());
        for shim in attached.filter_map(|it| self.shim_of(it)).collect::<BTreeSet<_>>() {
            turn.act(Action::Tell(shim, Directive::ServerEnding { reason: reason.into() }));
        }
        // A stuck client's work runs until the server has really ended.
        for client in self.clients_on_mut(server).filter(|client| !client.has_stuck_hold()) {
            if client.servers.len() > 1 {
                client.servers.remove(&server);
            } else {
                client.poisoned.get_or_insert(turn.now);
                client.delist(turn.now);
                client.depart(turn.now);
            }
        }
    }

    pub fn evict(&self, pids: &[i32], turn: &mut Turn) {
        let clients = pids.iter().filter_map(|&pid| self.attached_client(pid));
        for id in clients.filter(|id| !self.clients[id].is_evicted) {
            turn.act(Action::Evict(id));
        }
    }

    pub fn evicted(&mut self, id: ClientId, turn: &Turn) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        let (gpu, Identity { pid, command, .. }) = (turn.gpu(client.group), &client.identity);
        tracing::warn!(gpu, pid, command, "killed a client that held the server in FAULT");
        client.is_evicted = true;
        *self.evictions.entry(client.group).or_default() += 1;
    }
}
