//! The drill's hold on its actors: starting them, cueing them and seeing them off.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use clap::ValueEnum;
use mps_shim_console::exit::{Exit, Failure};
use mps_shim_console::values::Brief;
use mps_shim_linux::child::die_with_parent;
use mps_shim_linux::procfs::children;
use mps_shim_mps::control::point_at;
use mps_shim_mps::tool::ask;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::time::timeout;

use super::actor::{READY, Role, WORKING};
use super::{Trial, Way};

/// For any one step of an actor's, on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Dropping it kills the outermost process and ends the actor's input.
pub struct Actor {
    /// `unshare`, the shim or the actor itself.
    outermost: Child,
    cues: ChildStdin,
    answers: Lines<BufReader<ChildStdout>>,
    log: File,
    /// Its `TMPDIR`, since a shim that is killed leaves its agent's file behind.
    _scratch: TempDir,
}

impl Actor {
    pub async fn neighbour(pipes: &Path) -> Result<Self, Failure> {
        Self::start(Vec::new(), Role::Neighbour, None, pipes).await
    }

    pub async fn victim(trial: Trial, queue: Duration, pipes: &Path) -> Result<Self, Failure> {
        let mut wrappers = if trial.way.needs_container() { container() } else { Vec::new() };
        if trial.protected {
            let hold = Brief(queue).to_string();
            wrappers.push(env::current_exe()?.into());
            wrappers.extend(["run", "--mps", "off", "--crash-hold", &hold, "--"].map(Into::into));
        }
        let role = match trial.way {
            Way::ContainerFork => Role::ForkingVictim,
            Way::Segfault => Role::CrashingVictim,
            Way::Stop | Way::Kill | Way::Container | Way::Exit => Role::Victim,
        };
        Self::start(wrappers, role, Some(queue), pipes).await
    }

    async fn start(
        mut words: Vec<OsString>,
        role: Role,
        queue: Option<Duration>,
        pipes: &Path,
    ) -> Result<Self, Failure> {
        words.extend([env::current_exe()?.into(), "drill".into()]);
        words.extend(
            role.to_possible_value().map(|role| format!("--actor={}", role.get_name()).into()),
        );
        words.extend(queue.map(|queue| format!("--queue={}", Brief(queue)).into()));

        let (log, scratch) = (tempfile::tempfile()?, TempDir::new_in(pipes)?);
        let mut command = Command::new(&words[0]);
        point_at(&mut command, pipes).args(&words[1..]).process_group(0).kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.try_clone()?);
        let mut outermost = die_with_parent(command.env("TMPDIR", scratch.path())).spawn()?;
        let (cues, answers) = (outermost.stdin.take().zip(outermost.stdout.take()))
            .ok_or(io::Error::from(io::ErrorKind::BrokenPipe))?;

        let answers = BufReader::new(answers).lines();
        let mut actor = Self { outermost, cues, answers, log, _scratch: scratch };
        if actor.says(READY, PATIENCE).await { Ok(actor) } else { Err(actor.failed("start")) }
    }

    /// A neighbour runs a fresh kernel, and a victim fills its queue.
    pub async fn works(&mut self, within: Duration) -> bool {
        self.cues.write_all(b"\n").await.is_ok() && self.says(WORKING, within).await
    }

    async fn says(&mut self, word: &str, within: Duration) -> bool {
        matches!(timeout(within, self.answers.next_line()).await, Ok(Ok(Some(line))) if line == word)
    }

    pub fn pid(&self) -> io::Result<Pid> {
        Ok(Pid::from_raw(self.outermost.id().ok_or(io::ErrorKind::NotFound)? as i32))
    }

    /// Starts the victim's end.
    pub async fn strike(&mut self, trial: Trial) -> io::Result<()> {
        let outermost = self.pid()?;
        let (target, signal) = match trial.way {
            Way::Segfault | Way::Exit => return self.cues.write_all(b"\n").await,
            Way::Stop => (outermost, Signal::SIGTERM),
            Way::Kill if !trial.protected => (outermost, Signal::SIGKILL),
            Way::Kill | Way::Container | Way::ContainerFork => {
                (only_child(outermost)?, Signal::SIGKILL)
            }
        };
        Ok(kill(target, signal)?)
    }

    pub async fn gone(&mut self) -> Result<(), Failure> {
        match timeout(PATIENCE, self.outermost.wait()).await {
            Ok(status) => Ok(status.map(drop)?),
            Err(_) => Err(self.failed("end")),
        }
    }

    pub async fn dismiss(mut self) -> Result<(), Failure> {
        let _ = self.outermost.start_kill();
        self.gone().await
    }

    /// What the actor and its shim wrote on standard error.
    pub fn log(&mut self) -> String {
        let mut text = String::new();
        let _ = self.log.rewind().and_then(|()| self.log.read_to_string(&mut text));
        text.trim().into()
    }

    pub fn failed(&mut self, step: &str) -> Failure {
        let message = format!(
            "a process of the drill did not {step}; `mps-shim doctor` may say why. It wrote: {:?}",
            self.log()
        );
        Failure::new(Exit::MpsUnavailable, message)
    }
}

/// The words that run a command as the first process of a pid namespace with its own `/proc`.
fn container() -> Vec<OsString> {
    let user = (!geteuid().is_root()).then_some("--map-current-user");
    let words = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"];
    words.into_iter().chain(user).map(Into::into).collect()
}

/// Why no pid namespace can be made here, if none can.
pub async fn no_containers() -> Option<String> {
    let words = container();
    let made = ask(Command::new(&words[0]).args(&words[1..]).arg("true"), "", PATIENCE).await;
    made.err().map(|error| format!("cannot make a pid namespace: {}", error.cause()))
}

fn only_child(parent: Pid) -> io::Result<Pid> {
    children(parent).pop().ok_or_else(|| io::Error::other("the victim ended before its time"))
}
