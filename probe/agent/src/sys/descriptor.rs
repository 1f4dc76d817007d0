//! Descriptors in a table that the workload may change at any time.

use std::ffi::CStr;
use std::io::IoSlice;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::SeqCst};

use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::socket::{ControlMessage, MsgFlags, SockType, getsockopt, sendmsg, sockopt};
use nix::sys::stat::fstat;

/// A socket of ours. The workload may close it and reuse its number, so each use checks the inode.
pub struct GuardedSocket {
    number: AtomicI32,
    inode: AtomicU64,
}

impl GuardedSocket {
    pub const fn empty() -> Self {
        Self { number: AtomicI32::new(-1), inode: AtomicU64::new(0) }
    }

    /// Keeps the socket open for good. An earlier one is forgotten, as it is no longer ours.
    pub fn keep(&self, socket: OwnedFd) -> nix::Result<()> {
        self.inode.store(fstat(&socket)?.st_ino, SeqCst);
        self.number.store(socket.into_raw_fd(), SeqCst);
        Ok(())
    }

    pub fn get(&self) -> Option<BorrowedFd<'_>> {
        let number = self.number.load(SeqCst);
        // SAFETY: a number that has been closed only fails `fstat`, and a reused one the check.
        let socket = (number >= 0).then(|| unsafe { BorrowedFd::borrow_raw(number) })?;
        let found = fstat(socket).ok()?;
        let is_socket = found.st_mode & libc::S_IFMT == libc::S_IFSOCK;
        (is_socket && found.st_ino == self.inode.load(SeqCst)).then_some(socket)
    }

    /// Only for a forked child, where no other thread can be using it.
    pub fn close(&self) {
        if let Some(socket) = self.get() {
            // SAFETY: `keep` took the descriptor over, and `get` never gives it out once it is closed.
            drop(unsafe { OwnedFd::from_raw_fd(socket.as_raw_fd()) });
        }
    }
}

/// One above the highest number that a new descriptor can have.
fn limit() -> RawFd {
    let soft = getrlimit(Resource::RLIMIT_NOFILE).ok().and_then(|(soft, _)| soft.try_into().ok());
    soft.unwrap_or(RawFd::MAX)
}

/// Moves the socket to a number from `lowest` up, or as near as the descriptor limit allows.
pub fn renumber(socket: OwnedFd, lowest: RawFd) -> OwnedFd {
    // SAFETY: `fcntl` has just made the descriptor, so nothing else owns it.
    fcntl(&socket, FcntlArg::F_DUPFD_CLOEXEC(lowest.min(limit() - 1)))
        .map_or(socket, |new| unsafe { OwnedFd::from_raw_fd(new) })
}

/// Never blocks, and allocates only if there are descriptors to pass.
pub fn send(socket: BorrowedFd<'_>, bytes: &[u8], descriptors: &[RawFd]) -> nix::Result<()> {
    let rights = [ControlMessage::ScmRights(descriptors)];
    let control = if descriptors.is_empty() { &rights[..0] } else { &rights[..] };
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
    sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(bytes)], control, flags, None).map(drop)
}

/// Whether this is a Unix packet socket, connected to a path with that ending.
pub fn is_packet_socket_to(number: RawFd, ending: &[u8]) -> bool {
    // nix's own address type overflows on a path of the greatest length.
    let mut address = [0u8; size_of::<libc::sockaddr_storage>()];
    let mut length = address.len() as libc::socklen_t;
    // SAFETY: the kernel writes no more than the length given, and needs no alignment.
    if unsafe { libc::getpeername(number, address.as_mut_ptr().cast(), &mut length) } != 0 {
        return false;
    }
    // SAFETY: the number was open just now, and one closed or reused since only changes the answer.
    let socket = unsafe { BorrowedFd::borrow_raw(number) };
    let (family, path) = address.split_at(size_of::<libc::sa_family_t>());
    family == (libc::AF_UNIX as libc::sa_family_t).to_ne_bytes()
        && CStr::from_bytes_until_nul(path).is_ok_and(|path| path.to_bytes().ends_with(ending))
        && getsockopt(&socket, sockopt::SockType) == Ok(SockType::SeqPacket)
}

/// Points `number` at `stand_in`, unless the workload has marked it to be inherited across `exec`.
/// Where that fails, as above a lowered limit on open files, it is closed. Only for a forked child.
pub fn replace(number: RawFd, stand_in: Option<&OwnedFd>) {
    // SAFETY: the number is the driver's, and a forked child cannot use the driver.
    unsafe {
        if libc::fcntl(number, libc::F_GETFD) == libc::FD_CLOEXEC
            && stand_in.is_none_or(|it| libc::dup3(it.as_raw_fd(), number, libc::O_CLOEXEC) < 0)
        {
            libc::close(number);
        }
    }
}

/// Writes a short line to standard error, unless that would block.
pub fn complain(line: &[u8]) {
    // SAFETY: a closed standard error only fails the calls.
    let stderr = unsafe { BorrowedFd::borrow_raw(libc::STDERR_FILENO) };
    if poll(&mut [PollFd::new(stderr, PollFlags::POLLOUT)], PollTimeout::ZERO) == Ok(1) {
        let _ = nix::unistd::write(stderr, line);
    }
}
