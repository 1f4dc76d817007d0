use std::ffi::OsString;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Code;

/// In bytes. A path this long still fits in a frame, and is far longer than the driver can use.
pub const LONGEST_PIPE_DIRECTORY: usize = 900;

/// From the supervisor to an agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// The first message. An agent says nothing until it has seen the right key.
    Welcome {
        key: String,
        timing: Timing,
        /// With this `CUDA_MPS_PIPE_DIRECTORY`, empty for none, a process need not send its
        /// [`Report::Destination`].
        settled_pipe_directory: Option<OsString>,
    },
    /// The host's daemon is being asked about the destination, which may take long.
    AwaitAdmission,
    /// Comes before [`Order::Proceed`]: set these variables, which limit the process to its share.
    Limit { variables: Vec<(String, String)> },
    /// The answer to a destination: go on into `cuInit`, with this directory if one is given.
    Proceed { pipe_directory: Option<OsString> },
    /// This signal may come within [`Timing::stop`]. If it would kill the process, drain first.
    Arm { signal: i32 },
    /// Park the process for good and wait for its GPU work.
    Drain,
    /// To a quiet process: let its threads run for this long, and then drain it again.
    TakeTurn { length: Duration },
    /// To a quiet process: die now, of the signal that began the drain.
    Leave,
    /// To a process that still runs: answer [`Report::Idle`] if it has no work on the GPU.
    ReportIfIdle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timing {
    pub heartbeat: Option<Duration>,
    /// How long a dying process that cannot be drained stays parked, for its queue to run dry.
    pub drain: Duration,
    /// The longest that a stop can last, and so the bound on every drain.
    pub stop: Duration,
}

/// From an agent to the supervisor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Report {
    /// The process waits at the start of `cuInit` for an [`Order::Proceed`]. If the process has
    /// been answered already, a repeat of this report only says where it went.
    Destination(Destination),
    /// Comes before a destination.
    OwnLimits(OwnLimits),
    /// Sent after the welcome and on each change.
    State(ClientState),
    /// Carries the process's UVM descriptors, for the supervisor to hold past a crash.
    Descriptors,
    /// The memory limit in the process's environment when it called `cuInit`, and all the GPUs that
    /// it sees.
    MemoryLimit {
        text: Option<String>,
        gpus: Vec<Gpu>,
    },
    Beat {
        latency: Duration,
    },
    /// Something that the agent cannot do here, short of leaving the process unprotected.
    Limitation(String),
    Armed,
    /// The signal named in [`Order::Arm`] has arrived, and the process has begun to drain.
    Signalled,
    /// Every thread is parked, and only the GPU's queue is left to wait for.
    Parked,
    /// A drain or an exit has found work running on the GPU, or has seen that work end.
    Work {
        is_running: bool,
    },
    /// Parked, with no work on the GPU. It stays so until its next order.
    Quiet {
        parkings: u32,
    },
    /// Not parked, and with no work on the GPU just now.
    Idle,
    CannotDrain(Obstacle),
    /// The process is about to exit, or to die of the signal that it was armed for.
    Leaving {
        drained: bool,
        of_signal: bool,
    },
}

/// The driver's variables that bear on a process's share, as the process has them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OwnLimits {
    pub memory_limit: Option<String>,
    pub thread_percentage: Option<String>,
    pub visible_devices: Option<String>,
}

impl OwnLimits {
    /// `read` gives a variable's value. A value too long for a frame is truncated.
    pub fn from(read: impl Fn(&str) -> Option<OsString>) -> Self {
        let text = |name, most| {
            let value = read(name)?;
            Some(
                value
                    .to_string_lossy()
                    .chars()
                    .filter(|it| it.is_ascii_graphic() || *it == ' ')
                    .take(most)
                    .collect(),
            )
        };
        Self {
            memory_limit: text(crate::MEMORY_LIMIT_VARIABLE, 900),
            thread_percentage: text(crate::THREAD_PERCENTAGE_VARIABLE, 20),
            visible_devices: text("CUDA_VISIBLE_DEVICES", 900),
        }
    }
}

/// The pipe directory and the GPUs that a process's environment selects.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Destination {
    /// Its pipe directory as an absolute path, or `None` for the driver's default.
    pub directory: Option<OsString>,
    /// The beginning of its `CUDA_VISIBLE_DEVICES`.
    pub visible_devices: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientState {
    pub escrow: Escrow,
    /// Unknown until `cuInit` has succeeded.
    pub under_mps: Option<bool>,
    /// The GPUs on which the process has a primary context.
    pub gpus: Vec<Gpu>,
    pub fault: Option<Code>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Escrow {
    /// `cuInit` has not succeeded, so there is nothing to protect.
    #[default]
    Pending,
    Held,
    Failed(String),
}

/// A GPU's UUID as `nvidia-smi` prints it. Indices differ between a host, a daemon and a client.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Gpu(pub String);

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// Why a process cannot be drained. It holds no text, because a drain must not allocate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Obstacle {
    RestlessThread,
    HiddenContext,
    ThreadsUnlisted,
    MissingSymbol,
    Driver(Code),
    OutOfTime,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::RestlessThread => "a thread that blocks all signals keeps running",
            Self::HiddenContext => {
                "it has a context that is not primary and is current in no thread"
            }
            Self::ThreadsUnlisted => {
                "its threads cannot be listed; it needs /proc and two free descriptors"
            }
            Self::MissingSymbol => "the driver lacks a call that the drain needs",
            Self::Driver(code) => return write!(f, "the driver answered {code}"),
            Self::OutOfTime => "it did not come to rest in time",
        })
    }
}
