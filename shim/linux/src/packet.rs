//! Receives a Unix-socket message with the descriptors and credentials that came with it.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::{io, mem, slice};

use nix::errno::Errno;
use nix::sys::socket::UnixCredentials;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Room for credentials, and for the 253 descriptors that one message can carry.
const CONTROL_WORDS: usize = 140;

pub struct Packet {
    /// One byte over the limit if the message was longer.
    pub bytes: Vec<u8>,
    pub descriptors: Vec<OwnedFd>,
    /// More descriptors were sent than this process had room for.
    pub lost_descriptors: bool,
    /// Given on a socket with `SO_PASSCRED`.
    pub sender: Option<UnixCredentials>,
}

/// Calls `recvmsg` directly, because nix leaks the descriptors that did arrive when others found no
/// room.
pub fn receive(socket: &OwnedFd, limit: usize) -> io::Result<Packet> {
    let (mut bytes, mut control) = (vec![0u8; limit + 1], [0u64; CONTROL_WORDS]);
    let mut part = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    let (mut descriptors, mut sender) = (Vec::new(), None);
    // SAFETY: the header points at live buffers with their lengths. Each item that the kernel wrote
    // is aligned and as long as it says, and each descriptor in one is new, so nothing else owns it.
    unsafe {
        let mut header: libc::msghdr = mem::zeroed();
        (header.msg_iov, header.msg_iovlen) = (&raw mut part, 1);
        header.msg_control = control.as_mut_ptr().cast();
        header.msg_controllen = size_of_val(&control);
        let length = libc::recvmsg(socket.as_raw_fd(), &mut header, libc::MSG_CMSG_CLOEXEC);
        bytes.truncate(Errno::result(length)? as usize);

        let mut next = libc::CMSG_FIRSTHDR(&header);
        while let Some(item) = next.as_ref() {
            let (data, length) = (libc::CMSG_DATA(next), item.cmsg_len - size_of_val(item));
            if item.cmsg_type == libc::SCM_RIGHTS {
                let numbers = slice::from_raw_parts(data.cast(), length / size_of::<RawFd>());
                descriptors.extend(numbers.iter().map(|&number| OwnedFd::from_raw_fd(number)));
            } else if item.cmsg_type == libc::SCM_CREDENTIALS {
                sender = Some(data.cast::<libc::ucred>().read().into());
            }
            next = libc::CMSG_NXTHDR(&header, next);
        }
        let lost_descriptors = header.msg_flags & libc::MSG_CTRUNC != 0;
        Ok(Packet { bytes, descriptors, lost_descriptors, sender })
    }
}

pub fn watched<T: AsRawFd + Into<OwnedFd>>(descriptor: T) -> io::Result<AsyncFd<T>> {
    // SAFETY: an owned descriptor stays open, and the same, for as long as the `AsyncFd` owns it.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?)
}
