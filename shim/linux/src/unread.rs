#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};

/// Whether the peer of a Unix socket has yet to read something that was sent on it.
pub fn has_unread(socket: BorrowedFd<'_>) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one `int`, to a live local.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) != 0 || bytes > 0 }
}
