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
    /// Whether the daemon can be restarted while tenants compute.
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

/// The control daemon that takes the newcomers of a GPU, or of a group of GPUs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ControlDaemon {
    pub gpus: Vec<Gpu>,
    pub directory: PathBuf,
    pub pid: Option<i32>,
    pub state: State,
    pub detail: Option<String>,
    /// The MPS servers, as of their control daemons' last answers.
    pub servers: Vec<Server>,
    /// The client that the server's log named for the last fault.
    pub blamed_pid: Option<i32>,
    pub faults: u64,
    pub evictions: u64,
    /// How many control daemons have been replaced, for each reason.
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
    /// The control daemon answers, but new clients cannot attach.
    Unattachable,
    Wedged,
    Dead,
    /// No control daemon runs, because the operator has evacuated the GPU.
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
