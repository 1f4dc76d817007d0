//! Reads one card by itself, so that a card that is lost or hangs affects no other.
//!
//! NVML can hang and keeps a card open, so it is loaded only in a child process: see [`crate::nvml`].
//! The first child opens every card, and tells which node each has. Later ones are confined: they
//! cannot open the other cards' nodes.

use std::io;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use mps_shim_console::values::Brief;
use mps_shim_linux::child::{Child, die_with_parent};
use mps_shim_protocol::Gpu;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;

use super::card::is_mig;
use super::nodes::Nodes;
use super::nvml::{Answer, Search, VERB};
use super::smi::{self, CARD_DEADLINE};
use super::tool::timeout_while_running;
use super::usage::{ReadError, Usage};

/// The time limit for a read by a child that has the card open already.
const LATER_DEADLINE: Duration = Duration::from_secs(10);
/// A process that outlives SIGKILL by this long is stuck in the driver.
const EXIT_DEADLINE: Duration = Duration::from_secs(5);
/// How long a lost card is looked for only at the nodes that no other card is known to have.
const FULL_SEARCH_INTERVAL: Duration = Duration::from_secs(300);

/// All readers share what their children have seen, so that only one child opens every card.
static NODES: Mutex<Nodes> = Mutex::new(Nodes::new());
/// Held while a child runs with no node known, so that the other readers wait for what it sees.
static FIRST_SEARCH: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// Dropping a reader kills its child, so that the card is left closed.
pub struct Reader {
    gpu: Gpu,
    child: Option<Child>,
    /// Whether the child can take a request. It cannot after a read that failed or was cancelled.
    is_child_idle: bool,
    /// When a child that could open every card last missed this one, unless it has been found since.
    missed_at: Option<Instant>,
}

impl Reader {
    pub fn new(gpu: Gpu) -> Self {
        Self { gpu, child: None, is_child_idle: false, missed_at: None }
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
        let answer = timeout_while_running(deadline, self.ask_nvml()).await;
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
            && (child.kill().is_err()
                || timeout_while_running(EXIT_DEADLINE, child.wait()).await.is_some())
        {
            self.child = None;
        }
        self.child.is_none()
    }

    async fn ask_nvml(&mut self) -> io::Result<Result<Usage, ReadError>> {
        if self.is_child_idle {
            return Ok(self.ask_child().await?.result);
        }
        let _turn = Some(FIRST_SEARCH.lock().await).filter(|_| nodes().is_empty());
        let mut denied_nodes = nodes().foreign_to(&self.gpu);
        // The answer of a child with no denied nodes is final, so this loop runs at most twice.
        loop {
            self.child = Some(start_child(&self.gpu, &denied_nodes)?);
            let Answer { result, search, .. } = self.ask_child().await?;
            let Some(search) = search else { return Ok(result) };
            let may_be_denied = self.may_be_denied_its_card(&search);
            self.learn(search);
            if !may_be_denied {
                return Ok(result);
            }
            if !self.close().await {
                return Err(io::Error::other("it is stuck in the driver"));
            }
            denied_nodes.clear();
        }
    }

    /// Whether the child may have missed a healthy card because the card has moved to a denied
    /// node. For a card known to be lost, this is suspected only once in each
    /// `FULL_SEARCH_INTERVAL`, or when another card has moved.
    fn may_be_denied_its_card(&self, search: &Search) -> bool {
        let is_known_lost = self.missed_at.is_some_and(|it| it.elapsed() < FULL_SEARCH_INTERVAL);
        search.is_confined && !search.is_found && !(is_known_lost && search.nodes.is_empty())
    }

    fn learn(&mut self, search: Search) {
        if search.is_found || !search.is_confined {
            self.missed_at = (!search.is_found).then(Instant::now);
        }
        if search.is_confined { nodes().update(search.nodes) } else { *nodes() = search.nodes }
    }

    async fn ask_child(&mut self) -> io::Result<Answer> {
        self.is_child_idle = false;
        let child = self.child.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        let (Some(requests), Some(answers)) = (&mut child.stdin, &mut child.stdout) else {
            return Err(io::ErrorKind::BrokenPipe.into());
        };
        requests.write_all(b"\n").await?;
        let mut lines = BufReader::new(answers).lines();
        // The library may print warnings of its own.
        while let Some(line) = lines.next_line().await? {
            if let Ok(answer) = serde_json::from_str::<Answer>(&line) {
                self.is_child_idle = !answer.is_last;
                return Ok(answer);
            }
        }
        Err(io::Error::other("it ended without an answer"))
    }
}

fn nodes() -> MutexGuard<'static, Nodes> {
    NODES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn start_child(gpu: &Gpu, denied_nodes: &[PathBuf]) -> io::Result<Child> {
    let mut command = Command::new("/proc/self/exe");
    // In a group of its own, it does not get the Ctrl-C that is meant for the daemon.
    command.arg0("mps-shim").args([VERB, &gpu.0]).args(denied_nodes).process_group(0);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    Child::spawn(die_with_parent(&mut command))
}
