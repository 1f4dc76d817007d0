//! Holds the workload back until MPS is proven to work.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use mps_shim_console::exit::Failure;
use mps_shim_console::values::Brief;
use mps_shim_linux::User;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::PipeDirectory;
use super::check::{Check, Id, Outlook, Status, worst};
use super::pipe::SocketIdentity;
use super::probe::{CannotProbe, End, Probe, Running};
use super::survey::Survey;

/// How long a step of the probe may take before the cause is sought. It doubles each time.
const FIRST_PATIENCE: Duration = Duration::from_secs(2);
const MOST_PATIENCE: Duration = Duration::from_secs(16);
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

#[derive(Clone)]
pub struct Gate {
    pub mode: MpsMode,
    /// `None` waits for ever.
    pub timeout: Option<Duration>,
    pub user: Option<User>,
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
}

/// The socket that a probe called, and that probe, which has not ended.
type Hung = Option<(SocketIdentity, Running)>;

impl Gate {
    /// Dropping the future ends the probe.
    pub async fn pass(&self) -> Result<Passed, Failure> {
        if self.mode == MpsMode::Off {
            return Ok(Passed::default());
        }
        if self.mode == MpsMode::Auto
            && !PipeDirectory::is_asked_for()
            && !PipeDirectory::locate().captures_unasked()
        {
            info!(
                "running without MPS: no CUDA_MPS_ variable is set and no default directory has a \
                 daemon; --mps require makes this an error"
            );
            return Ok(Passed::default());
        }
        self.wait().await.map(admit)
    }

    async fn wait(&self) -> Result<Survey, Failure> {
        let started = Instant::now();
        let left =
            || self.timeout.map_or(Duration::MAX, |all| all.saturating_sub(started.elapsed()));
        let (mut patience, mut pause) = (FIRST_PATIENCE, FIRST_PAUSE);
        let mut awaited: Option<Check> = None;
        let mut hung = None;
        loop {
            let began = Instant::now();
            let survey = match &awaited {
                // The first attempt runs its course however short the timeout, for a diagnosis.
                None => self.attempt(&mut hung, patience).await?,
                Some(check) => match timeout(left(), self.attempt(&mut hung, patience)).await {
                    Ok(survey) => survey?,
                    Err(_) => return Err(gave_up(check, started)),
                },
            };
            let Some(check) = worst(&survey.checks) else { return Ok(survey) };
            if is_final(check) {
                return Err(Failure::new(check.exit(), format!("cannot start under MPS: {check}")));
            }
            if left().is_zero() {
                return Err(gave_up(check, started));
            }
            if awaited.as_ref() != Some(check) {
                info!(check = check.id.name(), "waiting for MPS: {}", check.detail);
                awaited = Some(check.clone());
            }
            if began.elapsed() >= patience {
                patience = MOST_PATIENCE.min(patience * 2);
            }
            sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0).min(left())).await;
            let is_eager = started.elapsed() < EAGER_FOR;
            pause = (pause * 2).min(if is_eager { LONGEST_EAGER_PAUSE } else { LONGEST_PAUSE });
        }
    }

    /// A daemon that comes or goes in mid-survey can make good settings look wrong, so a final
    /// verdict has to be reached twice.
    async fn attempt(&self, hung: &mut Hung, patience: Duration) -> Result<Survey, CannotProbe> {
        let survey = self.survey(hung, patience).await?;
        if worst(&survey.checks).is_some_and(is_final) {
            return self.survey(hung, patience).await;
        }
        Ok(survey)
    }

    async fn survey(&self, hung: &mut Hung, patience: Duration) -> Result<Survey, CannotProbe> {
        let variables = self.agent_variables.clone();
        let probe = Probe { user: self.user, variables, ..Probe::default() };
        let pipe = PipeDirectory::locate();
        let glance = Survey::at_a_glance(&pipe);
        if worst(&glance.checks).is_some() {
            return Ok(glance);
        }
        let (socket, mut running) = match hung.take() {
            Some(earlier) => earlier,
            None => (pipe.socket_identity(), probe.start()?),
        };
        let complete = async {
            let attempt = running.outcome(patience).await?;
            let is_hung = matches!(attempt.end, End::Hung);
            let survey = glance.complete(&pipe, &probe, patience, attempt).await;
            *hung = is_hung.then_some((socket, running));
            survey
        };
        // A probe that waits on the old daemon would never notice the new one.
        tokio::select! {
            biased;
            check = pipe.replaced(socket) => Ok(Survey::of(check)),
            survey = complete => survey,
        }
    }
}

fn is_final(check: &Check) -> bool {
    check.status != Status::Fail(Outlook::MayPass)
}

fn gave_up(check: &Check, started: Instant) -> Failure {
    let waited = Brief(started.elapsed());
    Failure::new(check.exit(), format!("MPS is unavailable after {waited}: {check}"))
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
    }
}
