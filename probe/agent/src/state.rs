//! What the agent's threads share. It has no lock, since a parked thread could be holding one.

use std::ffi::OsString;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, Ordering::SeqCst};

use mps_shim_protocol::Timing;

use crate::sys::descriptor::GuardedSocket;

pub static AGENT: Agent = Agent {
    pid: AtomicU32::new(0),
    threads: [const { AtomicI32::new(0) }; 2],
    is_exiting: AtomicBool::new(false),
    driver_is_up: AtomicBool::new(false),
    is_poisoned: AtomicBool::new(false),
    escrow: GuardedSocket::empty(),
    link: GuardedSocket::empty(),
    session: AtomicU32::new(0),
    is_alone: AtomicBool::new(false),
    settled_pipe_directory: OnceLock::new(),
    timing: OnceLock::new(),
};

pub struct Agent {
    pub pid: AtomicU32,
    /// The ids of the agent's own two threads.
    pub threads: [AtomicI32; 2],
    /// Once `exit` has begun, the driver may be torn down at any time, so the watch thread must
    /// stay out of it.
    pub is_exiting: AtomicBool,

    // The watch thread writes these.
    pub driver_is_up: AtomicBool,
    pub is_poisoned: AtomicBool,
    pub escrow: GuardedSocket,

    // The link thread writes these.
    pub link: GuardedSocket,
    /// Counts connections, and is odd while the peer has proven to be our supervisor.
    pub session: AtomicU32,
    /// There is no supervisor, or there is none any more.
    pub is_alone: AtomicBool,
    /// This and `timing` come from the supervisor's `Order::Welcome`.
    pub settled_pipe_directory: OnceLock<OsString>,
    pub timing: OnceLock<Timing>,
}

impl Agent {
    /// Whether this is a forked child, which has the agent's memory and handlers but none of its
    /// threads. The pid is compared because a raw `clone` runs no fork handler.
    pub fn is_in_child(&self) -> bool {
        std::process::id() != self.pid.load(SeqCst)
    }
}
