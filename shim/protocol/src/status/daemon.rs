//! The host daemon's state at one moment.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter};

use crate::Gpu;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    #[serde(default)]
    pub pid: i32,
    #[serde(default)]
    pub name: String,
    #[serde(default)]
    pub state: Phase,
    pub stop: Option<Stop>,
    /// Whether it can be restarted while tenants compute.
    #[serde(default)]
    pub keeps_servers: bool,
    pub daemons: Vec<ControlDaemon>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Phase {
    #[default]
    Running,
    Stopping,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Stop {
    pub deadline_in_seconds: f64,
}

/// The one that takes the newcomers of a GPU, or of a group of them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ControlDaemon {
    pub gpus: Vec<Gpu>,
    pub directory: PathBuf,
    pub pid: Option<i32>,
    pub state: State,
    pub detail: Option<String>,
    /// As of its last answer.
    pub servers: Vec<Server>,
    /// Whom the server's log named for the last fault.
    pub blamed_pid: Option<i32>,
    pub faults: u64,
    pub evictions: u64,
    /// By the reason.
    pub replacements: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Display, EnumIter)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum State {
    #[default]
    Starting,
    Ready,
    Busy,
    Full,
    Faulted,
    /// It answers, but new clients cannot attach.
    Unattachable,
    Wedged,
    Dead,
    /// There is none, on the operator's orders.
    Evacuated,
    /// The driver can no longer reach the card.
    Lost,
    /// The driver asks for a reset or a reboot.
    NeedsReset,
    #[serde(other)]
    Unknown,
}

impl State {
    pub fn is_healthy(self) -> bool {
        matches!(self, Self::Ready | Self::Busy | Self::Full | Self::Evacuated)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Server {
    pub pid: i32,
    /// In NVIDIA's words.
    pub state: String,
    pub clients: Vec<Client>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Client {
    pub pid: i32,
    pub command: Option<String>,
}
