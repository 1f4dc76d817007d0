//! One round of all the checks: what `doctor` prints, and what the gate decides on.

use std::time::Duration;

use mps_shim_mps::greeting::{Greeting, greet};
use nix::unistd::geteuid;
use strum::IntoEnumIterator;

use super::check::{Check, Id, worst};
use super::probe::{Attempt, CannotProbe, End, Probe};
use super::progress::{Progress, Step};
use super::{
    PipeDirectory, diagnosis, driver, memory_limit, protection, server, thread_percentage,
};

const GREETING_PATIENCE: Duration = Duration::from_secs(1);

pub struct Survey {
    /// One for each [`Id`], in order.
    pub checks: Vec<Check>,
    pub seen: Progress,
}

impl Survey {
    pub(super) fn of(only: Check) -> Self {
        let skipped = Id::iter().map(|id| id.skip("a failed check is in the way"));
        let mut survey = Self { checks: skipped.collect(), seen: Progress::default() };
        survey.record([only]);
        survey
    }

    /// The checks that need no driver and no connection.
    pub fn at_a_glance(pipe: &PipeDirectory) -> Self {
        let mut survey = Self::of(pipe.inspect());
        survey.record([memory_limit::check(&[]), thread_percentage::check(&[])]);
        survey
    }

    /// `attempt` is what came of `probe`, which may be run again to narrow a failure down.
    pub async fn complete(
        mut self,
        pipe: &PipeDirectory,
        probe: &Probe,
        patience: Duration,
        attempt: Attempt,
    ) -> Result<Self, CannotProbe> {
        let gpus = &attempt.seen.gpus;
        self.record(driver::check(&attempt.seen));
        self.record([pipe.check_default(), thread_percentage::check(gpus)]);
        if attempt.seen.step > Step::Init {
            self.record(protection::check(&attempt.seen));
        }

        let refusal = match &attempt.end {
            End::Refused(error) => diagnosis::turned_away(error),
            _ => None,
        };
        let is_proven =
            matches!(attempt.end, End::Attached) && attempt.seen.under_mps() == Some(true);
        // The control daemon is not contacted if the probe has already shown that it answers.
        if is_proven || refusal.is_some() {
            self.record([Id::ControlDaemon.pass("it answered the probe")]);
            match refusal {
                Some(check) => self.record([check]),
                None => self.record_attached(&attempt.seen),
            }
        } else {
            self.diagnose(pipe, probe, patience, &attempt).await?;
        }
        Ok(Self { seen: attempt.seen, ..self })
    }

    pub fn failure(&self) -> Option<&Check> {
        worst(&self.checks)
    }

    pub fn get(&self, id: Id) -> &Check {
        &self.checks[id as usize]
    }

    async fn diagnose(
        &mut self,
        pipe: &PipeDirectory,
        probe: &Probe,
        patience: Duration,
        Attempt { end, seen }: &Attempt,
    ) -> Result<(), CannotProbe> {
        let uid = probe.user.map_or_else(geteuid, |user| user.uid);
        if seen.denied {
            self.record([pipe.denied(uid)]);
        }
        let mut daemon = None;
        if !self.get(Id::PipeDirectory).failed() {
            let greeting = greet(&pipe.path, GREETING_PATIENCE).await;
            self.record(pipe.judge(greeting));
            if let Greeting::Answered(found) = greeting {
                daemon = Some(found);
            }
        }
        match (end, daemon) {
            _ if self.get(Id::Driver).failed() => {}
            (End::OutsideMps, _) | (End::Attached, None) => {
                self.record([diagnosis::outside_mps(daemon.is_some())]);
            }
            (_, None) => {}
            (End::Attached, Some(_)) => self.record_attached(seen),
            (End::Hung, Some(daemon)) => self.record([server::explain_hang(seen, daemon, uid)]),
            (End::Crashed { status, last_words }, Some(daemon)) => {
                self.record([server::explain_crash(seen, daemon, *status, last_words)]);
            }
            (End::Refused(error), Some(_)) => {
                self.record([diagnosis::refused(probe, patience, seen, error).await?]);
            }
        }
        Ok(())
    }

    fn record_attached(&mut self, seen: &Progress) {
        self.record([memory_limit::check(&seen.gpus)]);
        self.record(diagnosis::attached(seen));
    }

    /// A later finding replaces an earlier one, unless that was a failure.
    pub fn record(&mut self, checks: impl IntoIterator<Item = Check>) {
        for check in checks {
            let place = &mut self.checks[check.id as usize];
            if !place.failed() {
                *place = check;
            }
        }
    }
}
