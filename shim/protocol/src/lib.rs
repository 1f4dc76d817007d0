//! Every message and status that passes between processes, and what the driver's result codes mean.
//!
//! It does no I/O. The agent links it, so it never depends on tokio or the log.
#![forbid(unsafe_code)]

mod code;
mod departure;
mod frame;
pub mod host;
mod message;
pub mod operator;
pub mod share;
pub mod status;

use std::ffi::CStr;

pub use code::Code;
pub use departure::Departure;
pub use frame::{FrameError, MAX_FRAME, decode, encode};
pub use message::{
    ClientState, Destination, Escrow, Gpu, LONGEST_PIPE_DIRECTORY, Obstacle, Order, OwnLimits,
    Report, Timing,
};

/// The driver loads the library that this variable names into every process that calls `cuInit`.
pub const INJECTION_VARIABLE: &str = "CUDA_INJECTION64_PATH";
/// What [`INJECTION_VARIABLE`] held before the shim took it over.
pub const NEXT_INJECTION_VARIABLE: &str = "MPS_SHIM_NEXT_INJECTION";
/// `SOCKET:KEY`: the supervisor's abstract socket, and the key by which it proves itself there.
pub const LINK_VARIABLE: &str = "MPS_SHIM_LINK";
pub const MEMORY_LIMIT_VARIABLE: &str = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT";
pub const THREAD_PERCENTAGE_VARIABLE: &str = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE";
pub const PRIORITY_VARIABLE: &str = "CUDA_MPS_CLIENT_PRIORITY";
/// The process name of `mps-shim probe`, which is no tenant's client.
pub const PROBE_NAME: &CStr = c"mps-shim-probe";
/// The signal that ends the resident probe as soon as it has attached. That probe queues nothing
/// but heartbeats.
pub const DISMISSAL: i32 = libc::SIGUSR1;

/// Which of the driver's device nodes a descriptor is open on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceNode {
    /// `/dev/nvidia-uvm`, whose last close removes the process's GPU page tables.
    Uvm,
    Other,
}

impl DeviceNode {
    /// Classifies the target of a `/proc/PID/fd` link, which has a prefix after a `chroot`.
    pub fn of(path: &[u8]) -> Option<Self> {
        let mut parts = path.rsplit(|&byte| byte == b'/');
        match (parts.next()?, parts.next()?) {
            (b"nvidia-uvm", b"dev") => Some(Self::Uvm),
            (name, b"dev") if name.starts_with(b"nvidia") => Some(Self::Other),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::DeviceNode;

    #[test]
    fn device_nodes_are_told_from_lookalikes() {
        assert_eq!(DeviceNode::of(b"/dev/nvidia-uvm"), Some(DeviceNode::Uvm));
        assert_eq!(DeviceNode::of(b"/jail/dev/nvidia-uvm"), Some(DeviceNode::Uvm));
        assert_eq!(DeviceNode::of(b"/dev/nvidia-uvm-tools"), Some(DeviceNode::Other));
        assert_eq!(DeviceNode::of(b"/dev/nvidia0"), Some(DeviceNode::Other));
        assert_eq!(DeviceNode::of(b"/data/nvidia-uvm"), None);
        assert_eq!(DeviceNode::of(b"/home/dev/notes"), None);
        assert_eq!(DeviceNode::of(b"socket:[7]"), None);
    }
}
