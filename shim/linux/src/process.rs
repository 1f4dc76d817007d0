//! A hold on a process that need not be our child, which no later owner of its pid inherits.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;
use std::{fs, io};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, setsid};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd, pidfd_send_signal};
use tokio::io::unix::AsyncFd;
use tokio::process::Command;

use crate::packet::watched;
use crate::pidfd;
use crate::procfs::{self, Stat};

/// Without a pidfd: before Linux 5.3, or when descriptors have run out.
const POLL: Duration = Duration::from_millis(100);
/// The kernel's `PF_EXITING`.
const EXITING: i64 = 4;

pub struct Process {
    /// 0 outside this pid namespace.
    pub pid: i32,
    /// In clock ticks since the boot.
    pub started: Option<u64>,
    pidfd: Option<AsyncFd<OwnedFd>>,
}

impl Process {
    /// Whichever has this pid now.
    pub fn open(pid: i32) -> Self {
        Self { pid, pidfd: pidfd::open(pid).and_then(watched).ok(), started: start_of(pid) }
    }

    /// Nothing if the descriptor is no pidfd, or its process has been reaped.
    pub fn from_pidfd(pidfd: OwnedFd) -> Option<Self> {
        let about = format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd());
        let pid = *procfs::numbers(&about, "Pid:")?.first().filter(|&&pid| pid >= 0)?;
        Some(Self { pid, started: start_of(pid), pidfd: Some(watched(pidfd).ok()?) })
    }

    pub async fn ended(&self) {
        if let Some(pidfd) = &self.pidfd {
            return drop(pidfd.readable().await);
        }
        while !self.has_gone() {
            tokio::time::sleep(POLL).await;
        }
    }

    /// Also true of one outside this pid namespace.
    pub fn has_gone(&self) -> bool {
        !procfs::is_running(self.pid) || self.has_lost_its_pid()
    }

    /// Whether another process has the number now.
    pub fn has_lost_its_pid(&self) -> bool {
        start_of(self.pid).zip(self.started).is_some_and(|(now, then)| now != then)
    }

    pub fn kill(&self) -> io::Result<()> {
        match &self.pidfd {
            Some(pidfd) => Ok(pidfd_send_signal(pidfd, rustix::process::Signal::KILL)?),
            None if self.started.is_some() && start_of(self.pid) == self.started => {
                Ok(kill(Pid::from_raw(self.pid), Signal::SIGKILL)?)
            }
            None => Err(io::ErrorKind::NotFound.into()),
        }
    }

    /// Known from the start of its exit until it is reaped, and from Linux 6.15 afterwards too.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        let reaped = self.pidfd.as_ref().and_then(|it| pidfd::status_once_reaped(it.as_fd()));
        reaped.or_else(|| self.status_in_proc()).map(ExitStatus::from_raw)
    }

    fn status_in_proc(&self) -> Option<i32> {
        let line = fs::read(format!("/proc/{}/stat", self.pid)).ok()?;
        let after_name = str::from_utf8(line.rsplit(|&byte| byte == b')').next()?).ok()?;
        let field = |index| after_name.split_whitespace().nth(index)?.parse::<i64>().ok();
        let is_same = Some(Stat::parse(&line)?.started) == self.started;
        (is_same && field(6)? & EXITING != 0).then_some(field(49)? as i32)
    }

    /// Copies of those whose path is wanted. It needs the right to trace the process, and can block.
    pub fn copy_descriptors(&self, is_wanted: impl Fn(&[u8]) -> bool) -> io::Result<Vec<OwnedFd>> {
        let late;
        let pidfd = match &self.pidfd {
            Some(pidfd) => pidfd.as_fd(),
            None => {
                late = pidfd::open(self.pid)?;
                late.as_fd()
            }
        };
        let mut copies = Vec::new();
        for entry in fs::read_dir(format!("/proc/{}/fd", self.pid))? {
            let entry = entry?;
            let number = entry.file_name().to_str().and_then(|name| name.parse().ok());
            match (number, fs::read_link(entry.path())) {
                (Some(number), Ok(path)) if is_wanted(path.as_os_str().as_bytes()) => {
                    copies.push(pidfd_getfd(pidfd, number, PidfdGetfdFlags::empty())?)
                }
                (_, Err(error)) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        // A number may have been reused since it was read, and the copy would keep a pipe open.
        copies.retain(|copy| {
            let path = fs::read_link(format!("/proc/self/fd/{}", copy.as_raw_fd()));
            path.is_ok_and(|path| is_wanted(path.as_os_str().as_bytes()))
        });
        Ok(copies)
    }
}

fn start_of(pid: i32) -> Option<u64> {
    Stat::of(pid).map(|stat| stat.started)
}

/// A mere process group gets SIGHUP if its parent dies while a member is stopped. A session does not.
pub fn in_new_session(command: &mut Command) -> &mut Command {
    // SAFETY: `setsid` is one system call, which allocates nothing and takes no lock.
    unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) }
}
