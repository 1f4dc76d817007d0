//! A control daemon of our own, in a session that it shares with its servers.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::rc::Rc;
use std::time::Duration;
use std::{env, io};

use mps_shim_console::values::Brief;
use mps_shim_linux::child::{Child, die_with_parent, in_new_session};
use mps_shim_linux::process::Process;
use mps_shim_linux::procfs;
use mps_shim_protocol::Gpu;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, geteuid, getpgid};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::process::Command;
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::abilities::{PROTOCOL_VARIABLE, Protocol};
use super::card::cuda_name;
use super::control::{Control, TOOL, ToolError, point_at};
use super::protocol3;

pub const START_DEADLINE: Duration = Duration::from_secs(20);
/// How long a server gets to notice that its control daemon has gone, and to exit cleanly.
const SERVER_GRACE: Duration = Duration::from_secs(2);
const KILL_DEADLINE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(10);
const LONGEST_SOCKET_PATH: usize = 107;
const LONGEST_SOCKET_NAME: &str = "control_privileged";
const GPUS_VARIABLE: &str = "CUDA_VISIBLE_DEVICES";
/// The variable with the GPUs' UUIDs, which `CUDA_VISIBLE_DEVICES` does not always hold. Earlier
/// releases did not set it.
const GPUS_LABEL: &str = "MPS_SHIM_SERVER_GPUS";

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{0:?} is too long for the control daemon's sockets; choose a shorter directory")]
    PathTooLong(PathBuf),
    #[error("cannot make {0:?}: {1}")]
    Directory(PathBuf, io::Error),
    #[error(transparent)]
    Tool(#[from] ToolError),
    #[error("the control daemon ended at its start, after saying {0:?}")]
    Ended(String),
    #[error("the control daemon did not answer within {} of its start", Brief(START_DEADLINE))]
    Silent,
}

/// How to start a control daemon. The calling process must be a subreaper.
pub struct Launch<'a> {
    pub directory: &'a Path,
    pub gpus: &'a [Gpu],
    pub protocol: Protocol,
    pub multi_user: bool,
    pub outlives_us: bool,
    /// Environment variables by which [`ControlDaemon::running`] recognises the control daemon
    /// later.
    pub labels: &'a [(&'a str, String)],
}

pub struct ControlDaemon {
    process: Rc<Process>,
    /// How it ended, once it has.
    end: watch::Receiver<Option<String>>,
    last_line: Rc<RefCell<String>>,
}

/// A control daemon that an earlier process started.
pub struct Found {
    pub labels: BTreeMap<String, String>,
    pub gpus: Vec<Gpu>,
    pub daemon: ControlDaemon,
}

pub fn check_length(directory: &Path) -> Result<(), StartError> {
    if directory.join(LONGEST_SOCKET_NAME).as_os_str().len() > LONGEST_SOCKET_PATH {
        return Err(StartError::PathTooLong(directory.into()));
    }
    Ok(())
}

impl Launch<'_> {
    /// `output` gets the log of the daemon and its servers.
    pub fn start(&self, output: File) -> Result<ControlDaemon, StartError> {
        check_length(self.directory)?;
        let names =
            |name: fn(&Gpu) -> &str| self.gpus.iter().map(name).collect::<Vec<_>>().join(",");
        let logs = match self.protocol {
            Protocol::V2 => self.directory.into(),
            Protocol::V3 => protocol3::gather_logs(self.directory, &output)
                .map_err(|cause| StartError::Directory(self.directory.into(), cause))?,
        };
        let mut command = Command::new(TOOL);
        in_new_session(point_at(&mut command, self.directory))
            .env("CUDA_MPS_LOG_DIRECTORY", logs)
            .env(GPUS_VARIABLE, names(cuda_name))
            .env(GPUS_LABEL, names(|gpu| &gpu.0))
            .env(PROTOCOL_VARIABLE, self.protocol.number())
            .env("PATH", path_with_server())
            .envs(self.labels.iter().cloned())
            .arg("-f")
            .args(self.multi_user.then_some(self.protocol.multi_user_flag()))
            .stdin(Stdio::null());
        if !self.outlives_us {
            die_with_parent(&mut command);
        }
        command.stdout(output.try_clone().map_err(cannot_start)?).stderr(output);
        let child = Child::spawn(&mut command).map_err(cannot_start)?.surviving_drop();
        let process = Process::open(child.process().pid);
        Ok(ControlDaemon::new(Rc::new(process), async move {
            child.wait().await.map_or_else(|error| error.to_string(), |end| end.to_string())
        }))
    }
}

/// The control daemon looks for its server on `PATH`, and Debian keeps that in the `sbin` beside its `bin`.
fn path_with_server() -> OsString {
    let path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    let beside = env::split_paths(&path).filter(|it| it.ends_with("bin"));
    let beside = beside.map(|bin| bin.with_file_name("sbin"));
    env::join_paths(env::split_paths(&path).chain(beside)).unwrap_or_else(|_| path.clone())
}

fn cannot_start(cause: io::Error) -> StartError {
    ToolError::Start { tool: TOOL.into(), cause }.into()
}

impl ControlDaemon {
    fn new(process: Rc<Process>, how_it_ends: impl Future<Output = String> + 'static) -> Self {
        let (announce, end) = watch::channel(None);
        spawn_local(async move { announce.send_replace(Some(how_it_ends.await)) });
        Self { process, end, last_line: Rc::default() }
    }

    /// Starts a control daemon that dies with this process, and whose log goes to `on_line`.
    pub fn spawn(
        directory: &Path,
        gpus: &[Gpu],
        multi_user: bool,
        on_line: impl Fn(&str) + 'static,
    ) -> Result<Self, StartError> {
        let (reader, writer) = io::pipe().map_err(cannot_start)?;
        let reader = pipe::Receiver::from_owned_fd(reader.into()).map_err(cannot_start)?;
        let protocol = Protocol::V2;
        let launch =
            Launch { directory, gpus, protocol, multi_user, outlives_us: false, labels: &[] };
        let daemon = launch.start(OwnedFd::from(writer).into())?;
        let (mut lines, latest) = (BufReader::new(reader).split(b'\n'), daemon.last_line.clone());
        spawn_local(async move {
            while let Ok(Some(line)) = lines.next_segment().await {
                let line = String::from_utf8_lossy(&line).into_owned();
                on_line(&line);
                latest.replace(line);
            }
        });
        Ok(daemon)
    }

    /// The running control daemons that have this label. Each is known by its own environment, and never by a stored pid.
    pub fn running(label: &str) -> Vec<Found> {
        let find = |pid| {
            procfs::name(pid).filter(|name| TOOL.starts_with(name) && leads_group(pid, pid))?;
            let process = Rc::new(Process::open(pid));
            let owner = procfs::numbers(&format!("/proc/{pid}/status"), "Uid:")?;
            let text = fs::read(format!("/proc/{pid}/environ")).ok()?;
            let labels: BTreeMap<String, String> = (String::from_utf8_lossy(&text).split('\0'))
                .filter_map(|pair| pair.split_once('=').map(|(key, it)| (key.into(), it.into())))
                .collect();
            let is_ours = owner.first() == Some(&geteuid().as_raw()) && labels.contains_key(label);
            if !is_ours || process.has_gone() {
                return None;
            }
            let gpus = labels.get(GPUS_LABEL).or(labels.get(GPUS_VARIABLE))?;
            let gpus = gpus.split(',').map(|it| Gpu(it.into())).collect();
            let daemon = Self::new(process.clone(), async move {
                process.ended().await;
                process.exit_status().map_or("it has ended".into(), |end| end.to_string())
            });
            Some(Found { labels, gpus, daemon })
        };
        procfs::all().filter_map(find).collect()
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.process.pid)
    }

    pub async fn answers(&self, control: &Control) -> Result<(), StartError> {
        let answered = async {
            while control.server_pids().await.is_err() {
                sleep(POLL).await;
            }
        };
        tokio::select! {
            answer = timeout(START_DEADLINE, answered) => answer.map_err(|_| StartError::Silent),
            _ = self.ended() => {
                // The last line of its log may still be in the pipe.
                sleep(POLL).await;
                Err(StartError::Ended(self.last_line.take()))
            }
        }
    }

    /// Whether the control daemon is exiting, even if its server has not noticed yet.
    pub fn is_ending(&self) -> bool {
        self.process.exit_status().is_some() || self.process.has_gone()
    }

    /// Waits for its end, and describes its exit status.
    pub async fn ended(&self) -> String {
        let mut end = self.end.clone();
        end.wait_for(Option::is_some).await.ok().and_then(|how| how.clone()).unwrap_or_default()
    }

    /// Ends the daemon and its servers, and tells whether they have all gone.
    pub async fn end(&self) -> bool {
        // The control daemon keeps no state, and a wedged one would ignore anything milder than
        // SIGKILL.
        let _ = self.process.kill();
        self.signal_group(Some(Signal::SIGCONT));
        if timeout(SERVER_GRACE, self.group_gone()).await.is_ok() {
            return true;
        }
        self.signal_group(Some(Signal::SIGKILL));
        timeout(KILL_DEADLINE, self.group_gone()).await.is_ok()
    }

    /// Linux gives the daemon's pid to no other process for as long as its group has a member.
    fn signal_group(&self, signal: Option<Signal>) -> bool {
        !self.process.has_lost_its_pid() && killpg(self.pid(), signal).is_ok()
    }

    async fn group_gone(&self) {
        self.ended().await;
        while !self.process.has_lost_its_pid() && has_members(self.process.pid) {
            sleep(POLL).await;
        }
    }
}

/// Whether the control daemon with this pid still runs, or any of its servers does.
pub fn has_members(leader: i32) -> bool {
    // A server stays a zombie until whoever inherited it reaps it.
    let is_member = |pid| leads_group(leader, pid) && procfs::is_running(pid);
    is_member(leader)
        || (killpg(Pid::from_raw(leader), None).is_ok() && procfs::all().any(is_member))
}

fn leads_group(leader: i32, member: i32) -> bool {
    getpgid(Some(Pid::from_raw(member))) == Ok(Pid::from_raw(leader))
}
