//! The plain values by which the modules tell each other things.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use mps_shim_mps::gpus::Card;
use mps_shim_protocol::Gpu;
use mps_shim_protocol::host::LONGEST_NAME;
use mps_shim_protocol::share::Share;
use mps_shim_protocol::status::host::{Restriction, qualified};

use super::stored::StoredStuck;

/// Since the Unix epoch, on a clock that never jumps.
pub type Time = Duration;

/// The seconds from `from` to `to`, cut to whole milliseconds for JSON.
pub fn seconds(from: Time, to: Time) -> f64 {
    to.saturating_sub(from).as_millis() as f64 / 1000.0
}

/// A control daemon together with its MPS server.
pub type ServerId = u32;

/// One connection of a shim.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShimId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClientId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TenantId {
    WithShim(ShimId),
    /// A tenant with no shim, identified by its first client.
    Bare(ClientId),
}

impl TenantId {
    pub fn shim(self) -> Option<ShimId> {
        match self {
            Self::WithShim(shim) => Some(shim),
            Self::Bare(_) => None,
        }
    }
}

/// One GPU, or several that share each server.
#[derive(Clone)]
pub struct Group {
    pub cards: Vec<Card>,
    pub directory: PathBuf,
}

impl Group {
    /// The UUID of the first GPU, which names the group.
    pub fn uuid(&self) -> &str {
        &self.cards[0].uuid.0
    }

    pub fn gpus(&self) -> impl Iterator<Item = &Gpu> {
        self.cards.iter().map(|card| &card.uuid)
    }
}

/// Where newcomers are sent: a group's own pipe directory, or that of one of its cells.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub group: usize,
    pub cell: Option<String>,
}

impl Place {
    pub fn common(group: usize) -> Self {
        Self { group, cell: None }
    }

    /// A cell's pipe directory, inside the group's.
    pub fn directory(&self) -> Option<String> {
        self.cell.as_deref().map(cell_directory)
    }
}

/// The name of a cell's pipe directory. Tenants keep that path across upgrades, so this hash must
/// never change. The name is short enough for a socket's path in any `--directory`.
pub fn cell_directory(cell: &str) -> String {
    let fnv = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let hash = cell.bytes().fold(0xcbf2_9ce4_8422_2325, fnv);
    format!("c{:09x}", (hash ^ hash >> 36) & 0xf_ffff_ffff)
}

/// No tenant can ask for this cell, since the names that it may give have no colon.
pub fn isolation_cell(tenant: &str) -> String {
    format!("isolated:{tenant}")
}

/// The cell of the tenants of high priority. No tenant can ask for it by name either.
pub const PRIORITY_CELL: &str = "priority:high";

/// What a tenant is known by, from one container to the next. It is shown as `project/name`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TenantName {
    pub name: String,
    /// Its Compose project.
    pub project: Option<String>,
}

impl fmt::Display for TenantName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&qualified(&self.name, self.project.as_deref()))
    }
}

/// A name as it is shown, stored and typed again by an operator.
pub fn tenant_name(text: &str) -> Option<String> {
    let text = text.trim();
    let name = text[..text.floor_char_boundary(LONGEST_NAME)].trim_end().replace('\0', "\u{fffd}");
    Some(name).filter(|name| !name.is_empty())
}

/// What the kernel and the container engine say of a process.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    /// 0 outside our pid namespace.
    pub pid: i32,
    /// The start time in clock ticks. Together with the pid, it identifies the process within this
    /// boot.
    pub started: Option<u64>,
    pub born: Time,
    pub uid: Option<u32>,
    pub command: String,
    /// The pids of the process's ancestors, its parent first.
    pub ancestors: Vec<i32>,
    pub container: Option<String>,
    /// Its Compose service, or else its container's own name.
    pub container_name: Option<String>,
    pub project: Option<String>,
    /// Whether the process is a gate's probe or the daemon's trial client. Neither counts as a
    /// tenant.
    pub is_probe: bool,
}

/// What a server has shown of its clients.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Sighting {
    /// The last daemon knew this process as a client.
    Remembered {
        pid: i32,
        started: Option<u64>,
    },
    /// The last daemon held this dead client's memory.
    RememberedStuck(StoredStuck),
    Attached(i32),
    ContextOpened(i32),
    /// The context that the client opened last is on this GPU.
    ContextLocated(i32, Gpu),
    ContextClosed(i32),
    Detached(i32),
    /// The server's list of clients, from a check that began at `asked`.
    Listed {
        pids: Vec<i32>,
        asked: Time,
        is_faulted: bool,
    },
    /// Lines of the log have been lost.
    Gap,
}

/// Who uses one server.
#[derive(Clone, Debug, Default)]
pub struct Occupancy {
    /// The pids of the attached clients.
    pub pids: Vec<i32>,
    /// Whether a dead client has a hold that will expire by itself.
    pub has_hold: bool,
    /// Whether a stuck client has a hold that lasts until the server has ended.
    pub has_stuck_hold: bool,
    /// Whether any attached client belongs to a tenant, as opposed to being a probe.
    pub has_tenant: bool,
    pub has_client_without_shim: bool,
    /// Tenants' clients that have attached, and have no context yet.
    pub contexts_to_come: usize,
}

/// A fault that a server has begun to handle.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerFault {
    pub server: ServerId,
    pub place: Place,
    /// The client that the server's log names.
    pub named_pid: Option<i32>,
    /// Clients may have attached and died unseen before the fault.
    pub was_unwatched: bool,
}

/// A client of a faulted server, as a verdict needs it.
#[derive(Clone, Debug)]
pub struct Involved {
    pub client: ClientId,
    pub pid: i32,
    /// `None` if the client ended before it could be identified.
    pub tenant: Option<(TenantId, TenantName)>,
    /// The GPUs on which the client has had contexts, or `None` if they are not known.
    pub gpus: Option<BTreeSet<Gpu>>,
    pub arrived: Time,
    pub is_attached: bool,
    pub has_descriptors: bool,
    /// When a fault cancelled its work.
    pub poisoned: Option<Time>,
    /// The times at which its memory may have been unmapped while its work still ran.
    pub exposure: Option<RangeInclusive<Time>>,
}

/// An isolation or a refusal, as it applies to one tenant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Restricted {
    pub how: Restriction,
    /// The cell that the tenant gets if it is isolated.
    pub cell: String,
    /// The explanation for the tenant's log. It ends with `remedy`.
    pub reason: String,
    pub remedy: String,
}

/// What admission knows of a tenant that has registered.
#[derive(Clone, Debug, Default)]
pub struct Applicant {
    pub name: TenantName,
    pub id: String,
    pub allocation: Option<String>,
    /// The cell that the tenant asked for, not yet validated.
    pub cell: Option<String>,
    pub share: Share,
    /// An id that is the same on all of one shim's connections, to this daemon and the next.
    pub instance: String,
    pub pid: i32,
    pub started: Option<u64>,
    pub knows_budgets: bool,
    /// The Nomad plugin placed the tenant, so Nomad can move it to another GPU.
    pub is_scheduled: bool,
}

pub enum Figures {
    /// No read of the card has worked yet.
    Unread,
    /// The card does not tell its size, as a MIG instance doesn't.
    Unavailable,
    Known(CardMemory),
}

/// One read of a card.
pub struct CardMemory {
    pub total_bytes: u64,
    /// What tenants can have of an empty card.
    pub usable_bytes: u64,
    /// How much of `usable_bytes` is taken.
    pub used_bytes: u64,
    /// Used memory that no listed process accounts for. Held memory shows up here.
    pub unlisted_bytes: u64,
    pub uses: BTreeMap<ShimId, MemoryUse>,
    /// When the card was read, or `None` if a later read has failed.
    pub read_at: Option<Time>,
    /// Whether these figures are recent enough to base a reservation on.
    pub is_fresh: bool,
}

/// One tenant's memory on one card.
#[derive(Clone, Default)]
pub struct MemoryUse {
    pub processes: Vec<ProcessUse>,
    /// The memory held for dead clients, as last read while they lived.
    pub held_bytes: u64,
    /// The part of `held_bytes` that belongs to stuck clients.
    pub stuck_bytes: u64,
}

impl MemoryUse {
    pub fn live_bytes(&self) -> u64 {
        self.processes.iter().map(|process| process.bytes).sum()
    }
}

#[derive(Clone)]
pub struct ProcessUse {
    pub pid: i32,
    /// The shim's number for the process, which is its pid in the container.
    pub number: Option<u64>,
    pub command: String,
    pub bytes: u64,
}

/// Whether memory is held for a tenant's dead clients.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holds {
    None,
    Passing,
    Stuck,
}
