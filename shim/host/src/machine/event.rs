//! What the machine is told, and what it asks for.

use std::process::ExitStatus;
use std::time::Duration;

use mps_shim_mps::control::Answer;
use mps_shim_mps::log::Entry;
use mps_shim_mps::usage::Usage;
use mps_shim_protocol::Gpu;
use mps_shim_protocol::host::{Directive, Hello, Notice};
use mps_shim_protocol::operator::Order;

/// Since the Unix epoch, on a clock that never jumps.
pub type Time = Duration;
/// A control daemon together with its MPS server.
pub type ServerId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShimId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClientId(pub u64);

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

    /// Inside the group's. Tenants keep it across upgrades, so a name must always give the same one,
    /// and it is short enough for a socket's path in any `--directory`.
    pub fn directory(&self) -> Option<String> {
        let fnv = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        let hash = self.cell.as_ref()?.bytes().fold(0xcbf2_9ce4_8422_2325, fnv);
        Some(format!("c{:09x}", (hash ^ hash >> 36) & 0xf_ffff_ffff))
    }
}

/// What the kernel says of a process.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    /// 0 outside our pid namespace.
    pub pid: i32,
    /// In clock ticks. With the pid, it tells the process from any other of this boot.
    pub started: Option<u64>,
    pub born: Time,
    pub uid: Option<u32>,
    pub command: String,
    /// The nearest first.
    pub ancestors: Vec<i32>,
    pub container: Option<String>,
    pub container_name: Option<String>,
    /// A gate's probe or our own trial client, and so no tenant.
    pub is_probe: bool,
}

impl Identity {
    /// Its container's, if that is known.
    pub fn name(&self) -> Option<String> {
        let short_id = || Some(self.container.as_ref()?.chars().take(12).collect());
        self.container_name.clone().or_else(short_id)
    }
}

/// How a trial client fared.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Attach {
    Attached,
    Full,
    Failed(String),
}

#[derive(Clone, Debug)]
pub enum Event {
    Spawned {
        server: ServerId,
        pid: i32,
    },
    /// It answers, and has its limits.
    Started(ServerId),
    Linked(ServerId),
    /// The control daemon could not be started or linked, or has ended by itself.
    Failed {
        server: ServerId,
        why: String,
    },
    Logged {
        server: ServerId,
        entry: Entry,
    },
    Checked {
        server: ServerId,
        answer: Answer,
    },
    /// `None` says nothing about the server.
    Tried {
        server: ServerId,
        attach: Option<Attach>,
    },
    /// The MPS server has ended, and its control daemon lives.
    ServerDied {
        server: ServerId,
        pid: i32,
    },
    /// Its files have been removed, so newcomers cannot reach it.
    Displaced(ServerId),
    Gone(ServerId),

    Identified {
        client: ClientId,
        identity: Identity,
    },
    /// `Err` is a lack of rights.
    Covered {
        client: ClientId,
        result: Result<(), String>,
    },
    Exiting {
        client: ClientId,
        status: ExitStatus,
    },
    Ended(ClientId),
    Evicted(ClientId),

    Registered {
        shim: ShimId,
        group: usize,
        identity: Identity,
        hello: Hello,
    },
    /// A shim's [`Notice::Attached`], with the process that it came with.
    Introduced {
        shim: ShimId,
        number: u64,
        identity: Identity,
    },
    Told {
        shim: ShimId,
        notice: Notice,
    },
    Unregistered(ShimId),

    /// Nothing if `nvidia-smi` failed.
    Sampled(Vec<Usage>),
    /// Somebody wants fresh figures.
    Watched,
    Ordered(Order),
    Stop,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Start {
        server: ServerId,
        place: Place,
    },
    /// Point the place's `control` at it.
    Link {
        server: ServerId,
        place: Place,
    },
    Unlink(Place),
    Check(ServerId),
    /// Attach a trial client, as the server's user if it has one.
    Try {
        server: ServerId,
        uid: Option<u32>,
    },
    /// Report the end of its MPS server.
    Watch {
        server: ServerId,
        pid: i32,
    },
    End(ServerId),

    /// Identify the process, unless it started at another time, and report its end.
    Follow {
        client: ClientId,
        pid: i32,
        started: Option<u64>,
    },
    /// Take its UVM descriptors.
    Cover(ClientId),
    /// Report its exit status, which may be gone by the time that it has ended.
    Examine(ClientId),
    Evict(ClientId),
    /// Close all that is kept of it.
    Release(ClientId),

    Tell(ShimId, Directive),
    Sample(Vec<Gpu>),
    /// Tenants can attach wherever they will be able to.
    AnnounceReady,
    /// `Err` says why no GPU can be served.
    Exit(Result<(), String>),
}
