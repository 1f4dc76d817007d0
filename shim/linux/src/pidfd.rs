//! A handle on one process, which a reused pid cannot confuse.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::Pid;
use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use tokio::io::unix::AsyncFd;

use crate::packet;

pub struct Pidfd(AsyncFd<OwnedFd>);

impl Pidfd {
    /// Needs Linux 5.3.
    pub fn open(pid: Pid) -> io::Result<Self> {
        let pid = rustix::process::Pid::from_raw(pid.as_raw()).ok_or(io::ErrorKind::NotFound)?;
        packet::watched(pidfd_open(pid, PidfdFlags::empty())?).map(Self)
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
        // SAFETY: all zeroes is a valid `pidfd_info`, whose size the request gives the kernel.
        unsafe {
            let mut info: libc::pidfd_info = std::mem::zeroed();
            info.mask = libc::PIDFD_INFO_EXIT.into();
            libc::ioctl(self.0.as_raw_fd(), libc::PIDFD_GET_INFO, &mut info) == 0
                && libc::WIFSIGNALED(info.exit_code)
        }
    }

    /// One of its descriptors. Needs the right to trace it, which Docker gives with `SYS_PTRACE` only.
    pub fn copy(&self, number: RawFd) -> io::Result<OwnedFd> {
        Ok(pidfd_getfd(&self.0, number, PidfdGetfdFlags::empty())?)
    }
}
