//! Runs `mps-shim probe` as a child under a deadline.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::FutureExt;
use mps_shim_linux::User;
use mps_shim_linux::child::Child;
use mps_shim_protocol::LINK_VARIABLE;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader, Split, Take};
use tokio::net::unix::pipe::Receiver;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use super::progress::{DriverError, Progress, Step};

/// The server creates contexts one at a time, and a neighbour can delay a kernel. Neither is a hang.
const PATIENCE_FACTOR_ON_THE_GPU: u32 = 5;
/// How long a step is left alone when its probe is no longer wanted. Starting a server takes 0.3 s.
pub const STEP_GRACE: Duration = Duration::from_secs(1);
const TIME_TO_DIE: Duration = Duration::from_secs(1);
const MOST_OUTPUT: u64 = 16 << 20;
const LAST_WORDS_CHARS: usize = 200;

/// Has a receiver for each dropped probe that is still finishing its step.
static DROPPED: LazyLock<watch::Sender<()>> = LazyLock::new(watch::Sender::default);

#[derive(Clone, Default)]
pub struct Probe {
    pub user: Option<User>,
    /// Variables to add to this process's environment.
    pub variables: Vec<(OsString, OsString)>,
    /// Variables to remove from it.
    pub without: Vec<&'static str>,
    /// Stop once the GPUs are listed, which takes no client slot.
    pub init_only: bool,
}

#[derive(Debug)]
pub struct Attempt {
    pub end: End,
    pub seen: Progress,
}

#[derive(Debug)]
pub enum End {
    /// Under MPS, unless the driver is too old to say: see [`Progress::under_mps`].
    Attached,
    OutsideMps,
    Refused(DriverError),
    Hung,
    Crashed {
        status: ExitStatus,
        last_words: String,
    },
}

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot run /proc/self/exe as the probe ({0}); check that /proc is mounted and, with --user, \
     that the shim runs as root with CAP_SETUID and CAP_SETGID and is executable by that user"
)]
pub struct CannotProbe(#[from] io::Error);

impl Probe {
    /// Runs the probe once, for a caller that will not wait again if it hangs.
    pub async fn run(&self, patience: Duration) -> Result<Attempt, CannotProbe> {
        self.start()?.outcome(patience).await
    }

    pub fn start(&self) -> Result<Running, CannotProbe> {
        let (child, output) = self.spawn()?;
        Ok(Running::new(child, output))
    }

    /// The same probe with one variable unset, to learn whether that variable is to blame.
    pub(super) fn unsetting(&self, name: &'static str) -> Self {
        Self { without: [&self.without[..], &[name]].concat(), ..self.clone() }
    }

    fn spawn(&self) -> io::Result<(Child, Receiver)> {
        let (output, input) = io::pipe()?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("mps-shim").arg("probe").args(self.init_only.then_some("--init-only"));
        command.envs(self.variables.iter().cloned()).env_remove(LINK_VARIABLE);
        for name in &self.without {
            command.env_remove(name);
        }
        // The probe gets its own process group, so that Ctrl-C does not reach it and look like a
        // crash.
        command.process_group(0).stdin(Stdio::null()).stdout(input.try_clone()?).stderr(input);
        if let Some(user) = self.user {
            user.apply(&mut command);
        }
        let child = Child::spawn(&mut command.into())?;
        Ok((child, Receiver::from_owned_fd(output.into())?))
    }
}

/// A probe that dies in its handshake leaves the server closed to all newcomers. So one that hangs is
/// waited for again rather than replaced, and one that is dropped may first finish its step.
pub struct Running {
    /// Shared with the task that ends the probe after this value is dropped.
    child: Arc<Child>,
    lines: Option<Split<BufReader<Take<Receiver>>>>,
    seen: Progress,
    last_words: String,
    step_began: Instant,
}

impl Running {
    fn new(child: Child, output: Receiver) -> Self {
        Self {
            child: Arc::new(child),
            lines: Some(BufReader::new(output.take(MOST_OUTPUT)).split(b'\n')),
            seen: Progress::default(),
            last_words: String::new(),
            step_began: Instant::now(),
        }
    }

    /// Each step may take `patience`, and a context or kernel five times that.
    /// After [`End::Hung`] the probe runs on, and this may be called again.
    pub async fn outcome(&mut self, patience: Duration) -> Result<Attempt, CannotProbe> {
        let deadline = self.follow(patience).await;
        // Wait for the probe's exit, since its client slot must be free again before a workload
        // asks for one.
        let status = timeout_at(deadline, self.child.wait()).await.ok();
        let seen = self.seen.clone();
        let end = match (seen.error.clone(), status) {
            (Some(error), _) => End::Refused(error),
            _ if seen.under_mps() == Some(false) => End::OutsideMps,
            _ if seen.step == Step::Done => End::Attached,
            (None, Some(status)) => {
                End::Crashed { status: status?, last_words: self.last_words.clone() }
            }
            (None, None) => return Ok(Attempt { end: End::Hung, seen }),
        };
        kill(&self.child).await;
        Ok(Attempt { end, seen })
    }

    /// Reads until the last step or a silence, and gives the deadline of the step that it reached.
    async fn follow(&mut self, patience: Duration) -> Instant {
        let deadline_of = |step| {
            let factor = if step < Step::Context { 1 } else { PATIENCE_FACTOR_ON_THE_GPU };
            Instant::now() + patience * factor
        };
        let mut deadline = deadline_of(self.seen.step);
        while self.seen.step != Step::Done
            && self.seen.error.is_none()
            && let Some(lines) = &mut self.lines
            && let Ok(Ok(Some(line))) = timeout_at(deadline, lines.next_segment()).await
        {
            if let Ok(progress) = serde_json::from_slice(&line) {
                (self.seen, self.step_began) = (progress, Instant::now());
                deadline = deadline_of(self.seen.step);
            } else if !line.trim_ascii().is_empty() {
                self.last_words =
                    String::from_utf8_lossy(&line).chars().take(LAST_WORDS_CHARS).collect();
            }
        }
        deadline
    }
}

impl Drop for Running {
    /// Leaves the probe to a task, which kills it unless it ends within [`STEP_GRACE`].
    fn drop(&mut self) {
        // Once its output is closed, the probe exits between two steps.
        let unread = self.lines.take().and_then(|mut lines| lines.next_segment().now_or_never());
        // A `cuInit` that has already taken that long is hung, but a context may be waiting its turn.
        if unread.is_some() || self.seen.step >= Step::Context {
            self.step_began = Instant::now();
        }
        if let (Ok(None), Ok(runtime)) = (self.child.try_wait(), Handle::try_current()) {
            let (child, deadline) = (self.child.clone(), self.step_began + STEP_GRACE);
            let counted = DROPPED.subscribe();
            runtime.spawn(async move {
                let _ = timeout_at(deadline, child.wait()).await;
                kill(&child).await;
                drop(counted);
            });
        }
    }
}

/// Waits for the probes that were dropped in mid-step, which takes two seconds at most. Call this
/// before an exit, since the end of a container's first process kills every other at once.
pub async fn dropped_probes_ended() {
    DROPPED.closed().await;
}

async fn kill(child: &Child) {
    let _ = child.kill();
    let _ = timeout(TIME_TO_DIE, child.wait()).await;
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    /// A stand-in for a probe in mid-step, which finishes when its input is closed.
    fn in_mid_step() -> (Running, io::PipeWriter) {
        let ((reader, input), (output, writer)) = (io::pipe().unwrap(), io::pipe().unwrap());
        let mut command = tokio::process::Command::new("cat");
        let child = Child::spawn(command.stdin(reader).stdout(writer)).unwrap();
        (Running::new(child, Receiver::from_owned_fd(output.into()).unwrap()), input)
    }

    #[tokio::test]
    async fn a_dropped_probe_blocks_nothing_and_may_finish_its_step() {
        let (running, input) = in_mid_step();
        let child = running.child.clone();
        drop(running);
        assert_eq!(child.try_wait().unwrap(), None);
        drop(input);
        // Without yielding, so that the grace cannot run out on a slow machine.
        while !child.process().has_gone() {
            std::thread::yield_now();
        }
        dropped_probes_ended().await;
        assert!(child.try_wait().unwrap().unwrap().success());
    }

    #[tokio::test]
    async fn a_dropped_probe_that_hangs_is_killed_after_its_grace() {
        let began = Instant::now();
        let (running, _input) = in_mid_step();
        let child = running.child.clone();
        drop(running);
        dropped_probes_ended().await;
        // Load can only lengthen this.
        assert!(began.elapsed() >= STEP_GRACE);
        assert_eq!(child.wait().await.unwrap().signal(), Some(nix::libc::SIGKILL));
    }
}
