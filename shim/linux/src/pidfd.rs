//! A handle on one process, which a reused pid cannot confuse.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::Pid;
use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use tokio::io::unix::AsyncFd;

use crate::packet;

pub struct Pidfd(AsyncFd<OwnedFd>);

impl Pidfd {
    /// Needs Linux 5.3.
    pub fn open(pid: Pid) -> io::Result<Self> {
        packet::watched(open(pid.as_raw())?).map(Self)
    }

    pub fn descriptor(&self) -> &OwnedFd {
        self.0.get_ref()
    }

    pub async fn ended(&self) {
        let _ = self.0.readable().await;
    }

    pub fn has_ended(&self) -> bool {
        let mut end = [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)];
        poll(&mut end, PollTimeout::ZERO) == Ok(1)
    }

    /// Whether a signal ended it. Known once its parent has reaped it, from Linux 6.15 on.
    pub fn was_killed(&self) -> bool {
        status_once_reaped(self.0.as_fd()).is_some_and(|status| libc::WIFSIGNALED(status))
    }

    /// One of its descriptors. Needs the right to trace it, which Docker gives with `SYS_PTRACE` only.
    pub fn copy(&self, number: RawFd) -> io::Result<OwnedFd> {
        Ok(pidfd_getfd(&self.0, number, PidfdGetfdFlags::empty())?)
    }
}

pub(crate) fn open(pid: i32) -> io::Result<OwnedFd> {
    let pid = rustix::process::Pid::from_raw(pid.max(0)).ok_or(io::ErrorKind::NotFound)?;
    Ok(pidfd_open(pid, PidfdFlags::empty())?)
}

/// As `wait` gives it. Needs Linux 6.15.
pub(crate) fn status_once_reaped(pidfd: BorrowedFd<'_>) -> Option<i32> {
    let wanted = u64::from(libc::PIDFD_INFO_EXIT);
    // SAFETY: all zeroes is a valid `pidfd_info`, and the request carries the size of that type.
    unsafe {
        let mut info: libc::pidfd_info = std::mem::zeroed();
        info.mask = wanted;
        let answered = libc::ioctl(pidfd.as_raw_fd(), libc::PIDFD_GET_INFO, &mut info) == 0;
        (answered && info.mask & wanted != 0).then_some(info.exit_code)
    }
}
