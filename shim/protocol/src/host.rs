//! What a shim and the host's daemon say to each other, one frame in each packet.
//!
//! The two may be of different releases. So each side skips a message that it does not know, and a
//! field that is added must have a default.

use serde::{Deserialize, Serialize};

use crate::share::{Share, Terms};
use crate::{Code, Departure, Gpu};

/// The daemon's `SOCK_SEQPACKET` socket in each pipe directory.
pub const SOCKET: &str = "mps-shim";
/// The file beside that socket which holds the [`StandingOrders`], while there are any.
pub const STANDING_ORDERS: &str = "mps-shim.orders";
pub const VERSION: u32 = 1;
/// In bytes, for the name of a tenant. A shim shortens a longer one.
pub const LONGEST_NAME: usize = 200;
/// In bytes, for the reason of a cordon.
pub const LONGEST_REASON: usize = 200;
/// In bytes, so that a notice fits in one packet however its text is escaped.
const LONGEST_TEXT: usize = 600;
/// The variable in which the Nomad plugin lists a task's [`Hello::nomad_devices`], with commas.
pub const NOMAD_DEVICES: &str = "MPS_SHIM_NOMAD_DEVICES";

/// From a shim to the daemon.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Notice {
    /// The first message on each connection.
    Hello(Hello),
    /// The workload waits to start. The daemon answers with an [`Admission`] at once, and with
    /// another whenever that changes, until it has said `Granted` or `Refused`.
    Starting,
    /// The workload runs, with this `directory` of its [`Admission::Granted`].
    Running {
        directory: Option<String>,
    },
    /// Carries a pidfd of the client, and then its UVM descriptors. The number is the shim's own.
    Attached {
        client: u64,
    },
    Faulted {
        client: u64,
        code: Code,
    },
    /// Whether that client is stuck if it ends now. This comes ahead of its departure, since the whole
    /// container may be killed first.
    Stuck {
        client: u64,
        is_stuck: bool,
    },
    Departed {
        client: u64,
        how: Departure,
    },
    /// The shim is closing its own copies of that departed client's descriptors. Every shim that
    /// gives [`Hello::crash_hold_millis`] sends this.
    Released {
        client: u64,
    },
    /// The median of how long the tenant's recent heartbeats waited for the GPU.
    Waited {
        micros: u64,
    },
    /// The memory limit that this client gave the driver, whatever the shim's own was.
    Limited {
        client: u64,
        limit: ClientLimit,
    },
    /// The tenant no longer wants this GPU, and is about to close the connection.
    Withdrawn,
    /// A stop has begun. The cause is worded to follow "stopping: ".
    Stopping {
        cause: String,
    },
    /// This run of the workload is over. The shim exits with the status, or starts another run.
    Ended {
        status: u8,
        /// The shim's error, if it ends with one.
        failure: Option<String>,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ClientLimit {
    /// The client's `CUDA_MPS_PINNED_DEVICE_MEM_LIMIT`.
    pub text: Option<String>,
    /// The client's GPUs, in the order in which that variable numbers them.
    pub gpus: Vec<Gpu>,
    /// That of the first daemon that covered the client. A later daemon's does not bind it.
    pub daemon_limit: Option<DaemonLimit>,
}

/// A daemon's `--memory-limit`, which may be unset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DaemonLimit {
    pub bytes: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Hello {
    pub version: u32,
    /// The shim's release.
    pub release: String,
    /// `--name`, or else what the platform's variables offer.
    pub name: Option<String>,
    /// The host name, which names a tenant that has no other name.
    pub host_name: String,
    pub cell: Option<String>,
    /// The tenant's `CUDA_MPS_PINNED_DEVICE_MEM_LIMIT`.
    pub memory_limit: Option<String>,
    /// The longest that a stop can take.
    pub stop_timeout_millis: u64,
    /// How long the shim keeps a crashed client's memory mapped. Earlier releases do not say.
    pub crash_hold_millis: Option<u64>,
    pub share: Share,
    /// A random id that is the same on all of the shim's connections. A restarted daemon finds the
    /// shim's reservation by it.
    pub instance: Option<String>,
    /// The id of its Nomad allocation.
    pub allocation: Option<String>,
    /// The numbers of the devices that the Nomad plugin gave the tenant. Each stands for one GiB.
    pub nomad_devices: Vec<u16>,
}

impl Hello {
    pub fn knows_budgets(&self) -> bool {
        self.instance.is_some()
    }
}

/// From the daemon to a shim.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Directive {
    Admission(Admission),
    /// The daemon has that client's descriptors, and will hold its memory if it ends up stuck.
    Covered {
        client: u64,
        #[serde(default)]
        daemon_limit: Option<DaemonLimit>,
    },
    /// After a fault, to each tenant of that server.
    Blame(Blame),
    /// Stop as for `mps-shim stop`. The reason is worded to follow "stopping: ".
    Stop {
        reason: String,
    },
    /// A warning that the tenant is over its budget.
    OverBudget {
        reason: String,
    },
    /// The tenant has stayed over its budget. `largest` is the client that has the most memory, if
    /// the shim introduced it.
    EndOverrun {
        reason: String,
        largest: Option<u64>,
    },
    /// The tenant's server is about to be ended on purpose, or has died. No tenant faulted it.
    ServerEnding {
        reason: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Admission {
    Granted {
        /// A cell's pipe directory, relative to the one with the socket.
        directory: Option<String>,
        /// The server works, and has a slot and memory for another context. So the gate need not
        /// make a context to test that.
        has_room: bool,
        /// For the log of an isolated tenant: that it is isolated, and how to lift the isolation.
        #[serde(default)]
        isolation: Option<String>,
        #[serde(default)]
        terms: Option<Box<Terms>>,
    },
    /// Wait for something that should end by itself, such as a server's start.
    Wait { reason: String },
    /// Wait for an operator's `uncordon`, for memory, or for the tenant's turn in the queue. This
    /// wait does not use up the default start timeout.
    Cordoned { reason: String },
    /// The reason names the remedy.
    Refused {
        reason: String,
        /// No later try can succeed until the tenant's settings are changed.
        #[serde(default)]
        is_setting_wrong: bool,
    },
}

/// What a shim must obey while no daemon answers. The daemon writes it before it confirms an order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct StandingOrders {
    /// Why no tenant may start here: the GPU is cordoned or evacuated.
    pub cordon: Option<String>,
    pub restricted: Vec<RestrictedTenant>,
    /// Every tenant has a budget, which only a daemon can reserve.
    pub has_default_budget: bool,
}

/// A tenant that is isolated or refused.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RestrictedTenant {
    pub name: String,
    /// Set if the order covers only the tenant of that name in this Compose project.
    pub project: Option<String>,
    /// The ids of its latest containers. A shim can't tell its project, nor a name that the daemon
    /// took from the container engine, but it can recognise its own container.
    pub containers: Vec<String>,
    /// The `directory` of its own cell if it is isolated, and `None` if it is refused.
    pub cell_directory: Option<String>,
    /// What the restriction is, and how to lift it.
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Blame {
    You,
    Tenant(String),
    Unknown,
}

/// As much of a cause or a failure as a notice carries.
pub fn shortened(text: &str) -> String {
    text[..text.floor_char_boundary(LONGEST_TEXT)].into()
}

/// A cell's name as people type it. It becomes part of a socket's path, so it is short and plain.
pub fn cell_name(text: &str) -> Result<String, String> {
    let name = text.trim().to_ascii_lowercase();
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    let begins_well = name.starts_with(|first: char| first.is_ascii_alphanumeric());
    if begins_well && name.len() <= 63 && name.chars().all(is_plain) {
        return Ok(name);
    }
    Err("write up to 63 letters, digits, `-`, `_` and `.`, beginning with a letter or digit".into())
}
