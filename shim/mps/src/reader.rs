//! Reads one card by itself, so that a card that is lost or hangs affects no other.
//!
//! NVML can hang and keeps a card open, so it is loaded only in a child process: see [`crate::nvml`].

use std::io;
use std::process::Stdio;
use std::time::Duration;

use mps_shim_console::values::Brief;
use mps_shim_linux::child::{Child, die_with_parent};
use mps_shim_protocol::Gpu;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;

use super::card::is_mig;
use super::nvml::{Answer, VERB};
use super::smi::{self, CARD_DEADLINE};
use super::tool::while_awake;
use super::usage::{ReadError, Usage};

/// For a child that has the card open already.
const LATER_DEADLINE: Duration = Duration::from_secs(10);
/// A process that outlives SIGKILL by this long is stuck in the driver.
const EXIT_DEADLINE: Duration = Duration::from_secs(5);

/// Dropping it kills its child, so that the card is left closed.
pub struct Reader {
    gpu: Gpu,
    child: Option<Child>,
    /// Whether the child can take a request. It cannot after a read that failed or was cancelled.
    is_child_idle: bool,
}

impl Reader {
    pub fn new(gpu: Gpu) -> Self {
        Self { gpu, child: None, is_child_idle: false }
    }

    /// Asks NVML, and `nvidia-smi` if NVML is missing or fails. It may be cancelled.
    pub async fn read(&mut self) -> Result<Usage, ReadError> {
        if is_mig(&self.gpu) {
            return Ok(Usage::without_figures(self.gpu.clone()));
        }
        if !self.is_child_idle && !self.close().await {
            let cause = "the last process that read the card is stuck in the driver";
            return Err(ReadError::Unreadable(cause.into()));
        }
        let deadline = if self.is_child_idle { LATER_DEADLINE } else { CARD_DEADLINE };
        let answer = while_awake(deadline, self.ask_child()).await;
        if !self.is_child_idle {
            self.close().await;
        }
        let nvml_failure = match answer {
            // `nvidia-smi` would hang in the same place.
            None => {
                let cause = format!("NVML gave no answer within {}", Brief(deadline));
                return Err(ReadError::Unreadable(cause));
            }
            Some(Err(error)) => format!("the process that reads NVML failed: {error}"),
            Some(Ok(Err(ReadError::Unreadable(cause)))) => cause,
            Some(Ok(result)) => return result,
        };
        smi::usage(&self.gpu).await.map_err(|error| match error {
            ReadError::Unreadable(cause) => {
                ReadError::Unreadable(format!("{nvml_failure}; {cause}"))
            }
            lost => lost,
        })
    }

    /// Ends the child, waits for that, and says whether the card is now closed. A child that is stuck
    /// is kept, so that no second one is started beside it. A later read opens the card again.
    pub async fn close(&mut self) -> bool {
        self.is_child_idle = false;
        if let Some(child) = &self.child
            && (child.kill().is_err() || while_awake(EXIT_DEADLINE, child.wait()).await.is_some())
        {
            self.child = None;
        }
        self.child.is_none()
    }

    async fn ask_child(&mut self) -> io::Result<Result<Usage, ReadError>> {
        self.is_child_idle = false;
        let child = match &mut self.child {
            Some(child) => child,
            none => none.insert(start_child(&self.gpu)?),
        };
        let (Some(requests), Some(answers)) = (&mut child.stdin, &mut child.stdout) else {
            return Err(io::ErrorKind::BrokenPipe.into());
        };
        requests.write_all(b"\n").await?;
        let mut lines = BufReader::new(answers).lines();
        // The library may print warnings of its own.
        while let Some(line) = lines.next_line().await? {
            if let Ok(Answer { result, is_last }) = serde_json::from_str(&line) {
                self.is_child_idle = !is_last;
                return Ok(result);
            }
        }
        Err(io::Error::other("it ended without an answer"))
    }
}

fn start_child(gpu: &Gpu) -> io::Result<Child> {
    let mut command = Command::new("/proc/self/exe");
    // In a group of its own, it does not get the Ctrl-C that is meant for the daemon.
    command.arg0("mps-shim").args([VERB, &gpu.0]).process_group(0);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    Child::spawn(die_with_parent(&mut command))
}
