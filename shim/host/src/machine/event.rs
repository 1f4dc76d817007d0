//! What the machine is told, and what it asks for.

use std::process::ExitStatus;

use mps_shim_mps::control::Answer;
use mps_shim_mps::gpus::LostCard;
use mps_shim_mps::limits::LimitChange;
use mps_shim_mps::log::{Entry, LogTrouble};
use mps_shim_mps::usage::{ReadError, Usage};
use mps_shim_protocol::Gpu;
use mps_shim_protocol::host::{Directive, Hello, Notice};
use mps_shim_protocol::operator::Order;

use super::facts::{ClientId, Identity, Place, ServerId, ShimId};
use super::stored::{Claim, Keeper, StoredServer};

/// How a trial client fared.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Attach {
    Attached,
    Full,
    Failed(String),
}

/// A server that an earlier daemon started.
#[derive(Clone, Debug)]
pub struct Adopted {
    pub id: ServerId,
    pub place: Place,
    /// The server's GPUs, in its own order. They may differ from the group's if `--gpu` has
    /// changed.
    pub gpus: Vec<Gpu>,
    pub control_pid: i32,
    pub is_current: bool,
    pub stored: Option<StoredServer>,
}

#[derive(Clone, Debug)]
pub enum Event {
    Adopted(Adopted),
    Spawned {
        server: ServerId,
        pid: i32,
    },
    /// The control daemon answers, and has its limits.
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
    LogTruncated(ServerId),
    /// The kernel will not report writes to the server's log, so the log is polled.
    LogUnwatched {
        server: ServerId,
        cause: String,
    },
    /// Somebody else has set a limit that our options also set.
    LimitsChanged {
        server: ServerId,
        change: LimitChange,
    },
    Checked {
        server: ServerId,
        answer: Answer,
        log_trouble: Option<LogTrouble>,
    },
    /// `None` if the trial failed for a reason of its own, which says nothing about the server.
    Tried {
        server: ServerId,
        attach: Option<Attach>,
    },
    /// The MPS server has ended, and its control daemon lives.
    ServerDied {
        server: ServerId,
        pid: i32,
    },
    /// The control daemon's own files have been removed, so that nobody can reach it.
    Displaced(ServerId),
    Gone(ServerId),

    Identified {
        client: ClientId,
        identity: Identity,
    },
    /// We have copied the client's UVM descriptors. `Err` means that we lack the permission or the
    /// kernel support.
    Copied {
        client: ClientId,
        result: Result<(), String>,
    },
    Exiting {
        client: ClientId,
        status: ExitStatus,
    },
    Ended(ClientId),
    Evicted(ClientId),
    KeeperStarted {
        client: ClientId,
        keeper: Keeper,
    },
    KeeperEnded(ClientId),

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
    /// The previous daemon's reservations and queue. This event comes before any shim has
    /// registered.
    Inherited(Vec<Claim>),
    ShimEnded {
        pid: i32,
    },

    CardRead {
        gpu: Gpu,
        usage: Result<Usage, ReadError>,
    },
    /// `is_closed` is false if the process that read the card is stuck in the driver.
    CardClosed {
        gpu: Gpu,
        is_closed: bool,
    },
    /// All the cards that we are to serve, and that have been lost since before our start.
    CardsUnlisted(Vec<LostCard>),
    /// Somebody wants fresh figures.
    FiguresWanted,
    Ordered(Order),
    Stop,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Start {
        server: ServerId,
        place: Place,
    },
    /// Point the place's `control` link at the server.
    Link {
        server: ServerId,
        place: Place,
    },
    Unlink(Place),
    SetLimits(ServerId),
    Check(ServerId),
    /// Attach a trial client, as the server's user if it has one.
    Try {
        server: ServerId,
        uid: Option<u32>,
    },
    /// Report when the MPS server with this pid ends.
    Watch {
        server: ServerId,
        pid: i32,
    },
    End(ServerId),

    /// Identify the process, and report when it ends. If its start time differs from `started`, the
    /// pid has been reused and the client counts as ended.
    Follow {
        client: ClientId,
        pid: i32,
        started: Option<u64>,
    },
    CopyUvmDescriptors(ClientId),
    /// Report the client's exit status now, since it may be unreadable once the process has ended.
    Examine(ClientId),
    Evict(ClientId),
    /// Start a keeper that holds the client's descriptors for as long as these servers run.
    StartKeeper {
        client: ClientId,
        servers: Vec<ServerId>,
    },
    /// Report the end of an earlier daemon's keeper.
    FollowKeeper {
        client: ClientId,
        keeper: Keeper,
    },
    /// Close our copies of the client's descriptors, stop watching it, and end its keeper.
    Release(ClientId),

    Tell(ShimId, Directive),
    /// Report the end of a shim that the last daemon knew.
    FollowShim {
        pid: i32,
        started: Option<u64>,
    },
    ReadCard(Gpu),
    /// Leave no process of ours with the card open.
    CloseCard(Gpu),
    /// Send `READY=1`: every GPU has a server, has failed to start one, or needs none.
    AnnounceReady,
    /// `Err` says why no GPU can be served.
    Exit(Result<(), String>),
}

impl Action {
    pub fn answers_a_request(&self) -> bool {
        matches!(self, Self::Tell(_, Directive::Admission(_)))
    }
}
