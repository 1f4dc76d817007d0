//! What outlives the daemon's process.
//!
//! Every later release must read all of it. So a field keeps its name and meaning, and one that is
//! added has a default. The files `state-*.json` and `history-*.json` in `tests/fixtures` guard that.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Not;

use mps_shim_protocol::Gpu;
use mps_shim_protocol::status::host::{Departed, Fault, Restriction, Run};
use serde::{Deserialize, Serialize};

use super::Machine;
use super::facts::ServerId;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stored {
    pub ledger: Ledger,
    /// Who is attached, since a wedged server will not tell the next daemon.
    pub servers: BTreeMap<ServerId, StoredServer>,
    /// The memory reservations, and then the shims that wait for one, in the queue's order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub claims: Vec<Claim>,
}

/// A shim's budget on a group of GPUs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Claim {
    /// The UUID of the group's first GPU.
    pub gpu: String,
    /// The shim's instance id, or else its pid and start time.
    pub shim: String,
    /// 0 outside our pid namespace.
    pub pid: i32,
    /// In clock ticks.
    pub started: Option<u64>,
    pub bytes: u64,
    pub is_waiting: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    /// Cordons and evacuations, by GPU UUID.
    pub maintenance: BTreeMap<String, Maintenance>,
    /// The time and reason of each cordon, by GPU UUID. A cordon from an earlier release has none.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub cordon_notes: BTreeMap<String, CordonNote>,
    /// The tenants' records, keyed by `name` or `project/name`.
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
pub struct CordonNote {
    /// In seconds since the Unix epoch.
    pub since: u64,
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub faults: u64,
    /// The last two faults: when, in seconds since the Unix epoch, and on which GPU.
    pub latest: Vec<(u64, String)>,
    pub restriction: Option<Restriction>,
    /// The Compose project with which the record's key begins.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub project: Option<String>,
    /// A bare name covers the tenants of that name in every project, unless this is set. It is set
    /// for a tenant that was blamed and had no project.
    #[serde(skip_serializing_if = "Not::not")]
    pub spares_projects: bool,
    /// The ids of the tenant's latest containers.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub containers: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredServer {
    /// Each client's pid, and its start time in clock ticks. A dead client is listed for as long as
    /// its death could explain a fault.
    pub clients: Vec<(i32, Option<u64>)>,
    /// The server may have clients that are not in `clients`, so the next daemon must not take it
    /// for empty once the listed ones have left.
    #[serde(skip_serializing_if = "Not::not")]
    pub has_unknown_clients: bool,
    pub unseen: Option<usize>,
    pub uid: Option<u32>,
    pub is_faulted: bool,
    /// In seconds since the Unix epoch.
    pub busy_since: Option<u64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stuck: Vec<StoredStuck>,
}

/// A stuck client, whose memory a keeper holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredStuck {
    pub tenant: String,
    pub project: Option<String>,
    pub container: Option<String>,
    pub pid: i32,
    /// In seconds since the Unix epoch.
    pub departed: u64,
    pub memory_bytes: BTreeMap<Gpu, u64>,
    pub keeper: Keeper,
}

/// A process of its own that holds a stuck client's descriptors, so that they outlast the daemon.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Keeper {
    pub pid: i32,
    /// In clock ticks.
    pub started: Option<u64>,
}

/// What only `history` needs. It is larger than [`Stored`] and less urgent, so it has a file of its own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredHistory {
    pub departures: Vec<Departed>,
    pub runs: Vec<StoredRun>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredRun {
    pub run: Run,
    /// The shim's instance id, if the run had not ended.
    pub open_for: Option<String>,
}

impl Machine {
    pub fn stored_history(&self) -> StoredHistory {
        StoredHistory { departures: self.tenants.departures(), runs: self.journal.stored() }
    }

    pub fn stored(&self) -> Stored {
        let mut servers = self.servers.stored();
        for (server, process) in self.tenants.processes_to_remember() {
            servers.entry(server).and_modify(|server| server.clients.push(process));
        }
        for (server, stuck) in self.tenants.stuck_to_remember() {
            servers.entry(server).and_modify(|server| server.stuck.push(stuck));
        }
        let (tenants, faults) = self.blame.stored();
        let claims = self.admission.claims(&self.groups, self.rules.default_budget);
        let (maintenance, cordon_notes) = self.admission.stored();
        Stored { ledger: Ledger { maintenance, cordon_notes, tenants, faults }, servers, claims }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::Stored;

    /// No scenario can open these, since they name processes that must be alive.
    #[test]
    fn version_1_with_stuck_clients_or_claims_opens_whole() {
        for file in [
            include_str!("../../../../tests/fixtures/state-v1-stuck.json"),
            include_str!("../../../../tests/fixtures/state-v1-claims.json"),
        ] {
            let state = serde_json::from_str::<Value>(file).unwrap()["state"].take();
            let stored: Stored = serde_json::from_value(state.clone()).unwrap();
            assert_eq!(serde_json::to_value(stored).unwrap(), state);
        }
    }
}
