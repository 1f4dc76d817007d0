//! The drill's side of the processes that it starts.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use mps_shim_console::exit::{Exit, Failure};
use mps_shim_linux::child::Child;
use mps_shim_mps::control::point_at;
use mps_shim_mps::tool::ask;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::unistd::{Pid, geteuid};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{ChildStdin, ChildStdout, Command};
use tokio::time::timeout;

use crate::PATIENCE;
use crate::client::{Order, WORKING};

/// Dropping it kills nothing: it ends the input, and the process leaves once its work is done.
pub struct Process {
    role: &'static str,
    /// `unshare`, the shim or the process itself.
    outermost: Child,
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
    log: File,
}

/// `mps-shim drill` in a role, behind the wrappers, with none of the user's settings for MPS or the shim.
pub fn command(wrappers: Vec<OsString>, role: &str, pipes: &Path) -> io::Result<Command> {
    let mut words = wrappers;
    words.extend([env::current_exe()?.into(), "drill".into(), format!("--role={role}").into()]);
    let mut command = Command::new(&words[0]);
    point_at(&mut command, pipes).args(&words[1..]);
    Ok(command)
}

impl Process {
    /// Starts the process in a process group of its own, which Ctrl-C does not reach.
    pub fn start(role: &'static str, command: &mut Command) -> io::Result<Self> {
        let log = tempfile::tempfile()?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.try_clone()?);
        let mut outermost = Child::spawn(command.process_group(0))?.surviving_drop();
        let (input, output) = (outermost.stdin.take().zip(outermost.stdout.take()))
            .ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(Self { role, outermost, input, output: BufReader::new(output).lines(), log })
    }

    /// Lets later children inherit this process's input pipe, so that its input ends only when they
    /// have all gone too.
    pub fn share_input(&self) -> io::Result<()> {
        Ok(fcntl(self.input.as_fd(), FcntlArg::F_SETFD(FdFlag::empty())).map(drop)?)
    }

    pub async fn order(&mut self, order: Order) -> io::Result<()> {
        self.input.write_all(format!("{order}\n").as_bytes()).await
    }

    pub async fn line(&mut self, within: Duration) -> Option<String> {
        timeout(within, self.output.next_line()).await.ok()?.ok()?
    }

    pub async fn works(&mut self, within: Duration) -> bool {
        self.order(Order::Work).await.is_ok() && self.line(within).await.as_deref() == Some(WORKING)
    }

    pub fn pid(&self) -> io::Result<Pid> {
        let pid = Pid::from_raw(self.outermost.process().pid);
        self.is_running().then_some(pid).ok_or(io::ErrorKind::NotFound.into())
    }

    pub fn is_running(&self) -> bool {
        matches!(self.outermost.try_wait(), Ok(None))
    }

    pub async fn gone(&mut self, within: Duration) -> Result<(), Failure> {
        match timeout(within, self.outermost.wait()).await {
            Ok(status) => Ok(status.map(drop)?),
            Err(_) => Err(self.failed("end")),
        }
    }

    /// Only for a process whose context has faulted.
    pub async fn kill(mut self) -> Result<(), Failure> {
        let _ = self.outermost.kill();
        self.gone(PATIENCE).await
    }

    /// What the process and its shim wrote on standard error.
    pub fn log(&mut self) -> String {
        let mut text = String::new();
        let _ = self.log.rewind().and_then(|()| self.log.read_to_string(&mut text));
        text.trim().into()
    }

    pub fn failed(&mut self, step: &str) -> Failure {
        let (role, log) = (self.role, self.log());
        let message = format!(
            "the drill's {role} did not {step}; `mps-shim doctor` may say why. It wrote: {log:?}"
        );
        Failure::new(Exit::MpsUnavailable, message)
    }
}

/// The words that run a command as the first process of a pid namespace with its own `/proc`.
pub fn container() -> Vec<OsString> {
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
