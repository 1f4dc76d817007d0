//! A handle on a process that need not be our child. It never comes to mean a later owner of the pid.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;
use std::{fs, io};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open, pidfd_send_signal};
use tokio::io::unix::AsyncFd;

use crate::packet::watched;
use crate::procfs::{self, Stat};

const FIRST_POLL: Duration = Duration::from_millis(1);
const LONGEST_POLL: Duration = Duration::from_millis(100);
/// The kernel's `PF_EXITING`.
const EXITING: i64 = 4;

pub struct Process {
    /// 0 outside this pid namespace.
    pub pid: i32,
    /// In clock ticks since the boot.
    pub started: Option<u64>,
    /// `None` before Linux 5.3, or when descriptors have run out. `/proc` then stands in for it.
    pidfd: Option<AsyncFd<OwnedFd>>,
}

impl Process {
    /// Whichever process has this pid now.
    pub fn open(pid: i32) -> Self {
        Self::with_pidfd(pid).unwrap_or_else(|_| Self { pid, pidfd: None, started: start_of(pid) })
    }

    /// Fails where there is no pidfd. For callers whose `/proc` may be an outer pid namespace's.
    pub fn with_pidfd(pid: i32) -> io::Result<Self> {
        Ok(Self { pid, pidfd: Some(watched(open_pidfd(pid)?)?), started: start_of(pid) })
    }

    /// `None` if the descriptor is no pidfd, or its process has been reaped.
    pub fn from_pidfd(pidfd: OwnedFd) -> Option<Self> {
        let pid = *fdinfo(&pidfd, "Pid:")?.first().filter(|&&pid| pid >= 0)?;
        Some(Self { pid, started: start_of(pid), pidfd: Some(watched(pidfd).ok()?) })
    }

    pub fn pidfd(&self) -> Option<&OwnedFd> {
        self.pidfd.as_ref().map(AsyncFd::get_ref)
    }

    /// The process's pid in each namespace, from that of `/proc` to its own. Needs Linux 5.5.
    pub fn namespace_pids(&self) -> Option<Vec<i32>> {
        fdinfo(self.pidfd()?, "NSpid:").filter(|pids| pids.iter().all(|&pid| pid >= 0))
    }

    pub async fn ended(&self) {
        match &self.pidfd {
            Some(pidfd) => drop(pidfd.readable().await),
            None => poll_until(|| self.has_gone().then_some(())).await,
        }
    }

    /// Whether the process has ended, or is outside this pid namespace.
    pub fn has_gone(&self) -> bool {
        match self.pidfd() {
            Some(pidfd) => self.pid == 0 || is_readable(pidfd),
            None => !procfs::is_running(self.pid) || self.has_lost_its_pid(),
        }
    }

    /// Whether another process has the number now.
    pub fn has_lost_its_pid(&self) -> bool {
        start_of(self.pid).zip(self.started).is_some_and(|(now, then)| now != then)
    }

    pub fn kill(&self) -> io::Result<()> {
        self.signal(Signal::SIGKILL)
    }

    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        match &self.pidfd {
            Some(pidfd) => {
                let signal = rustix::process::Signal::from_named_raw(signal as i32);
                Ok(pidfd_send_signal(pidfd, signal.ok_or(io::ErrorKind::InvalidInput)?)?)
            }
            None if self.started.is_some() && start_of(self.pid) == self.started => {
                Ok(kill(Pid::from_raw(self.pid), signal)?)
            }
            None => Err(io::ErrorKind::NotFound.into()),
        }
    }

    /// The status is known from the start of the exit until the process is reaped, and from Linux
    /// 6.15 afterwards too.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.status_once_reaped().or_else(|| self.status_in_proc()).map(ExitStatus::from_raw)
    }

    /// Whether the process has been reaped after a signal ended it. Needs Linux 6.15, and does not
    /// use `/proc`.
    pub fn was_killed(&self) -> bool {
        self.status_once_reaped().is_some_and(|status| libc::WIFSIGNALED(status))
    }

    fn status_once_reaped(&self) -> Option<i32> {
        let (pidfd, wanted) = (self.pidfd()?, u64::from(libc::PIDFD_INFO_EXIT));
        // SAFETY: all zeroes is a valid `pidfd_info`, and the request carries the size of that type.
        unsafe {
            let mut info: libc::pidfd_info = std::mem::zeroed();
            info.mask = wanted;
            let answered = libc::ioctl(pidfd.as_raw_fd(), libc::PIDFD_GET_INFO, &mut info) == 0;
            (answered && info.mask & wanted != 0).then_some(info.exit_code)
        }
    }

    fn status_in_proc(&self) -> Option<i32> {
        let line = fs::read(format!("/proc/{}/stat", self.pid)).ok()?;
        let after_name = str::from_utf8(line.rsplit(|&byte| byte == b')').next()?).ok()?;
        let field = |index| after_name.split_whitespace().nth(index)?.parse::<i64>().ok();
        let is_same = Some(Stat::parse(&line)?.started) == self.started;
        (is_same && field(6)? & EXITING != 0).then_some(field(49)? as i32)
    }

    /// Copies one of the process's descriptors. Needs the right to trace it, which Docker gives
    /// with `SYS_PTRACE` only.
    pub fn copy_descriptor(&self, number: RawFd) -> io::Result<OwnedFd> {
        let copy = |pidfd: &OwnedFd| Ok(pidfd_getfd(pidfd, number, PidfdGetfdFlags::empty())?);
        self.pidfd().map_or_else(|| copy(&open_pidfd(self.pid)?), copy)
    }

    /// Copies of the descriptors whose paths are wanted. It can block.
    pub fn copy_descriptors(&self, is_wanted: impl Fn(&[u8]) -> bool) -> io::Result<Vec<OwnedFd>> {
        let mut copies = Vec::new();
        for entry in fs::read_dir(format!("/proc/{}/fd", self.pid))? {
            let entry = entry?;
            let number = entry.file_name().to_str().and_then(|name| name.parse().ok());
            match (number, fs::read_link(entry.path())) {
                (Some(number), Ok(path)) if is_wanted(path.as_os_str().as_bytes()) => {
                    copies.push(self.copy_descriptor(number)?)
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

fn open_pidfd(pid: i32) -> io::Result<OwnedFd> {
    let pid = rustix::process::Pid::from_raw(pid.max(0)).ok_or(io::ErrorKind::NotFound)?;
    Ok(pidfd_open(pid, PidfdFlags::empty())?)
}

fn fdinfo(pidfd: &OwnedFd, key: &str) -> Option<Vec<i32>> {
    procfs::numbers(&format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd()), key)
}

fn is_readable(pidfd: &OwnedFd) -> bool {
    poll(&mut [PollFd::new(pidfd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
}

/// Looks often at first, since most children are tools that end within milliseconds.
pub(crate) async fn poll_until<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let mut pause = FIRST_POLL;
    loop {
        if let Some(found) = look() {
            return found;
        }
        tokio::time::sleep(pause).await;
        pause = LONGEST_POLL.min(pause * 2);
    }
}
