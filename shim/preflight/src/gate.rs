//! Holds the workload back until the host's daemon admits it, and MPS is proven to work.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use mps_shim_console::exit::Failure;
use mps_shim_console::values::Limit;
use mps_shim_linux::User;
use mps_shim_protocol::share::Terms;
use tokio::time::Instant;
use tracing::{info, warn};

use crate::attempt::Attempts;
use crate::check::{Id, Status};
use crate::pipe::PipeDirectory;
use crate::progress::SeenGpu;
use crate::survey::Survey;
use crate::wait::Wait;
use crate::{memory_limit, visible_devices};

/// A survey that is older than this no longer proves that MPS works.
const SURVEY_LIFETIME: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum MpsMode {
    Auto,
    Require,
    Off,
}

/// The host's daemon, or the orders that it has left. Where there is neither, all are admitted.
pub trait Host {
    /// Waits until the tenant may start. A grant holds for as long as the connection that brought
    /// it; without one, each call decides afresh.
    fn admission(&self, wait: &mut Wait) -> impl Future<Output = Result<Grant, Failure>>;
    /// Makes the next call ask the daemon again.
    fn forget_grant(&self);
}

pub struct Grant {
    /// A cell's pipe directory, relative to the GPU's.
    pub cell_directory: Option<String>,
    /// The daemon vouches for a place on the server, so the probe need not make a context.
    pub has_room: bool,
    /// `None` unless a daemon that gives out shares has admitted the tenant.
    pub terms: Option<Terms>,
}

#[derive(Clone)]
pub struct Gate {
    pub mode: MpsMode,
    /// `None` for the default timeout, which does not run during a cordon.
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
    /// The GPUs that the probe saw.
    pub gpus: Vec<SeenGpu>,
    /// `None` for a tenant that runs without MPS, and so has asked nobody.
    pub grant: Option<Grant>,
}

impl Gate {
    /// Dropping the future ends the probe.
    pub async fn pass(&self, host: &impl Host) -> Result<Passed, Failure> {
        if let Some(why) = self.why_no_mps() {
            info!("running without MPS: {why}; --mps require makes this an error");
            return Ok(Passed::default());
        }
        let mut wait = Wait::new(self.timeout);
        let mut attempts = Attempts::new(self.user, self.agent_variables.clone());
        host.forget_grant();
        let mut grant = host.admission(&mut wait).await?;
        if self.mode == MpsMode::Off {
            return Ok(Passed { grant: Some(grant), ..Passed::default() });
        }
        loop {
            let cell = grant.cell_directory;
            let pipe =
                PipeDirectory::granted(cell.as_deref()).unwrap_or_else(PipeDirectory::locate);
            let survey = wait.in_time(attempts.survey(&pipe, grant.has_room)).await??;
            let surveyed = Instant::now();
            if let Some(check) = survey.failure() {
                wait.note(check.clone())?;
                wait.pause().await;
                host.forget_grant();
            }
            // Admission is checked again even after a success, since a daemon may have come or gone
            // while the probe ran.
            grant = host.admission(&mut wait).await?;
            let is_current = grant.cell_directory == cell && surveyed.elapsed() < SURVEY_LIFETIME;
            if survey.failure().is_none() && is_current {
                return Ok(passed(survey, grant));
            }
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
}

fn passed(survey: Survey, grant: Grant) -> Passed {
    let warnings = survey.checks.iter().filter(|check| check.status == Status::Warn);
    let (unprotected, others): (Vec<_>, Vec<_>) =
        warnings.partition(|check| [Id::Agent, Id::Escrow].contains(&check.id));
    others.iter().for_each(|check| warn!("{check}"));
    let memory_limit = (grant.terms.as_ref().and_then(memory_limit::set_by_daemon))
        .unwrap_or_else(|| survey.get(Id::MemoryLimit).detail.clone());
    info!(gpus = survey.get(Id::VisibleDevices).detail, memory_limit, "MPS is ready");
    Passed {
        mps_required: true,
        unprotected: unprotected.first().map(ToString::to_string),
        uvm_device: survey.seen.uvm_descriptors.into_iter().next(),
        driver_library: survey.seen.library.and_then(|library| library.path).map(Into::into),
        gpus: survey.seen.gpus,
        grant: Some(grant),
    }
}
