//! The gate's surveys, one after another. A probe that hangs in one is waited for in the next.

use std::ffi::OsString;
use std::time::{Duration, Instant};

use mps_shim_linux::User;

use crate::check::Check;
use crate::memory_limit;
use crate::pipe::{PipeDirectory, SocketIdentity};
use crate::probe::{CannotProbe, End, Probe, Running, dropped_probes_ended};
use crate::survey::Survey;

const FIRST_PATIENCE: Duration = Duration::from_secs(2);
const MOST_PATIENCE: Duration = Duration::from_secs(16);

pub struct Attempts {
    probe: Probe,
    /// How long a step of the probe may take before the cause is sought. It doubles each time.
    patience: Duration,
    /// A probe that hung and is still running, with the control socket that it connected to.
    hung: Option<(SocketIdentity, Running)>,
}

impl Attempts {
    pub fn new(user: Option<User>, variables: Vec<(OsString, OsString)>) -> Self {
        let probe = Probe { user, variables, ..Probe::default() };
        Self { probe, patience: FIRST_PATIENCE, hung: None }
    }

    /// Creating a context delays every other tenant's, so the probe creates one only if the daemon
    /// has not vouched for room, or if the memory limit needs the test.
    pub async fn survey(
        &mut self,
        pipe: &PipeDirectory,
        has_room: bool,
    ) -> Result<Survey, CannotProbe> {
        let mut probe = self.probe.clone();
        probe.init_only = has_room && !memory_limit::needs_a_context();
        probe.variables.extend(pipe.variable());
        let began = Instant::now();
        let mut survey = self.survey_once(pipe, &probe).await?;
        // A daemon that comes or goes in mid-survey can make good settings look wrong.
        if survey.failure().is_some_and(Check::is_final) {
            survey = self.survey_once(pipe, &probe).await?;
        }
        if began.elapsed() >= self.patience {
            self.patience = MOST_PATIENCE.min(self.patience * 2);
        }
        // An earlier probe would take the workload's slot, and pass for a client with no agent.
        if survey.failure().is_none() {
            dropped_probes_ended().await;
        }
        Ok(survey)
    }

    async fn survey_once(
        &mut self,
        pipe: &PipeDirectory,
        probe: &Probe,
    ) -> Result<Survey, CannotProbe> {
        let glance = Survey::at_a_glance(pipe);
        if glance.failure().is_some() {
            return Ok(glance);
        }
        let (socket, mut running) = match self.hung.take() {
            Some(earlier) => earlier,
            None => (pipe.socket_identity(), probe.start()?),
        };
        let complete = async {
            let attempt = running.outcome(self.patience).await?;
            let is_hung = matches!(attempt.end, End::Hung);
            let survey = glance.complete(pipe, probe, self.patience, attempt).await;
            self.hung = is_hung.then_some((socket, running));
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
