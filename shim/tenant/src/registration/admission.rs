//! Waits until the tenant may start. It asks the daemon, or reads its standing orders if it is absent.

use std::path::PathBuf;
use std::time::Duration;

use mps_shim_console::exit::{Exit, Failure};
use mps_shim_console::values::{Limit, printable};
use mps_shim_preflight::PipeDirectory;
use mps_shim_preflight::check::{Check, Id, Outlook};
use mps_shim_preflight::gate::{Grant, Host};
use mps_shim_preflight::wait::Wait;
use mps_shim_protocol::host::Admission;
use mps_shim_serve::orders;
use nix::errno::Errno;
use tokio::time::{Instant, timeout};

use super::connection::{Connection, DialError};
use super::standing::{self, Identity, PastAnswers, Ruling};
use super::{Phase, Registration};
use crate::messages;

/// A daemon has this long to answer before the log says so, however short the start timeout is.
const USUAL_SILENCE: Duration = Duration::from_secs(1);
/// How often the timeout and the standing orders are checked while the daemon does not answer.
const RECHECK: Duration = Duration::from_millis(250);
/// How long the start is delayed by a standing order that may be meant for this tenant. A
/// restarting daemon is back by then.
const LONGEST_DOUBT: Duration = Duration::from_secs(10);
const NEEDS_RESERVATION: &str = "only the daemon can reserve this tenant's memory budget";
const ASK_HOST: &str = "see `mps-shim ps` on the host, or wait longer with --start-timeout";
const START_DAEMON: &str = "start it on the host, or wait longer with --start-timeout";

impl Host for Registration {
    fn forget_grant(&self) {
        self.connection().inspect(|connection| connection.forget_final_answer());
    }

    async fn admission(&self, wait: &mut Wait) -> Result<Grant, Failure> {
        self.0.phase.replace(Phase::Starting);
        let mut silent_since = Instant::now();
        let grant = loop {
            let grant = match self.connect() {
                Ok(connection) => self.await_answer(&connection, &mut silent_since, wait).await?,
                Err(DialError::Busy) => {
                    self.note_silence(silent_since, wait)?;
                    wait.pause().await;
                    None
                }
                Err(error) => {
                    if let DialError::Unreachable(errno) = error {
                        self.warn_of_socket(errno);
                    }
                    let grant = self.follow_standing_orders(wait).await?;
                    silent_since = Instant::now();
                    grant
                }
            };
            if let Some(grant) = grant {
                break grant;
            }
        };
        wait.end_cordon();
        Ok(grant)
    }
}

impl Registration {
    /// Gets admission for a client that waits in `cuInit`, and returns the pipe directory that it
    /// is to use.
    pub async fn admit_client(&self, timeout: Option<Limit>) -> Result<PathBuf, Failure> {
        let _turn = self.0.asking.lock().await;
        loop {
            if let Some(granted) = self.granted() {
                return Ok(granted);
            }
            let _question = WithdrawUnlessAdmitted(self);
            self.forget_grant();
            let grant = self.admission(&mut Wait::new(timeout)).await?;
            self.running(grant.cell_directory);
        }
    }

    /// Decides on a client that has attached without waiting for admission. It is too late to
    /// queue, so only a standing order turns it away, and only if the tenant does not run here yet.
    /// `Err` has the reason.
    pub fn admit_unasked(&self) -> Result<(), String> {
        if self.running_notice().is_some() {
            return Ok(());
        }
        // The cordon in an old answer may have been lifted since.
        let past = PastAnswers { cordon: None, ..self.0.past.borrow().clone() };
        let identity = || Identity::of_this_process(&self.0.hello);
        match standing::rule(&orders::read(&self.0.directory), &past, None, identity) {
            Ruling::Start | Ruling::Doubtful(_) => {
                self.announce();
                Ok(())
            }
            Ruling::Refused(reason) | Ruling::Cordoned(reason) | Ruling::NeedsDaemon(reason) => {
                Err(format!(
                    "{}; it attached without waiting for admission, since it has no agent or the \
                     shim had stalled; see `mps-shim ps` on the host",
                    printable(&reason)
                ))
            }
        }
    }

    /// Waits for the daemon's grant. Returns `None`, after a pause, if the connection closes first,
    /// as it does when the daemon is full.
    async fn await_answer(
        &self,
        connection: &Connection,
        silent_since: &mut Instant,
        wait: &mut Wait,
    ) -> Result<Option<Grant>, Failure> {
        loop {
            let answer = connection.ask();
            if let Some(isolation) = answer.as_ref().and_then(|it| self.remember(it)) {
                messages::isolated(&isolation);
            }
            match &answer {
                Some(Admission::Granted { directory, has_room, terms, .. }) => {
                    return Ok(Some(Grant {
                        cell_directory: directory.clone(),
                        has_room: *has_room,
                        terms: terms.as_deref().cloned(),
                    }));
                }
                Some(Admission::Refused { reason, is_setting_wrong: true }) => {
                    return Err(Failure { exit: Exit::WrongSettings, ..refusal(reason) });
                }
                Some(Admission::Refused { reason, .. }) => return Err(refusal(reason)),
                Some(Admission::Wait { reason }) => wait.note(held_back_by_daemon(reason))?,
                Some(Admission::Cordoned { reason }) => {
                    wait.note_cordon(held_back_by_daemon(reason))?
                }
                None => self.note_silence(*silent_since, wait)?,
            }
            if connection.is_closed() {
                wait.pause().await;
                return Ok(None);
            } else if answer.is_some() {
                wait.in_time(connection.changed()).await?;
                *silent_since = Instant::now();
            } else {
                let _ = timeout(RECHECK, connection.changed()).await;
            }
        }
    }

    /// Records the answer. Returns the reason for the tenant's isolation, if that is new and should
    /// be logged.
    fn remember(&self, answer: &Admission) -> Option<String> {
        let mut past = self.0.past.borrow_mut();
        let before = past.isolation.clone();
        past.record(answer);
        past.isolation.clone().filter(|_| past.isolation != before)
    }

    fn note_silence(&self, since: Instant, wait: &mut Wait) -> Result<(), Failure> {
        if since.elapsed() < USUAL_SILENCE {
            return Ok(());
        }
        let silent = format!(
            "`mps-shim daemon` does not answer in {:?}: it is stopped, busy or full",
            self.0.directory
        );
        let orders = orders::read(&self.0.directory);
        match standing::cordon(&orders, &self.0.past.borrow()) {
            Some(cordon) => wait.note_cordon(held_back_by_daemon(&format!("{cordon}; {silent}"))),
            None => wait.note(Id::ControlDaemon.fail(Outlook::MayPass, silent, ASK_HOST)),
        }
    }

    /// Returns `None`, after a pause, if the standing orders say to wait.
    async fn follow_standing_orders(&self, wait: &mut Wait) -> Result<Option<Grant>, Failure> {
        let (orders, past) = (orders::read(&self.0.directory), self.0.past.borrow().clone());
        let identity = || Identity::of_this_process(&self.0.hello);
        match standing::rule(&orders, &past, self.0.hello.cell.as_deref(), identity) {
            Ruling::Start | Ruling::Doubtful(_) if self.needs_reservation(&orders) => {
                return self.await_daemon(NEEDS_RESERVATION, false, wait).await;
            }
            Ruling::Start => {}
            Ruling::Refused(reason) => return Err(refusal(&reason)),
            Ruling::Cordoned(reason) => return self.await_daemon(&reason, true, wait).await,
            Ruling::NeedsDaemon(reason) => return self.await_daemon(&reason, false, wait).await,
            Ruling::Doubtful(reason) => {
                if wait.delay_start(self.daemon_absent(&reason), LONGEST_DOUBT).await {
                    return Ok(None);
                }
            }
        }
        Ok(Some(Grant { cell_directory: past.cell_directory, has_room: false, terms: past.terms }))
    }

    /// Whether the tenant has a memory budget that no daemon has reserved yet. A reservation lasts
    /// as long as the shim does, and the next daemon knows of it.
    fn needs_reservation(&self, orders: &orders::Orders) -> bool {
        let has_budget = self.0.hello.share.budget_bytes.is_some()
            || orders.as_ref().is_ok_and(|it| it.has_default_budget);
        has_budget && self.terms().is_none() && PipeDirectory::belongs_to_daemon(&self.0.directory)
    }

    async fn await_daemon(
        &self,
        reason: &str,
        is_cordon: bool,
        wait: &mut Wait,
    ) -> Result<Option<Grant>, Failure> {
        let check = self.daemon_absent(reason);
        if is_cordon { wait.note_cordon(check) } else { wait.note(check) }?;
        wait.pause().await;
        Ok(None)
    }

    fn daemon_absent(&self, reason: &str) -> Check {
        let (directory, reason) = (&self.0.directory, printable(reason));
        let detail = format!("{reason}; `mps-shim daemon` does not answer in {directory:?}");
        let removed = PipeDirectory::at(directory.clone()).removed();
        removed.unwrap_or_else(|| Id::ControlDaemon.fail(Outlook::MayPass, detail, START_DAEMON))
    }

    fn warn_of_socket(&self, errno: Errno) {
        if !self.0.has_warned_of_socket.replace(true) {
            messages::daemon_unreachable(&self.0.directory, errno);
        }
    }
}

/// A client may die while it waits, and must then leave no request behind in the daemon's queue.
struct WithdrawUnlessAdmitted<'a>(&'a Registration);

impl Drop for WithdrawUnlessAdmitted<'_> {
    fn drop(&mut self) {
        if self.0.granted().is_none() {
            self.0.withdraw();
        }
    }
}

fn held_back_by_daemon(reason: &str) -> Check {
    Id::ControlDaemon.fail(Outlook::MayPass, printable(reason), ASK_HOST)
}

fn refusal(reason: &str) -> Failure {
    Failure::new(Exit::MpsUnavailable, format!("the host's daemon refuses: {}", printable(reason)))
}
