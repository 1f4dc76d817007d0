//! What outlives the daemon's process.
//!
//! Every later release must read all of it. So a field keeps its name and meaning, and one that is
//! added has a default. `tests/fixtures/state-v1.json` guards that.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, UNIX_EPOCH};

use mps_shim_mps::log::Entry;
use mps_shim_protocol::status::daemon::State;
use mps_shim_protocol::status::host::{Fault, Restriction};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::Machine;
use super::event::{Place, ServerId, Time};
use super::server::{Server, Stage};
use crate::options::OnCulprit;

pub const MOST_TENANTS: usize = 256;
const FAULTS_KEPT: usize = 100;
/// A tenant that is blamed twice within this time is a culprit.
const SECOND_STRIKE: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stored {
    ledger: Ledger,
    /// Who is attached, since a wedged server will not tell the next daemon.
    servers: BTreeMap<ServerId, StoredServer>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    /// By the GPU's UUID.
    pub maintenance: BTreeMap<String, Maintenance>,
    /// By name.
    pub tenants: BTreeMap<String, Record>,
    pub faults: VecDeque<Fault>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Maintenance {
    Cordon,
    Evacuation,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub faults: u64,
    /// The last two: when, in seconds since the Unix epoch, and on which GPU.
    pub latest: Vec<(u64, String)>,
    pub restriction: Option<Restriction>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct StoredServer {
    /// Each one's pid, and its start in clock ticks.
    clients: Vec<(i32, Option<u64>)>,
    unseen: Option<usize>,
    uid: Option<u32>,
    is_faulted: bool,
    /// In seconds since the Unix epoch.
    busy_since: Option<u64>,
}

/// A server that an earlier daemon started.
pub struct Adopted {
    pub id: ServerId,
    pub place: Place,
    pub control_pid: i32,
    pub is_current: bool,
}

impl Ledger {
    pub fn restriction(&self, name: &str) -> Option<Restriction> {
        self.tenants.get(name)?.restriction
    }

    pub fn has_room_for(&self, name: &str) -> bool {
        self.tenants.len() < MOST_TENANTS
            || self.tenants.contains_key(name)
            || self.mildest().is_some()
    }

    fn mildest(&self) -> Option<String> {
        let free = self.tenants.iter().filter(|(_, record)| record.restriction.is_none());
        free.min_by_key(|(_, record)| record.latest.last()).map(|(name, _)| name.clone())
    }

    /// A new one may take the place of the one that was blamed longest ago.
    pub fn tenant(&mut self, name: &str) -> Option<&mut Record> {
        if self.tenants.len() >= MOST_TENANTS && !self.tenants.contains_key(name) {
            self.tenants.remove(&self.mildest()?);
        }
        Some(self.tenants.entry(name.into()).or_default())
    }

    pub fn record(&mut self, fault: Fault, time: Time, on_culprit: OnCulprit) {
        if let Some(name) = &fault.culprit
            && let Some(record) = self.tenant(name)
        {
            let earlier = record.latest.pop();
            let is_second = earlier.as_ref().is_some_and(|(then, _)| {
                time.as_secs().saturating_sub(*then) <= SECOND_STRIKE.as_secs()
            });
            record.faults += 1;
            record.latest =
                earlier.into_iter().chain([(time.as_secs(), fault.gpu.clone())]).collect();
            if is_second && record.restriction.is_none() {
                let (restriction, what_follows) = match on_culprit {
                    OnCulprit::Report => {
                        (None, "`mps-shim tenant isolate` would spare its neighbours")
                    }
                    OnCulprit::Isolate => {
                        (Some(Restriction::Isolated), "it is isolated from its next start")
                    }
                    OnCulprit::Refuse => {
                        (Some(Restriction::Refused), "it is refused from its next start")
                    }
                };
                record.restriction = restriction;
                warn!(
                    tenant = name,
                    "a tenant has been blamed twice in ten minutes; {what_follows}"
                );
            }
        }
        self.faults.drain(..self.faults.len().saturating_sub(FAULTS_KEPT - 1));
        self.faults.push_back(fault);
    }

    pub fn refusal(&self, name: &str) -> String {
        let describe = |(seconds, gpu): &(u64, String)| {
            let time = UNIX_EPOCH + Duration::from_secs(u64::from(*seconds as u32));
            format!("on {gpu} at {}", humantime::format_rfc3339_seconds(time))
        };
        let record = self.tenants.get(name).cloned().unwrap_or_default();
        let latest: Vec<_> = record.latest.iter().map(describe).collect();
        let (count, latest, remedy) = (record.faults, latest.join(" and "), self.way_back(name));
        format!("this tenant has caused {count} faults, the latest {latest}; {remedy}")
    }

    pub fn way_back(&self, name: &str) -> String {
        let quoted = shlex::try_quote(name).unwrap_or_default();
        let dashes = if name.starts_with('-') { "-- " } else { "" };
        format!("`mps-shim tenant release {dashes}{quoted}` on the host lets it back")
    }
}

impl Machine {
    pub fn stored(&self) -> Stored {
        let mut servers: BTreeMap<_, _> = (self.servers.iter())
            .filter(|(_, server)| !server.has_unknown_clients)
            .map(|(&id, server)| (id, StoredServer::of(server)))
            .collect();
        for client in self.clients.values().filter(|it| it.is_attached() && it.identity.pid > 0) {
            for &id in &client.servers {
                let process = (client.identity.pid, client.identity.started);
                servers.entry(id).and_modify(|server| server.clients.push(process));
            }
        }
        Stored { ledger: self.ledger.clone(), servers }
    }

    /// Comes before the first step.
    pub fn restore(&mut self, mut stored: Stored, adopted: Vec<Adopted>) {
        self.ledger = stored.ledger;
        for Adopted { id, place, control_pid, is_current } in adopted {
            let group = &mut self.groups[place.group];
            info!(
                gpu = group.uuid(),
                cell = place.cell,
                pid = control_pid,
                "adopted a control daemon"
            );
            group.has_served = true;
            self.cells.entry(place.clone()).or_default();
            let stage =
                if is_current { Stage::Current } else { Stage::Retiring { since: self.now } };
            let mut server = Server::new(place, stage, self.now);
            let known = stored.servers.remove(&id);
            (server.has_unknown_clients, server.is_catching_up) = (known.is_none(), true);
            let StoredServer { clients, unseen, uid, is_faulted, busy_since } =
                known.unwrap_or_default();
            (server.control_pid, server.unseen, server.uid) = (Some(control_pid), unseen, uid);
            server.busy_since = busy_since.map(Time::from_secs);
            if is_faulted {
                // It has been counted and judged.
                server.watchdog.read(Entry::Fault);
            }
            self.servers.insert(id, server);
            for (pid, started) in clients {
                self.meet(id, pid, started);
            }
        }
    }
}

impl StoredServer {
    fn of(server: &Server) -> Self {
        Self {
            clients: Vec::new(),
            unseen: server.unseen,
            uid: server.uid,
            is_faulted: server.state == State::Faulted,
            busy_since: server.busy_since.map(|time| time.as_secs()),
        }
    }
}
