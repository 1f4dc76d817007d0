//! Lends the controlling terminal to the workload's process group, and mirrors its job control.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp};

pub struct Terminal {
    device: File,
    /// Until the workload shows that it needs the terminal, a script that started us keeps it.
    is_wanted: bool,
    is_lent: bool,
    is_suspended: bool,
}

impl Terminal {
    pub fn controlling() -> Option<Self> {
        let device = File::open("/dev/tty").ok()?;
        Some(Self {
            device,
            is_wanted: tcgetpgrp(io::stdin()).is_ok(),
            is_lent: false,
            is_suspended: false,
        })
    }

    /// The descriptor with which a new workload should take the foreground, if it should.
    pub fn lend(&mut self) -> Option<RawFd> {
        self.reclaim();
        self.is_lent = self.is_wanted && self.is_ours();
        self.is_lent.then(|| self.device.as_raw_fd())
    }

    /// Suspends the shim with its workload, so that the shell above sees one job.
    pub fn workload_stopped(&mut self, group: Pid, signal: i32) {
        let needs_terminal = [libc::SIGTTIN, libc::SIGTTOU].contains(&signal);
        if !needs_terminal && signal != libc::SIGTSTP {
            return;
        }
        self.is_wanted |= needs_terminal;
        self.is_suspended = true;
        if !(needs_terminal && self.is_ours()) {
            self.reclaim();
            let _ = crate::signal::suspend();
        }
        if self.is_ours() {
            self.continued(group);
        }
    }

    /// Follows a shell's `fg` or `bg`: lends the terminal again if we have it, and continues a
    /// suspended workload.
    pub fn continued(&mut self, group: Pid) {
        if self.is_wanted && self.is_ours() {
            self.is_lent = tcsetpgrp(&self.device, group).is_ok();
        }
        if std::mem::take(&mut self.is_suspended) {
            let _ = killpg(group, Signal::SIGCONT);
        }
    }

    fn is_ours(&self) -> bool {
        tcgetpgrp(&self.device) == Ok(getpgrp())
    }

    fn reclaim(&mut self) {
        if std::mem::take(&mut self.is_lent) {
            let _ = tcsetpgrp(&self.device, getpgrp());
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.reclaim();
    }
}
