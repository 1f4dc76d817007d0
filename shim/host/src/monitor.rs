//! Keeps one control daemon running: starts it, checks it, and does what the watchdog decides.

use std::cell::RefCell;
use std::convert::Infallible;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use mps_shim_linux::procfs;
use mps_shim_mps::control::Control;
use mps_shim_mps::gpus::Card;
use mps_shim_mps::limits::Defaults;
use mps_shim_mps::log::Log;
use mps_shim_mps::process::{ControlDaemon, START_DEADLINE, StartError};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};
use tracing::{debug, error, info, warn};

use super::status::Status;
use super::watchdog::{Action, Check, Rules, State, Watchdog};
use super::{attach, directory};

/// A daemon that lives this long has its successor started without a pause.
const SETTLED: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const STOP_POLL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub struct Settings {
    pub rules: Rules,
    pub defaults: Defaults,
    pub multi_user: bool,
    pub check_interval: Duration,
    pub check_timeout: Duration,
    pub attach_timeout: Duration,
}

pub struct Monitor {
    pub(super) status: Rc<RefCell<Status>>,
    settings: Settings,
    slots: usize,
    control: Control,
    log: Rc<RefCell<Log>>,
    daemon: Option<ControlDaemon>,
}

impl Monitor {
    pub fn new(group: &[Card], directory: PathBuf, settings: Settings) -> Self {
        let gpus = group.iter().map(|card| card.uuid.clone()).collect();
        Self {
            status: Rc::new(RefCell::new(Status::new(gpus, directory.clone()))),
            settings,
            slots: group.iter().map(Card::client_slots).sum(),
            control: Control { directory, deadline: settings.check_timeout },
            log: Rc::default(),
            daemon: None,
        }
    }

    pub async fn start(&mut self) -> Result<(), StartError> {
        let pipes = &self.control.directory;
        directory::make(pipes).map_err(|cause| StartError::Directory(pipes.clone(), cause))?;
        directory::sweep(pipes);
        self.log = Rc::default();
        let (log, status) = (self.log.clone(), self.status.clone());
        let gpus = status.borrow().gpus.clone();
        let on_line = move |line: &str| {
            debug!(gpu = status.borrow().gpu(), line, "the control daemon's log");
            if let Some(pid) = log.borrow_mut().read(line) {
                status.borrow_mut().blame(pid);
            }
        };
        let daemon = ControlDaemon::spawn(pipes, &gpus, self.settings.multi_user, on_line)?;
        self.status.borrow_mut().pid = Some(daemon.pid().as_raw());
        let patient = Control { deadline: START_DEADLINE, ..self.control.clone() };
        self.daemon.insert(daemon).answers(&patient).await?;
        self.settings.defaults.apply(&patient, gpus.len()).await?;
        self.status.borrow_mut().enter(State::Ready, None);
        Ok(())
    }

    /// Follows a `start` that succeeded.
    pub async fn keep(&mut self) -> Infallible {
        let mut pause = Duration::ZERO;
        loop {
            let born = Instant::now();
            self.watch().await;
            {
                let status = &mut *self.status.borrow_mut();
                let reason = status.state.to_string();
                *status.replacements.entry(reason).or_default() += 1;
                warn!(gpu = status.gpu(), pid = status.pid, "replacing the control daemon");
            }
            if born.elapsed() >= SETTLED {
                pause = Duration::ZERO;
            }
            loop {
                self.end().await;
                sleep(pause).await;
                pause = (pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
                match self.start().await {
                    Ok(()) => break,
                    Err(error) => {
                        self.status.borrow_mut().enter(State::Dead, Some(error.to_string()))
                    }
                }
            }
        }
    }

    /// Returns when the daemon is to be replaced.
    async fn watch(&self) {
        let Some(daemon) = &self.daemon else { return };
        tokio::select! {
            how = daemon.ended() => self.status.borrow_mut().enter(State::Dead, Some(how)),
            () = self.check_until_stuck() => {}
        }
    }

    async fn check_until_stuck(&self) {
        let Settings { rules, multi_user, check_interval, attach_timeout, .. } = self.settings;
        let mut watchdog = Watchdog::new(rules, self.slots);
        // A trial runs beside the checks, so that one that hangs does not delay them.
        let (mut trial, mut hung) = (JoinSet::<attach::Trial>::new(), None);
        let mut ticks = interval(check_interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let answer =
                self.control.servers().await.map_err(|error| self.log.borrow().explain(&error));
            if let Ok(servers) = &answer {
                self.status.borrow_mut().list(servers);
            }
            let attach = trial.try_join_next().and_then(Result::ok).and_then(|ended| {
                hung = ended.hung;
                ended.attach
            });
            let news = self.log.borrow_mut().take_news();
            let check = Check { answer, attach, news, occupied: self.is_occupied() };
            let finding = watchdog.judge(check, Instant::now());
            self.status.borrow_mut().faults += finding.new_faults;
            self.status.borrow_mut().enter(finding.state, finding.detail);
            match finding.action {
                Some(Action::Replace) => return,
                Some(Action::Evict(clients)) => clients.into_iter().for_each(|pid| self.evict(pid)),
                Some(Action::TryAttach) if trial.is_empty() => {
                    let has_server = !self.status.borrow().servers.is_empty();
                    let uid = self.log.borrow().server_uid.filter(|_| has_server);
                    if let Some(probe) = attach::probe(&self.control.directory, multi_user, uid) {
                        trial.spawn_local(attach::trial(probe, hung.take(), attach_timeout));
                    }
                }
                Some(Action::TryAttach) | None => {}
            }
        }
    }

    fn is_occupied(&self) -> bool {
        self.log.borrow_mut().is_occupied(&self.status.borrow().clients(), procfs::is_running)
    }

    fn evict(&self, pid: i32) {
        // To `kill`, the pid of a client outside this namespace would mean our own process group.
        if pid <= 0 || !procfs::is_running(pid) {
            return;
        }
        let status = &mut *self.status.borrow_mut();
        let (gpu, command) = (status.gpu(), procfs::name(pid));
        match kill(Pid::from_raw(pid), Signal::SIGKILL) {
            Ok(()) => {
                warn!(gpu, pid, command, "killed a client that held the server in FAULT");
                status.evictions += 1;
            }
            Err(cause) => {
                warn!(gpu, pid, command, %cause, "cannot kill a client that holds the server in FAULT; the daemon needs CAP_KILL")
            }
        }
    }

    /// Waits up to `patience` for the clients to leave, and ends the daemon.
    pub async fn retire(&mut self, patience: Duration) {
        let gpu = self.status.borrow().gpu().to_owned();
        if let Some(daemon) = &self.daemon {
            let vacated = async {
                loop {
                    if let Ok(servers) = self.control.servers().await {
                        self.status.borrow_mut().list(&servers);
                    }
                    if !self.is_occupied() {
                        return;
                    }
                    sleep(STOP_POLL).await;
                }
            };
            let over = async {
                tokio::select! { () = vacated => {}, _ = daemon.ended() => {} }
            };
            if timeout(patience, over).await.is_err() && self.is_occupied() {
                let clients = self.status.borrow().clients();
                warn!(
                    gpu,
                    ?clients,
                    "clients are still attached at the stop timeout, and lose their server"
                );
            }
        }
        self.end().await;
        info!(gpu, "the control daemon has stopped");
    }

    async fn end(&mut self) {
        if let Some(daemon) = &self.daemon
            && !daemon.end().await
        {
            error!(
                gpu = self.status.borrow().gpu(),
                "an MPS server outlives SIGKILL; see the kernel log"
            );
        }
        self.daemon = None;
        directory::sweep(&self.control.directory);
        let status = &mut *self.status.borrow_mut();
        status.pid = None;
        status.servers.clear();
        status.faults += self.log.borrow_mut().take_news().faults;
    }
}
