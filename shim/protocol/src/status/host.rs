//! Who is on the host's GPUs, and what has happened there: what `ps` and `history` print.
//!
//! Pids are those of the daemon's namespace, and 0 for a process outside it.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter};

use super::daemon::State;
use crate::share::Priority;
use crate::{Departure, Gpu};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Listing {
    pub gpus: Vec<Card>,
    /// The tenants that have been blamed, isolated or refused, whether or not they are running.
    pub culprits: Vec<Culprit>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Card {
    pub index: u32,
    /// Which MIG instance of that GPU it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mig_device: Option<u32>,
    /// Empty for a card that has been lost since before the daemon's start.
    pub uuid: String,
    /// The UUID of the first GPU among those that share its servers, which names their pipe directory.
    pub group: String,
    pub model: String,
    pub driver: String,
    /// The cordon's name, or `stopping`, or else the control daemon's [`State`].
    pub state: String,
    pub detail: Option<String>,
    pub cordon: Option<Cordon>,
    /// The operator's `--reason`.
    pub cordon_reason: Option<String>,
    pub cordon_age_seconds: Option<f64>,
    /// What the daemon can't see of the card now. `detail` has the same words.
    pub blind: Vec<Blindness>,
    pub memory_used_bytes: Option<u64>,
    pub memory_total_bytes: Option<u64>,
    /// The sum of the budgets that are reserved.
    pub memory_reserved_bytes: u64,
    /// The largest budget that would fit now.
    pub memory_available_bytes: Option<u64>,
    /// The sum of its tenants' shares, which may be above 100.
    pub share_percent: f64,
    /// The tenants that wait to start, in the queue's order.
    pub waiting: Vec<Waiting>,
    /// The time since the card was last read.
    pub memory_age_seconds: Option<f64>,
    /// For how long several servers have had clients, and so have had to share the GPU by time
    /// slicing.
    pub split_seconds: Option<f64>,
    pub servers: Vec<Server>,
    /// An operator's `replace` is under way.
    pub replacing: bool,
    /// Why the latest server could not be started.
    pub start_failure: Option<String>,
    /// Dead clients whose memory is still mapped.
    pub holds: usize,
    /// The held clients whose work may never end.
    pub stuck: Vec<StuckClient>,
    pub tenants: Vec<Tenant>,
    /// Processes that use the GPU outside the daemon's servers.
    pub outsiders: Vec<Client>,
}

impl Card {
    /// `0`, or `0:1` for a MIG instance.
    pub fn alias(&self) -> String {
        let instance = self.mig_device.map(|device| format!(":{device}"));
        format!("{}{}", self.index, instance.unwrap_or_default())
    }

    pub fn is_in(&self, state: State) -> bool {
        self.state == state.to_string()
    }

    /// Whether the card itself has failed, so that no server can help.
    pub fn is_broken(&self) -> bool {
        self.is_in(State::Lost) || self.is_in(State::NeedsReset)
    }

    /// The operator's reason for a cordon, or else what the daemon says of the state.
    pub fn explanation(&self) -> Option<&str> {
        self.cordon_reason.as_deref().or(self.detail.as_deref())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Cordon {
    Evacuating,
    /// Nothing is left on the GPU.
    Evacuated,
    #[serde(other)]
    Cordoned,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blindness {
    pub to: BlindTo,
    /// The cause, and what the daemon does instead.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumIter)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum BlindTo {
    /// The card's memory, users and health.
    Card,
    /// A control daemon's answers.
    Checks,
    /// What a server's log tells.
    Log,
    /// When that log is written to.
    LogWrites,
    #[serde(other)]
    Unknown,
}

/// A tenant whose workload has not been admitted.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Waiting {
    pub name: String,
    pub project: Option<String>,
    pub id: String,
    pub reason: String,
    pub budget_bytes: Option<u64>,
    pub waited_seconds: f64,
}

/// A control daemon, with its MPS server.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Server {
    pub id: u32,
    pub cell: Option<String>,
    /// Whether it takes the newcomers.
    pub current: bool,
    pub state: State,
    pub control_pid: Option<i32>,
    pub server_pid: Option<i32>,
    pub clients: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Tenant {
    /// Distinguishes the tenant from others of the same name.
    pub id: String,
    pub name: String,
    /// Its Compose project.
    pub project: Option<String>,
    /// The id of the tenant's container.
    pub container: Option<String>,
    /// The id of its Nomad allocation.
    pub allocation: Option<String>,
    /// The numbers of the devices that it has from the Nomad plugin.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nomad_devices: Vec<u16>,
    pub cell: Option<String>,
    pub shim: bool,
    pub shim_version: Option<String>,
    pub shim_pid: Option<i32>,
    /// Why its workload has not been admitted.
    pub waiting: Option<String>,
    pub age_seconds: f64,
    pub memory_bytes: u64,
    /// The tenant's highest memory use in any read of a card.
    pub peak_memory_bytes: u64,
    pub budget_bytes: Option<u64>,
    /// The priority in force, which may be lower than the one asked for.
    pub priority: Priority,
    pub share_percent: Option<f64>,
    /// The median of how long its recent heartbeats waited for the GPU.
    pub wait_seconds: Option<f64>,
    /// The limit that binds each of its client processes. Different ones are joined by `/`.
    pub memory_limit: Option<String>,
    pub stop_timeout_seconds: Option<f64>,
    pub faults_blamed: u64,
    pub clients: Vec<Client>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Client {
    pub pid: i32,
    pub command: String,
    pub memory_bytes: Option<u64>,
    /// The daemon has its UVM descriptors.
    pub covered: bool,
    pub server: Option<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StuckClient {
    pub tenant: String,
    pub project: Option<String>,
    pub pid: i32,
    /// The client's memory, as last read while it lived.
    pub memory_bytes: Option<u64>,
    /// The servers that must end before its memory can go.
    pub servers: Vec<u32>,
    pub held_seconds: f64,
    /// When `--stuck-hold` runs out, if it ever does.
    pub released_in_seconds: Option<f64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Culprit {
    pub name: String,
    pub project: Option<String>,
    pub faults_blamed: u64,
    pub last_fault_unix_seconds: Option<f64>,
    pub last_fault_gpu: Option<Gpu>,
    pub restriction: Option<Restriction>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Restriction {
    Refused,
    #[serde(other)]
    Isolated,
}

/// Each list has the oldest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    pub faults: Vec<Fault>,
    pub departures: Vec<Departed>,
    pub runs: Vec<Run>,
}

/// One start of a workload under a shim, from its request for admission until its end.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Run {
    pub tenant: String,
    pub project: Option<String>,
    /// The tenant's id, as in `ps`.
    pub id: String,
    pub allocation: Option<String>,
    pub gpu: String,
    pub asked_unix_seconds: f64,
    /// Until it started, or left without starting. `None` while it waits, or if no daemon saw its start.
    pub waited_seconds: Option<f64>,
    /// The reasons that it was given, each once and in the order in which they came.
    pub waited_for: Vec<String>,
    pub started_unix_seconds: Option<f64>,
    pub budget_bytes: Option<u64>,
    pub peak_memory_bytes: u64,
    pub ended_unix_seconds: Option<f64>,
    /// The shim's exit status, or `None` if the shim did not report it.
    pub exit_status: Option<u8>,
    /// Who or what began its stop.
    pub ended_by: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Fault {
    pub unix_seconds: f64,
    pub gpu: String,
    pub cell: Option<String>,
    /// None where it is unknown.
    pub culprit: Option<String>,
    /// The culprit's Compose project.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub project: Option<String>,
    pub cause: String,
    /// Where the culprit is unknown, the tenants whose deaths could explain the fault.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub suspects: Vec<String>,
    pub victims: Vec<String>,
    /// The victims again, as [`qualified`] writes them, if any has a project.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub victims_with_projects: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Departed {
    pub unix_seconds: f64,
    pub gpu: String,
    pub tenant: String,
    pub project: Option<String>,
    /// The id of the tenant's Nomad allocation.
    pub allocation: Option<String>,
    pub pid: i32,
    /// None where it is unknown.
    pub how: Option<Departure>,
    pub covered: bool,
}

/// A tenant's name as it is shown: `project/name` if it is a service of a Compose project.
pub fn qualified(name: &str, project: Option<&str>) -> String {
    project.map_or_else(|| name.into(), |project| format!("{project}/{name}"))
}

/// The beginning of an id, as long as Docker shows it.
pub fn short_id(id: &str) -> String {
    id.chars().take(12).collect()
}
