//! Holds the workload back until the host's daemon admits it, and MPS is proven to work.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use mps_shim_console::exit::{Exit, Failure};
use mps_shim_console::values::{Brief, Limit, printable};
use mps_shim_linux::User;
use mps_shim_protocol::host::Admission;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use crate::attempt::Attempts;
use crate::check::{Check, Id, Outlook, Status};
use crate::pipe::PipeDirectory;
use crate::survey::Survey;
use crate::visible_devices;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
/// A fault or a replaced daemon is over within seconds, and the start should follow closely.
const EAGER_FOR: Duration = Duration::from_secs(20);
const LONGEST_EAGER_PAUSE: Duration = Duration::from_millis(400);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum MpsMode {
    Auto,
    Require,
    Off,
}

/// The host's daemon. Each gives `None` if there is none, if it is silent, or once it has gone.
pub trait Host {
    /// Asks, and waits briefly.
    fn admission(&self) -> impl Future<Output = Option<Admission>>;
    /// Waits for it to change its answer.
    fn next_admission(&self) -> impl Future<Output = Option<Admission>>;
}

#[derive(Clone)]
pub struct Gate {
    pub mode: MpsMode,
    /// `None` for the default, which a cordon does not use up.
    pub timeout: Option<Limit>,
    pub user: Option<User>,
    pub cell: Option<String>,
    /// From `AgentLibrary::variables`; empty if the agent could not be placed.
    pub agent_variables: Vec<(OsString, OsString)>,
}

#[derive(Default)]
pub struct Passed {
    /// Whether every client must be under MPS.
    pub mps_required: bool,
    /// Why clients will have no agent or no escrow, with the remedy.
    pub unprotected: Option<String>,
    /// The UVM device node that the probe had open.
    pub uvm_device: Option<PathBuf>,
    pub driver_library: Option<PathBuf>,
    /// A cell's pipe directory, as the host's daemon named it.
    pub cell_directory: Option<String>,
}

impl Gate {
    /// Dropping the future ends the probe.
    pub async fn pass(&self, host: &impl Host) -> Result<Passed, Failure> {
        if let Some(why) = self.why_no_mps() {
            info!("running without MPS: {why}; --mps require makes this an error");
            return Ok(Passed::default());
        }
        let limit = self.timeout.map_or(Some(DEFAULT_TIMEOUT), |limit| limit.0);
        let mut wait = Wait { started: Instant::now(), limit, pause: FIRST_PAUSE, reason: None };
        let mut attempts = Attempts::new(self.user, self.agent_variables.clone());
        let mut was_told_to_wait = false;
        let mut answer = host.admission().await;
        loop {
            let (cell_directory, has_room) = match answer {
                Some(Admission::Granted { directory, has_room, .. }) => (directory, has_room),
                Some(Admission::Refused { reason }) => {
                    let message = format!("the host's daemon refuses: {}", printable(&reason));
                    return Err(Failure::new(Exit::MpsUnavailable, message));
                }
                Some(Admission::Wait { ref reason } | Admission::Cordoned { ref reason }) => {
                    was_told_to_wait = true;
                    wait.note(Id::ControlDaemon.fail(
                        Outlook::MayPass,
                        printable(reason),
                        ASK_HOST,
                    ))?;
                    let next = host.next_admission();
                    if self.timeout.is_none() && matches!(answer, Some(Admission::Cordoned { .. }))
                    {
                        answer = next.await;
                        wait.started = Instant::now();
                    } else {
                        answer = wait.in_time(next).await?;
                    }
                    continue;
                }
                // A daemon that is being replaced has not changed its mind.
                None if was_told_to_wait || self.cell.is_some() => {
                    wait.note(self.without_daemon())?;
                    wait.pause().await;
                    answer = host.admission().await;
                    continue;
                }
                None => (None, false),
            };
            was_told_to_wait = false;
            if self.mode == MpsMode::Off {
                return Ok(Passed { cell_directory, ..Passed::default() });
            }
            let pipe = cell_directory
                .as_deref()
                .map_or_else(PipeDirectory::locate, PipeDirectory::of_cell);
            let survey = wait.in_time(attempts.survey(&pipe, has_room)).await??;
            match survey.failure() {
                None => return Ok(Passed { cell_directory, ..admit(survey) }),
                Some(check) => wait.note(check.clone())?,
            }
            wait.pause().await;
            answer = host.admission().await;
        }
    }

    fn why_no_mps(&self) -> Option<&'static str> {
        if self.mode != MpsMode::Auto || self.cell.is_some() {
            None
        } else if visible_devices::hides_all() {
            Some("CUDA_VISIBLE_DEVICES hides every GPU")
        } else if PipeDirectory::named_or_default().starts_with("/dev/null") {
            Some("CUDA_MPS_PIPE_DIRECTORY is /dev/null")
        } else if !PipeDirectory::is_asked_for() && !PipeDirectory::locate().captures_unasked() {
            Some("no CUDA_MPS_ variable is set and no default directory has a daemon")
        } else {
            None
        }
    }

    fn without_daemon(&self) -> Check {
        let pipe = PipeDirectory::locate();
        let silent = format!("`mps-shim daemon` does not answer in {:?}", pipe.path);
        let (detail, fix) = match &self.cell {
            Some(cell) => (
                format!("{silent}, and only it can give the cell {cell:?}"),
                "run a release of it that has cells on the host, or leave out --cell",
            ),
            None => (format!("{silent}, and had told this tenant to wait"), "start it again"),
        };
        pipe.removed().unwrap_or_else(|| Id::ControlDaemon.fail(Outlook::MayPass, detail, fix))
    }
}

const ASK_HOST: &str = "see `mps-shim ps` on the host, or wait longer with --start-timeout";

struct Wait {
    started: Instant,
    limit: Option<Duration>,
    pause: Duration,
    reason: Option<Check>,
}

impl Wait {
    fn left(&self) -> Duration {
        self.limit.map_or(Duration::MAX, |all| all.saturating_sub(self.started.elapsed()))
    }

    /// Fails unless there is hope, and time, to wait for this failure to pass.
    fn note(&mut self, check: Check) -> Result<(), Failure> {
        if check.is_final() {
            return Err(Failure::new(check.exit(), format!("cannot start under MPS: {check}")));
        }
        if self.left().is_zero() {
            return Err(self.gave_up(&check));
        }
        if self.reason.as_ref() != Some(&check) {
            info!(check = check.id.name(), "waiting for MPS: {}", check.detail);
            self.reason = Some(check);
        }
        Ok(())
    }

    /// The first attempt runs its course however short the timeout, for a diagnosis.
    async fn in_time<T>(&self, step: impl Future<Output = T>) -> Result<T, Failure> {
        match &self.reason {
            None => Ok(step.await),
            Some(check) => timeout(self.left(), step).await.map_err(|_| self.gave_up(check)),
        }
    }

    async fn pause(&mut self) {
        sleep(self.pause.mul_f64(0.5 + fastrand::f64() / 2.0).min(self.left())).await;
        let is_eager = self.started.elapsed() < EAGER_FOR;
        self.pause =
            (self.pause * 2).min(if is_eager { LONGEST_EAGER_PAUSE } else { LONGEST_PAUSE });
    }

    fn gave_up(&self, check: &Check) -> Failure {
        let waited = Brief(self.started.elapsed());
        Failure::new(check.exit(), format!("MPS is unavailable after {waited}: {check}"))
    }
}

fn admit(survey: Survey) -> Passed {
    let warnings = survey.checks.iter().filter(|check| check.status == Status::Warn);
    let (unprotected, others): (Vec<_>, Vec<_>) =
        warnings.partition(|check| [Id::Agent, Id::Escrow].contains(&check.id));
    others.iter().for_each(|check| warn!("{check}"));
    info!(
        gpus = survey.get(Id::VisibleDevices).detail,
        memory_limit = survey.get(Id::MemoryLimit).detail,
        "MPS is ready"
    );
    Passed {
        mps_required: true,
        unprotected: unprotected.first().map(ToString::to_string),
        uvm_device: survey.seen.uvm_descriptors.into_iter().next(),
        driver_library: survey.seen.library.and_then(|library| library.path).map(Into::into),
        cell_directory: None,
    }
}
