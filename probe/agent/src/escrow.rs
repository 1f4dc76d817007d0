//! Makes the process's death safe for its neighbours.
//!
//! Closing the UVM descriptors removes the GPU's page tables, and closing the driver's others waits
//! for queued work, so UVM must go last. Linux releases a descriptor that is in flight on a socket
//! only after the ordinary ones, however the process dies.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use mps_shim_protocol::{DeviceNode, Escrow};
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};

use crate::state::AGENT;
use crate::sys::{descriptor, directory};

const NO_UVM: &str = "it has no /dev/nvidia-uvm descriptor in /proc/self/fd";

pub fn take() -> Escrow {
    let uvm = match uvm_descriptors() {
        Ok(uvm) if !uvm.is_empty() => uvm,
        Ok(_) => return Escrow::Failed(NO_UVM.into()),
        Err(error) => return failed(error, "mount /proc"),
    };
    // Two layers, because the supervisor holds UVM references too. With one, ours would be dropped
    // before the wait for queued work, and the supervisor's death in that wait would drop the last.
    let outer = put_in_flight(&uvm).and_then(|inner| put_in_flight(&[inner.as_raw_fd()]));
    match outer.and_then(|outer| AGENT.escrow.keep(outer)) {
        Ok(()) => Escrow::Held,
        Err(error) => failed(error, "allow it socketpair and sendmsg"),
    }
}

fn failed(error: Errno, remedy: &str) -> Escrow {
    let is_limit = matches!(error, Errno::ETOOMANYREFS | Errno::EMFILE);
    let remedy = if is_limit { "raise its limit on open files (ulimit -n)" } else { remedy };
    Escrow::Failed(format!("{error}; {remedy}"))
}

/// A socket with the descriptors in its queue, never to be read.
fn put_in_flight(descriptors: &[RawFd]) -> nix::Result<OwnedFd> {
    let (sender, receiver) =
        socketpair(AddressFamily::Unix, SockType::Datagram, None, SockFlag::SOCK_CLOEXEC)?;
    descriptor::send(sender.as_fd(), b"escrow", descriptors).map(|()| receiver)
}

pub fn uvm_descriptors() -> nix::Result<Vec<RawFd>> {
    let mut found = Vec::new();
    for_each_device(|number, node| found.extend((node == DeviceNode::Uvm).then_some(number)))?;
    Ok(found)
}

/// Async-signal-safe.
pub fn for_each_device(mut visit: impl FnMut(RawFd, DeviceNode)) -> nix::Result<()> {
    let mut target = [0; 512];
    directory::for_each_descriptor(|number| {
        if let Some(node) = directory::path_of(number, &mut target).and_then(DeviceNode::of) {
            visit(number, node);
        }
    })
}
