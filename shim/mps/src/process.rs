//! A control daemon of our own, in a process group that it shares with its servers.

use std::cell::RefCell;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::rc::Rc;
use std::time::Duration;

use mps_shim_console::values::Brief;
use mps_shim_linux::child::die_with_parent;
use mps_shim_protocol::Gpu;
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::{Pid, geteuid};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::process::Command;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::control::{Control, TOOL, ToolError, point_at};
use super::tool::ask;

pub const START_DEADLINE: Duration = Duration::from_secs(20);
/// For a server to notice that its daemon has gone, and to leave in good order.
const SERVER_GRACE: Duration = Duration::from_secs(2);
const KILL_DEADLINE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(10);
const LONGEST_SOCKET_PATH: usize = 107;
const LONGEST_SOCKET_NAME: &str = "control_privileged";

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{0:?} is too long for the control daemon's sockets; choose a shorter directory")]
    PathTooLong(PathBuf),
    #[error("cannot make {0:?}: {1}; check that its file system is writable")]
    Directory(PathBuf, io::Error),
    #[error(transparent)]
    Tool(#[from] ToolError),
    #[error("the control daemon ended at its start, after saying {0:?}")]
    Ended(String),
    #[error("the control daemon did not answer within {} of its start", Brief(START_DEADLINE))]
    Silent,
}

pub struct ControlDaemon {
    /// How it ended, once it has been reaped.
    end: watch::Receiver<Option<String>>,
    pid: Pid,
    last_line: Rc<RefCell<String>>,
}

pub fn check_length(directory: &Path) -> Result<(), StartError> {
    if directory.join(LONGEST_SOCKET_NAME).as_os_str().len() > LONGEST_SOCKET_PATH {
        return Err(StartError::PathTooLong(directory.into()));
    }
    Ok(())
}

/// Whether one server can take clients of every uid, which needs root and a recent driver.
pub async fn can_be_multi_user() -> Result<bool, ToolError> {
    let help = match ask(Command::new(TOOL).arg("-h"), "", START_DEADLINE).await {
        Ok(said) | Err(ToolError::Refused { said, .. }) => said,
        Err(error) => return Err(error),
    };
    Ok(geteuid().is_root() && help.contains("-M"))
}

impl ControlDaemon {
    /// `on_line` gets the log of the daemon and its servers. The caller must be a subreaper.
    pub fn spawn(
        directory: &Path,
        gpus: &[Gpu],
        multi_user: bool,
        on_line: impl Fn(&str) + 'static,
    ) -> Result<Self, StartError> {
        check_length(directory)?;
        let visible: Vec<_> = gpus.iter().map(|gpu| gpu.0.as_str()).collect();
        let mut command = Command::new(TOOL);
        point_at(&mut command, directory)
            .env("CUDA_MPS_LOG_DIRECTORY", directory)
            .env("CUDA_VISIBLE_DEVICES", visible.join(","))
            .arg("-f")
            .args(multi_user.then_some("-M"));
        Self::launch(command, on_line)
            .map_err(|cause| ToolError::Start { tool: TOOL.into(), cause }.into())
    }

    fn launch(mut command: Command, on_line: impl Fn(&str) + 'static) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        let mut lines = BufReader::new(pipe::Receiver::from_owned_fd(reader.into())?).split(b'\n');
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).process_group(0);
        let mut child = die_with_parent(&mut command).spawn()?;
        let pid = Pid::from_raw(child.id().ok_or(io::ErrorKind::NotFound)? as i32);

        let last_line = Rc::<RefCell<String>>::default();
        let latest = last_line.clone();
        tokio::task::spawn_local(async move {
            while let Ok(Some(line)) = lines.next_segment().await {
                let line = String::from_utf8_lossy(&line).into_owned();
                on_line(&line);
                latest.replace(line);
            }
        });
        let (announce, end) = watch::channel(None);
        tokio::task::spawn_local(async move {
            let how =
                child.wait().await.map_or_else(|error| error.to_string(), |end| end.to_string());
            announce.send_replace(Some(how));
        });
        Ok(Self { end, pid, last_line })
    }

    pub fn pid(&self) -> Pid {
        self.pid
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
                // Lets its last words arrive.
                sleep(POLL).await;
                Err(StartError::Ended(self.last_line.take()))
            }
        }
    }

    /// Says how.
    pub async fn ended(&self) -> String {
        let mut end = self.end.clone();
        end.wait_for(Option::is_some).await.ok().and_then(|how| how.clone()).unwrap_or_default()
    }

    /// Ends the daemon and its servers, and tells whether they have all gone.
    pub async fn end(&self) -> bool {
        // It keeps no state, and a wedged one would obey nothing milder.
        if self.end.borrow().is_none() {
            let _ = kill(self.pid, Signal::SIGKILL);
        }
        let _ = killpg(self.pid, Signal::SIGCONT);
        if timeout(SERVER_GRACE, self.group_gone()).await.is_ok() {
            return true;
        }
        let _ = killpg(self.pid, Signal::SIGKILL);
        timeout(KILL_DEADLINE, self.group_gone()).await.is_ok()
    }

    async fn group_gone(&self) {
        self.ended().await;
        let group = Pid::from_raw(-self.pid.as_raw());
        loop {
            let _ = waitpid(group, Some(WaitPidFlag::WNOHANG));
            if kill(group, None).is_err() {
                return;
            }
            sleep(POLL).await;
        }
    }
}
