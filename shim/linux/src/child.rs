//! Child processes that have an owner, and the reaping of all the others.
//!
//! An init has to wait for any child, which would take a status from under `std` or tokio, and leave
//! them signalling a pid that is free for reuse. So every wait for a [`Child`] goes through one table,
//! and its status reaches its owner whoever sees the exit first.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Output};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, setsid};
use rustix::io::Errno;
use rustix::process::{WaitId, WaitIdOptions, WaitOptions, wait, waitid, waitpid};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::{ChildStderr, ChildStdin, ChildStdout, Command};

use crate::process::{Process, poll_until};

/// Where a child's status is left for its owner.
type Status = Arc<OnceLock<ExitStatus>>;

/// The owned children that have not been reaped. Whoever spawns, waits or signals holds the lock, so
/// a pid in this table still belongs to its child.
static OWNED: Mutex<BTreeMap<i32, Status>> = Mutex::new(BTreeMap::new());

fn owned() -> MutexGuard<'static, BTreeMap<i32, Status>> {
    OWNED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Use this in place of `Command::spawn`, `output` and `status`. Dropping it kills the process,
/// which [`reap_orphans`] then reaps.
pub struct Child {
    pub stdin: Option<ChildStdin>,
    pub stdout: Option<ChildStdout>,
    pub stderr: Option<ChildStderr>,
    process: Process,
    status: Status,
    is_killed_on_drop: bool,
}

impl Child {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let (spawned, mut child) = {
            let mut owned = owned();
            let spawned = command.as_std_mut().spawn()?;
            let process = Process::open(spawned.id().cast_signed());
            let status = Status::default();
            owned.insert(process.pid, status.clone());
            let (stdin, stdout, stderr) = (None, None, None);
            (spawned, Self { stdin, stdout, stderr, process, status, is_killed_on_drop: true })
        };
        child.stdin = spawned.stdin.map(ChildStdin::from_std).transpose()?;
        child.stdout = spawned.stdout.map(ChildStdout::from_std).transpose()?;
        child.stderr = spawned.stderr.map(ChildStderr::from_std).transpose()?;
        Ok(child)
    }

    /// Lets the process run on when this is dropped.
    pub fn surviving_drop(mut self) -> Self {
        self.is_killed_on_drop = false;
        self
    }

    pub fn process(&self) -> &Process {
        &self.process
    }

    /// Does nothing once the child has been reaped.
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        let mut owned = owned();
        if self.collect(&mut owned)?.is_none() {
            kill(Pid::from_raw(self.process.pid), signal)?;
        }
        Ok(())
    }

    /// Sends SIGKILL, and does not wait.
    pub fn kill(&self) -> io::Result<()> {
        self.signal(Signal::SIGKILL)
    }

    /// The child's status, if it has ended.
    pub fn try_wait(&self) -> io::Result<Option<ExitStatus>> {
        self.collect(&mut owned())
    }

    /// May be cancelled, and called again. It leaves `stdin` open.
    pub async fn wait(&self) -> io::Result<ExitStatus> {
        if self.process.pidfd().is_some() {
            self.process.ended().await;
        }
        // With a pidfd the first try succeeds, unless a debugger has yet to let go of the child.
        poll_until(|| self.try_wait().transpose()).await
    }

    /// Closes `stdin`, and gives all that the child writes to its pipes.
    pub async fn output(mut self) -> io::Result<Output> {
        drop(self.stdin.take());
        let (stdout, stderr) = (read_all(self.stdout.take()), read_all(self.stderr.take()));
        let (status, stdout, stderr) = tokio::try_join!(self.wait(), stdout, stderr)?;
        Ok(Output { status, stdout, stderr })
    }

    fn collect(&self, owned: &mut BTreeMap<i32, Status>) -> io::Result<Option<ExitStatus>> {
        if self.status.get().is_none() {
            let pid = rustix::process::Pid::from_raw(self.process.pid).ok_or(Errno::CHILD)?;
            if let Some((_, status)) = waitpid(Some(pid), WaitOptions::NOHANG)? {
                owned.remove(&self.process.pid);
                self.status.get_or_init(|| ExitStatus::from_raw(status.as_raw()));
            }
        }
        Ok(self.status.get().copied())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.is_killed_on_drop {
            let _ = self.kill();
        }
        let mut owned = owned();
        if !matches!(self.collect(&mut owned), Ok(Some(_))) {
            owned.remove(&self.process.pid);
        }
    }
}

async fn read_all(pipe: Option<impl AsyncRead + Unpin>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(mut pipe) = pipe {
        pipe.read_to_end(&mut bytes).await?;
    }
    Ok(bytes)
}

/// Reaps every child that has ended, and never blocks. Gives the status of each that no [`Child`]
/// owns, and of each such child that has stopped. An owned child's status goes to its owner alone.
pub fn reap_orphans() -> Vec<(Pid, ExitStatus)> {
    let (mut owned, mut orphans) = (owned(), Vec::new());
    // Not through nix, which loses a child that a real-time signal killed.
    while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
        let (pid, status) = (pid.as_raw_pid(), ExitStatus::from_raw(status.as_raw()));
        if !owned.contains_key(&pid) {
            orphans.push((Pid::from_raw(pid), status));
        } else if status.stopped_signal().is_none() {
            owned.remove(&pid).inspect(|owner| _ = owner.set(status));
        }
    }
    orphans
}

/// Exact, whereas a scan of `/proc` can miss a process that forks and exits during it.
pub fn has_children() -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    waitid(WaitId::All, options).err() != Some(Errno::CHILD)
}

/// Has the kernel kill the child when the thread that spawns it ends, however that ends.
pub fn die_with_parent(command: &mut Command) -> &mut Command {
    // SAFETY: `prctl` is one system call, which allocates nothing and takes no lock.
    unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) }
}

/// Starts the child in its own session. A process group alone would get SIGHUP if its parent died
/// while a member was stopped.
pub fn in_new_session(command: &mut Command) -> &mut Command {
    // SAFETY: `setsid` is one system call, which allocates nothing and takes no lock.
    unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) }
}
