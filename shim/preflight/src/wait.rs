//! The clock and the log of one wait for MPS: what it waits for, and when it gives up.

use std::time::Duration;

use mps_shim_console::exit::Failure;
use mps_shim_console::values::{Brief, Limit};
use tokio::time::{Instant, sleep, timeout};
use tracing::info;

use crate::check::Check;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
/// A fault or a replaced daemon is over within seconds, and the start should follow closely.
const EAGER_FOR: Duration = Duration::from_secs(20);
const LONGEST_EAGER_PAUSE: Duration = Duration::from_millis(400);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub struct Wait {
    started: Instant,
    /// `None` for the default timeout, which does not run during a cordon.
    timeout: Option<Limit>,
    is_cordoned: bool,
    pause: Duration,
    /// The reason for waiting that was last logged.
    reason: Option<Check>,
    delay: Delay,
}

/// The state of `delay_start`, the only wait that ends in a start and not in a failure when its
/// time is up.
enum Delay {
    NotBegun,
    Until(Instant),
    Over,
}

impl Wait {
    pub fn new(timeout: Option<Limit>) -> Self {
        Self {
            started: Instant::now(),
            timeout,
            is_cordoned: false,
            pause: FIRST_PAUSE,
            reason: None,
            delay: Delay::NotBegun,
        }
    }

    /// Logs a new reason to wait. Fails if waiting cannot help, or if the time is up.
    pub fn note(&mut self, check: Check) -> Result<(), Failure> {
        self.end_cordon();
        self.wait_for(check)
    }

    /// As [`Self::note`], but the default timeout does not run.
    pub fn note_cordon(&mut self, check: Check) -> Result<(), Failure> {
        self.is_cordoned = true;
        self.wait_for(check)
    }

    /// The default timeout begins anew after a cordon.
    pub fn end_cordon(&mut self) {
        if std::mem::take(&mut self.is_cordoned) && self.timeout.is_none() {
            (self.started, self.pause) = (Instant::now(), FIRST_PAUSE);
        }
    }

    /// Pauses once and gives true, until `longest` has passed since the first call or the timeout
    /// is up. From then on it gives false, and the start should go ahead.
    pub async fn delay_start(&mut self, check: Check, longest: Duration) -> bool {
        self.end_cordon();
        let until = match self.delay {
            Delay::NotBegun => Instant::now() + longest.min(self.left()),
            Delay::Until(until) => until,
            Delay::Over => return false,
        };
        let left = until.saturating_duration_since(Instant::now());
        if left.is_zero() {
            // With no reason, the next attempt runs its course even if the timeout has passed.
            (self.delay, self.reason) = (Delay::Over, None);
            return false;
        }
        self.delay = Delay::Until(until);
        self.log(check);
        let _ = timeout(left, self.pause()).await;
        true
    }

    /// Bounds a step by the timeout. The first attempt runs its course anyway, for a diagnosis.
    pub async fn in_time<T>(&self, step: impl Future<Output = T>) -> Result<T, Failure> {
        match &self.reason {
            None => Ok(step.await),
            Some(check) => timeout(self.left(), step).await.map_err(|_| self.gave_up(check)),
        }
    }

    /// Each pause is longer than the last, and uneven, so that waiting tenants fall out of step.
    pub async fn pause(&mut self) {
        let pause = self.pause.mul_f64(0.5 + fastrand::f64() / 2.0);
        sleep(pause.min(self.left()).max(SHORTEST_PAUSE)).await;
        let is_eager = self.started.elapsed() < EAGER_FOR;
        self.pause =
            (self.pause * 2).min(if is_eager { LONGEST_EAGER_PAUSE } else { LONGEST_PAUSE });
    }

    fn left(&self) -> Duration {
        let default = (!self.is_cordoned).then_some(DEFAULT_TIMEOUT);
        let limit = self.timeout.map_or(default, |limit| limit.0);
        limit.map_or(Duration::MAX, |all| all.saturating_sub(self.started.elapsed()))
    }

    fn wait_for(&mut self, check: Check) -> Result<(), Failure> {
        if check.is_final() {
            return Err(Failure::new(check.exit(), format!("cannot start under MPS: {check}")));
        }
        if self.left().is_zero() {
            return Err(self.gave_up(&check));
        }
        self.log(check);
        Ok(())
    }

    fn log(&mut self, check: Check) {
        if self.reason.as_ref() != Some(&check) {
            info!(check = check.id.name(), "waiting for MPS: {}", check.detail);
            self.reason = Some(check);
        }
    }

    fn gave_up(&self, check: &Check) -> Failure {
        let waited = Brief(self.started.elapsed());
        Failure::new(check.exit(), format!("MPS is unavailable after {waited}: {check}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::{Id, Outlook};

    fn timed_out(timeout: Option<Limit>) -> Wait {
        let mut wait = Wait::new(timeout);
        wait.started -= DEFAULT_TIMEOUT;
        wait
    }

    #[test]
    fn a_cordon_uses_up_a_chosen_timeout_but_not_the_default() {
        let check = || Id::ControlDaemon.fail(Outlook::MayPass, "", "");
        assert!(timed_out(None).note(check()).is_err());
        assert!(timed_out(Some(Limit(Some(DEFAULT_TIMEOUT)))).note_cordon(check()).is_err());
        let mut wait = timed_out(None);
        assert!(wait.note_cordon(check()).is_ok() && wait.note(check()).is_ok());
    }
}
