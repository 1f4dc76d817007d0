//! Receives a Unix-socket message with the descriptors and credentials that came with it.
#![allow(unsafe_code)]

use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::sys::socket::{ControlMessageOwned, MsgFlags, UnixCredentials, recvmsg};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// The kernel's limit for one message. With less room, a sender could make us leak descriptors.
const MAX_DESCRIPTORS: usize = 253;

pub struct Packet {
    /// One byte over the limit if the message was longer.
    pub bytes: Vec<u8>,
    pub descriptors: Vec<OwnedFd>,
    /// Given on a socket with `SO_PASSCRED`.
    pub sender: Option<UnixCredentials>,
}

pub fn receive(socket: &OwnedFd, limit: usize) -> io::Result<Packet> {
    let mut bytes = vec![0; limit + 1];
    let mut control = nix::cmsg_space!([RawFd; MAX_DESCRIPTORS], UnixCredentials);
    let mut parts = [IoSliceMut::new(&mut bytes)];
    let message = recvmsg::<()>(
        socket.as_raw_fd(),
        &mut parts,
        Some(&mut control),
        MsgFlags::MSG_CMSG_CLOEXEC,
    )?;

    let (mut descriptors, mut sender) = (Vec::new(), None);
    for item in message.cmsgs().into_iter().flatten() {
        match item {
            ControlMessageOwned::ScmRights(numbers) => {
                // SAFETY: the kernel has just made each descriptor, so nothing else owns it.
                descriptors.extend(
                    numbers.into_iter().map(|number| unsafe { OwnedFd::from_raw_fd(number) }),
                );
            }
            ControlMessageOwned::ScmCredentials(credentials) => sender = Some(credentials),
            _ => {}
        }
    }
    let length = message.bytes;
    bytes.truncate(length);
    Ok(Packet { bytes, descriptors, sender })
}

pub fn watched(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as the `AsyncFd` owns it.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?)
}
