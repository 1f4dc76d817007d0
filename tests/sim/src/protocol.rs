//! The messages between clients, the control daemon and its server. Only the greeting is NVIDIA's.

use serde::{Deserialize, Serialize};

use crate::clock::Nanos;
use crate::code;
use crate::limits::Limits;
use crate::machine::Gpu;

pub const GREETING: &[u8] = b"OUTBHELL\0";

/// The answer to the daemon's greeting. Any caller but the tool is then sent a new connection to the
/// server, and the daemon serves nobody else until that caller hangs up.
#[derive(Serialize, Deserialize)]
pub enum Caller {
    /// Command lines follow, each answered with a list of lines.
    Tool,
    /// Shakes hands with the server, which then sends an [`Admission`].
    Client(Newcomer),
    /// A client is about to make a context, and shakes hands again for that.
    Context,
}

#[derive(Serialize, Deserialize)]
pub struct Newcomer {
    pub program: String,
    /// Asks for UVM files under another name, so that the agent cannot find them.
    pub hide_uvm: bool,
}

/// From the daemon to its server.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Comes with a connection to the caller that has this pid.
    Meet(i32, Caller, Box<Limits>),
    /// Answered with `()`.
    Ping,
    /// Exit, if there is no client.
    Retire,
}

/// A success comes with the client's page and then its device files.
pub type Admission = code::Result<Welcome>;

#[derive(Serialize, Deserialize)]
pub struct Welcome {
    pub gpus: Vec<Gpu>,
    pub limits: Limits,
    pub shared_memory: Option<(u64, u64)>,
}

/// From a client to the server.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Answered with a `code::Result`, and on success one more device file.
    OpenContext {
        id: usize,
        gpu: Gpu,
    },
    CloseContext {
        id: usize,
    },
    /// All that it now has on this GPU, apart from contexts.
    Allocated {
        gpu: Gpu,
        mib: u64,
    },
    /// Comes with the shared memory in which the client's kernels meet their peers'.
    Meets,
    IllegalAccess {
        gpu: Gpu,
        at: Nanos,
    },
}
