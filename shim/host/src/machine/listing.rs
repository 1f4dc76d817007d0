//! Views of the machine, for `status`, `ps`, `history` and the metrics.

use std::collections::BTreeMap;

use mps_shim_mps::gpus;
use mps_shim_mps::usage::Usage;
use mps_shim_protocol::Gpu;
use mps_shim_protocol::host::Admission;
use mps_shim_protocol::status::daemon::{self, ControlDaemon, State};
use mps_shim_protocol::status::host::{self, Card, Cordon, Culprit, History, Listing, Tenant};
use strum::IntoEnumIterator;

use super::admission::{Phase, Shim};
use super::clients::Client;
use super::event::{Identity, Place, ServerId, ShimId, Time};
use super::server::{Server, Stage, UNREADABLE_LOG};
use super::succession::Reason;
use super::{Group, Machine};
use crate::options::OnWedge;

/// What the clients of one row of `ps` have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Row<'a> {
    Shim(ShimId),
    Bare(&'a str, Option<&'a String>, Option<&'a String>),
}

impl Machine {
    pub fn stop_deadline(&self) -> Option<Time> {
        self.stop_deadline
    }

    pub fn current_servers(&self) -> impl Iterator<Item = (ServerId, &Place)> {
        let current = self.servers.iter().filter(|(_, server)| server.stage == Stage::Current);
        current.map(|(&id, server)| (id, &server.place))
    }

    pub fn control_daemons(&self) -> Vec<ControlDaemon> {
        (0..self.groups.len()).map(|group| self.control_daemon(group)).collect()
    }

    /// By GPU and by how they went.
    pub fn departure_counts(&self) -> impl Iterator<Item = (&str, &str, u64)> {
        self.groups.iter().flat_map(|group| {
            group.counts.departures.iter().map(|(&how, &count)| (group.uuid(), how, count))
        })
    }

    fn control_daemon(&self, index: usize) -> ControlDaemon {
        let Group { cards, directory, counts, blamed_pid, .. } = &self.groups[index];
        let current =
            self.server_at(&Place::common(index), Stage::Current).map(|id| &self.servers[&id]);
        let (state, detail) = self.condition(index, current);
        let others = self.servers_of(index).map(|(_, it)| it).filter(|it| it.is_serving());
        let mut servers: Vec<_> = others.collect();
        servers.sort_by_key(|it| (it.stage != Stage::Current, it.place.cell.is_some()));
        let client = |&pid| daemon::Client { pid, command: self.command_of(pid) };
        let servers = servers.iter().flat_map(|server| &server.listed).map(|it| daemon::Server {
            pid: it.pid,
            state: it.state.clone(),
            clients: it.clients.iter().map(client).collect(),
        });
        let none_yet = Reason::iter().map(|reason| (reason.to_string(), 0));
        ControlDaemon {
            gpus: cards.iter().map(|card| card.uuid.clone()).collect(),
            directory: directory.clone(),
            pid: current.and_then(|server| server.control_pid),
            state,
            detail,
            servers: servers.collect(),
            blamed_pid: *blamed_pid,
            faults: counts.faults,
            evictions: counts.evictions,
            replacements: none_yet.chain(counts.replacements.clone()).collect(),
        }
    }

    /// As a newcomer would find it.
    fn condition(&self, group: usize, current: Option<&Server>) -> (State, Option<String>) {
        let failure = self.cells.get(&Place::common(group)).and_then(|cell| cell.failure.clone());
        let Some(server) = current else {
            return match failure {
                _ if self.is_evacuated(group) && self.groups[group].cards[0].mig.is_some() => {
                    (State::Evacuated, self.groups[group].cards[0].blind_spots())
                }
                _ if self.is_evacuated_unseen(group) => {
                    let doubt = "nvidia-smi fails, so only the daemon's own servers are known to \
                        have gone; see its log, and evacuate again";
                    (State::Evacuated, Some(doubt.into()))
                }
                _ if self.is_evacuating(group) => (State::Evacuated, None),
                None if !self.groups[group].has_served => (State::Starting, None),
                failure => (State::Dead, failure),
            };
        };
        let is_stuck = matches!(server.state, State::Wedged | State::Unattachable);
        let plan = match failure {
            _ if is_stuck && self.rules.on_wedge == OnWedge::Report => {
                Some("`mps-shim gpu replace` would put a new server in front".into())
            }
            Some(why) if !server.state.is_healthy() => Some(format!(
                "no successor can start, as {why}, so it stays until its clients have left"
            )),
            _ => None,
        };
        let trouble =
            server.own_trouble.as_ref().map(|cause| format!("it cannot be checked: {cause}"));
        let log = server.has_unreadable_log.then(|| UNREADABLE_LOG.into());
        let blind_spots = self.groups[group].cards[0].blind_spots();
        let parts = [server.detail.clone(), plan, trouble, log, blind_spots].into_iter().flatten();
        (server.state, parts.reduce(|all, part| format!("{all}; {part}")))
    }

    pub fn history(&self) -> History {
        History {
            faults: self.ledger.faults.iter().cloned().collect(),
            departures: self.departures.iter().cloned().collect(),
        }
    }

    pub fn listing(&self, now: Time) -> Listing {
        let mut gpus = Vec::new();
        for (index, group) in self.groups.iter().enumerate() {
            gpus.extend(group.cards.iter().map(|card| self.card(index, card, now)));
        }
        gpus.sort_by_key(|card| (card.index, card.mig_device));
        let culprits = self.ledger.tenants.iter().map(|(name, record)| Culprit {
            name: name.clone(),
            faults_blamed: record.faults,
            last_fault_unix_seconds: record.latest.last().map(|(seconds, _)| *seconds as f64),
            last_fault_gpu: record.latest.last().map(|(_, gpu)| Gpu(gpu.clone())),
            restriction: record.restriction,
        });
        Listing { gpus, culprits: culprits.collect() }
    }

    fn card(&self, group: usize, card: &gpus::Card, now: Time) -> Card {
        let (place, memory) = (Place::common(group), &self.groups[group].memory);
        let current = self.server_at(&place, Stage::Current).map(|id| &self.servers[&id]);
        let (state, detail) = self.condition(group, current);
        let cordon = match self.is_cordoned(group) {
            _ if self.is_evacuated(group) => Some(Cordon::Evacuated),
            _ if self.is_evacuating(group) => Some(Cordon::Evacuating),
            is_cordoned => is_cordoned.then_some(Cordon::Cordoned),
        };
        let stopping = self.stop_deadline.map(|_| daemon::Phase::Stopping.to_string());
        let usage = memory.usage.iter().find(|usage| usage.gpu == card.uuid);
        let mut busy: Vec<_> = self.servers_of(group).filter_map(|(_, it)| it.busy_since).collect();
        busy.sort();
        let outsiders = usage.into_iter().flat_map(|usage| self.outsiders(usage));
        let outsiders = outsiders.map(|user| host::Client {
            pid: user.pid,
            command: user.program.clone(),
            memory_bytes: user.bytes,
            ..host::Client::default()
        });
        let cell = self.cells.get(&place);
        Card {
            index: card.index,
            mig_device: card.mig.map(|mig| mig.device),
            uuid: card.uuid.0.clone(),
            state: cordon.map(|it| it.to_string()).or(stopping).unwrap_or(state.to_string()),
            detail,
            cordon,
            memory_used_bytes: usage.and_then(|usage| usage.used_bytes),
            memory_total_bytes: usage.and_then(|usage| usage.total_bytes),
            memory_age_seconds: memory.taken.map(|time| seconds(time, now)),
            split_seconds: busy.get(1).map(|&time| seconds(time, now)),
            servers: self.servers_of(group).map(|(id, server)| self.server(id, server)).collect(),
            replacing: cell.is_some_and(|cell| cell.is_replacement_asked),
            start_failure: cell.and_then(|cell| cell.failure.clone()),
            holds: self.clients.values().filter(|it| it.group == group && it.is_held()).count(),
            tenants: self.tenants(group, usage, now),
            outsiders: outsiders.collect(),
        }
    }

    fn server(&self, id: ServerId, server: &Server) -> host::Server {
        let seen = self.clients_of(id).filter(|it| it.is_tenant_s() && it.identity.pid > 0);
        host::Server {
            id,
            cell: server.place.cell.clone(),
            current: server.stage == Stage::Current,
            state: server.state,
            control_pid: server.control_pid,
            server_pid: server.listed.first().map(|listed| listed.pid),
            clients: seen.count() + server.unseen_clients(),
        }
    }

    fn tenants(&self, group: usize, usage: Option<&Usage>, now: Time) -> Vec<Tenant> {
        let shims = self.shims.iter().filter(|(_, shim)| shim.group == group);
        let mut rows: BTreeMap<_, _> =
            shims.map(|(&id, shim)| (Row::Shim(id), self.tenant_with_shim(shim, now))).collect();
        let clients = self.clients.values().filter(|it| it.group == group && it.is_attached());
        for client in clients.filter(|client| client.is_tenant_s()) {
            let Client { identity, tenant: name, .. } = client;
            let server = client.servers.first().copied();
            let cell = server.and_then(|id| self.servers.get(&id)?.place.cell.as_ref());
            let row =
                client.shim.map_or(Row::Bare(name, identity.container.as_ref(), cell), Row::Shim);
            let tenant = rows.entry(row).or_insert_with(|| self.tenant(name, identity, cell, now));
            let mut users = usage.iter().flat_map(|usage| &usage.users).filter(|user| user.pid > 0);
            let memory_bytes =
                users.find(|user| user.pid == identity.pid).and_then(|user| user.bytes);
            tenant.memory_bytes += memory_bytes.unwrap_or(0);
            let (pid, command, covered) =
                (identity.pid, identity.command.clone(), client.is_covered);
            tenant.clients.push(host::Client { pid, command, memory_bytes, covered, server });
        }
        let mut tenants: Vec<_> = rows.into_values().collect();
        tenants.sort_by(|one, other| one.name.cmp(&other.name));
        let introduced = tenants.iter().flat_map(|it| &it.clients).filter(|it| it.pid == 0).count();
        let unseen: usize = self.servers_of(group).map(|(_, it)| it.unseen_clients()).sum();
        if unseen > introduced {
            let clients = vec![host::Client::default(); unseen - introduced];
            let name = "(outside the daemon's pid namespace)".into();
            tenants.push(Tenant { name, clients, ..Tenant::default() });
        }
        tenants
    }

    fn tenant(&self, name: &str, process: &Identity, cell: Option<&String>, now: Time) -> Tenant {
        Tenant {
            name: name.into(),
            container: process.container.clone(),
            cell: cell.cloned(),
            age_seconds: seconds(process.born, now),
            memory_limit: self.rules.limits.memory_limit.map(|mebibytes| format!("{mebibytes}M")),
            faults_blamed: self.ledger.tenants.get(name).map_or(0, |record| record.faults),
            ..Tenant::default()
        }
    }

    fn tenant_with_shim(&self, shim: &Shim, now: Time) -> Tenant {
        let tenant = self.tenant(&shim.name, &shim.identity, shim.cell.as_ref(), now);
        Tenant {
            shim: true,
            shim_version: Some(shim.hello.release.clone()),
            shim_pid: Some(shim.identity.pid),
            waiting: match &shim.phase {
                Phase::Waiting(Some(
                    Admission::Wait { reason } | Admission::Cordoned { reason },
                )) => Some(reason.clone()),
                _ => None,
            },
            memory_limit: shim.hello.memory_limit.clone().or(tenant.memory_limit.clone()),
            stop_timeout_seconds: Some(shim.hello.stop_timeout_millis as f64 / 1000.0),
            ..tenant
        }
    }
}

fn seconds(from: Time, to: Time) -> f64 {
    to.saturating_sub(from).as_millis() as f64 / 1000.0
}
