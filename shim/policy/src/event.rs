//! What goes into the machine, and what comes out.

use std::fmt;
use std::time::Duration;

use mps_shim_console::exit::Exit;
use mps_shim_console::values::signal_name;
use mps_shim_protocol::{Code, Departure, Obstacle, Order, Report};
use nix::unistd::Pid;

use crate::tree::Tree;

/// One connection of one agent. A pid will not do: a process may `exec` and connect again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientId(pub u64);

#[derive(Clone, Debug)]
pub enum Event {
    Started {
        main: Pid,
        resident_probe: Option<Pid>,
        mps_required: bool,
    },
    Signal(i32),
    StopCommand,
    /// The host's daemon orders a stop, for this reason.
    StopDirective(String),
    /// A client has named a GPU that refuses this tenant, or that did not admit it in time.
    NotAdmitted(String),
    /// The host's daemon finds that the tenant has stayed over its memory budget.
    OverBudget {
        reason: String,
        largest: Option<Pid>,
    },
    /// The host's daemon knows that this tenant did not cause its fault.
    Innocent,
    Reaped {
        pid: Pid,
        exit: Exit,
    },
    Scanned(Tree),
    /// Some process has opened the GPU, perhaps with no agent.
    GpuOpened,
    /// Asks for one scan for clients with no agent, where opens of the GPU cannot be watched.
    SeekAgentless,
    Linked {
        client: ClientId,
        pid: Pid,
        command: String,
    },
    Reported {
        client: ClientId,
        report: Report,
    },
    Unlinked {
        client: ClientId,
    },
    /// The client was killed, or its exit could not wait for the GPU.
    LeftWork {
        client: ClientId,
    },
    /// The shim has taken the UVM descriptors of a client with no agent.
    Held {
        client: ClientId,
        pid: Pid,
    },
    /// The shim has too few file descriptors left to protect this client.
    NoRoom(Pid),
    WorkloadReady,
    WorkloadStatus(String),
    WorkloadStopping,
    ExtendTimeout(Duration),
    Tick,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Signal {
        pid: Pid,
        signal: i32,
    },
    /// SIGKILL for every process of the tenant.
    KillAll,
    Tell {
        client: ClientId,
        order: Order,
    },
    /// Close the link and the descriptors held for this client.
    Release(ClientId),
    Log(Note),
    /// Restarts the workload after a delay. This replaces any restart that is still pending.
    Restart {
        after: Duration,
    },
    Exit(Exit),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    Signal(i32),
    Command,
    Directive(String),
    NotAdmitted,
    OverBudget,
    MainEnded,
    Fault(Code),
    Unprotected,
    OutsideMps,
}

impl Cause {
    /// Whether the stop was ordered from outside, so that no restart may follow it.
    pub(crate) fn is_request(&self) -> bool {
        matches!(
            self,
            Self::Signal(_)
                | Self::Command
                | Self::Directive(_)
                | Self::NotAdmitted
                | Self::OverBudget
        )
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Signal(signal) => write!(f, "received {}", signal_name(*signal)),
            Self::Command => f.write_str("asked by mps-shim stop"),
            Self::Directive(reason) => f.write_str(reason),
            Self::NotAdmitted => f.write_str("a client was not admitted to its GPU"),
            Self::OverBudget => f.write_str("the tenant has stayed over its memory budget"),
            Self::MainEnded => f.write_str("the main process ended"),
            Self::Fault(code) => write!(f, "{} with {code}", code.event()),
            Self::Unprotected => f.write_str("a client is unprotected"),
            Self::OutsideMps => f.write_str("a client is outside MPS"),
        }
    }
}

/// Something that the operator should be told.
#[derive(Clone, Debug, PartialEq)]
pub enum Note {
    Attached {
        pid: Pid,
        command: String,
    },
    Unprotected {
        pid: Pid,
        reason: String,
    },
    NoAgent(Pid),
    NoRoom(Pid),
    PartialScan,
    OutsideMps(Pid),
    NotAdmitted(String),
    OverBudget(String),
    EndingLargest {
        pid: Pid,
        reason: String,
    },
    Limitation {
        pid: Pid,
        text: String,
    },
    Fault {
        pid: Pid,
        code: Code,
    },
    KeepsGpuDown,
    /// Under `--on-fault clients`, the last poisoned client has gone.
    Recovered,
    Stalled(Pid),
    Resumed(Pid),
    ProbeEnded(Exit),
    Stopping {
        cause: Cause,
        deadline_in: Duration,
    },
    Extended {
        asked: Duration,
        granted: Duration,
        deadline_in: Duration,
    },
    ExtensionRefused(&'static str),
    Quiet {
        pid: Pid,
        parkings: u32,
    },
    CannotDrain {
        pid: Pid,
        obstacle: Obstacle,
    },
    Frozen(Pid),
    /// Whether the client will be stuck if it ends now.
    LongWait {
        pid: Pid,
        is_waiting: bool,
    },
    /// The client is ending with work that its drain saw running.
    Stuck(Pid),
    /// The deadline came with these clients not known to be quiet.
    Deadline {
        unsafe_clients: Vec<Pid>,
    },
    Departed {
        pid: Pid,
        kind: Departure,
        took: Duration,
    },
    Holding {
        pid: Pid,
        time: Duration,
    },
    /// The shim keeps this dead client's memory mapped no longer.
    Released(Pid),
    Unkillable(Vec<Pid>),
    OutOfRestarts(u64),
}
