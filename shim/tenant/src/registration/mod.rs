//! The tenant's registration with the host's daemon in one pipe directory. It outlasts each
//! connection, and tells the next daemon what the last one knew.

mod admission;
mod connection;
mod reports;
mod standing;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::rc::{self, Rc};
use std::sync::Weak;
use std::time::Duration;

use mps_shim_console::values::printable;
use mps_shim_linux::process::Process;
use mps_shim_policy::Event;
use mps_shim_preflight::PipeDirectory;
use mps_shim_protocol::host::{Blame, ClientLimit, DaemonLimit, Directive, Hello, Notice};
use mps_shim_protocol::share::Terms;
use nix::unistd::Pid;
use tokio::sync::Mutex;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep};

use self::connection::{Connection, DialError};
use self::standing::PastAnswers;
use crate::input::{Input, Inputs};
use crate::messages;

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// The longest pause between two attempts to reach a daemon, for a shim that has no client.
const LONGEST_IDLE_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Registration(Rc<Shared>);

struct Shared {
    directory: PathBuf,
    hello: Hello,
    inputs: Inputs,
    connection: RefCell<Option<Rc<Connection>>>,
    phase: RefCell<Phase>,
    past: RefCell<PastAnswers>,
    clients: RefCell<BTreeMap<Pid, Client>>,
    /// Locked by the client that asks for admission. The other clients wait, and then find it
    /// granted.
    asking: Mutex<()>,
    is_introducing: Cell<bool>,
    redialer: Cell<Option<JoinHandle<()>>>,
    has_warned_of_socket: Cell<bool>,
    /// The cause of the stop that is under way, for a daemon that comes during it.
    stop_cause: RefCell<Option<String>>,
}

#[derive(Clone, PartialEq)]
enum Phase {
    /// The tenant neither uses this GPU nor waits for it, and keeps no connection.
    Idle,
    /// The tenant waits for admission. Only the task that waits may connect, so that it sees every
    /// answer.
    Starting,
    /// The tenant may run here. The string names its cell's directory, and `None` the common
    /// server.
    Admitted(Option<String>),
    /// A client attached without waiting for admission. The daemon is told that the tenant runs
    /// here, so that it can stop it.
    Unannounced,
}

struct Client {
    process: rc::Weak<Process>,
    uvm: Weak<[OwnedFd]>,
    is_introduced: bool,
    /// The daemon on the current connection has confirmed that it has the client's descriptors.
    is_covered: bool,
    is_stuck: bool,
    limit: Option<ClientLimit>,
    daemon_limit: Option<DaemonLimit>,
}

impl Client {
    fn is_held(&self) -> bool {
        self.uvm.strong_count() > 0
    }
}

impl Registration {
    pub fn new(directory: PathBuf, hello: Hello, inputs: Inputs) -> Self {
        Self(Rc::new(Shared {
            directory,
            hello,
            inputs,
            connection: RefCell::default(),
            phase: Phase::Idle.into(),
            past: RefCell::default(),
            clients: RefCell::default(),
            asking: Mutex::default(),
            is_introducing: Cell::default(),
            redialer: Cell::default(),
            has_warned_of_socket: Cell::default(),
            stop_cause: RefCell::default(),
        }))
    }

    pub fn directory(&self) -> &Path {
        &self.0.directory
    }

    /// The pipe directory that the tenant's clients must use, once the tenant has been admitted.
    pub fn granted(&self) -> Option<PathBuf> {
        match &*self.0.phase.borrow() {
            Phase::Admitted(Some(cell)) => Some(self.0.directory.join(cell)),
            Phase::Admitted(None) => Some(self.0.directory.clone()),
            _ => None,
        }
    }

    pub fn terms(&self) -> Option<Terms> {
        self.0.past.borrow().terms.clone()
    }

    /// The workload has been admitted, and starts now.
    pub fn running(&self, cell: Option<String>) {
        self.0.phase.replace(Phase::Admitted(cell.clone()));
        self.send(&Notice::Running { directory: cell });
        self.await_next_daemon();
    }

    /// Gives up the tenant's admission, or its place in the queue.
    pub fn withdraw(&self) {
        self.0.phase.replace(Phase::Idle);
        self.0.past.borrow_mut().terms = None;
        self.send(&Notice::Withdrawn);
        self.0.connection.take().inspect(|connection| connection.hang_up());
    }

    pub fn attached(&self, pid: Pid, process: rc::Weak<Process>, uvm: Weak<[OwnedFd]>) {
        let client = Client {
            process,
            uvm,
            is_introduced: false,
            is_covered: false,
            is_stuck: false,
            limit: None,
            daemon_limit: None,
        };
        self.0.clients.borrow_mut().insert(pid, client);
        self.announce();
        self.introduce_clients();
    }

    /// Tells the daemon that the tenant runs here, even if it was never admitted.
    fn announce(&self) {
        if *self.0.phase.borrow() == Phase::Idle {
            self.0.phase.replace(Phase::Unannounced);
        }
        // The directory may have shown no sign of a daemon when the workload started.
        if self.running_notice().is_some() && self.connect().is_err() {
            self.await_next_daemon();
        }
    }

    pub fn is_covered(&self, pid: Pid) -> bool {
        self.connection().is_some()
            && self.0.clients.borrow().get(&pid).is_some_and(|it| it.is_covered)
    }

    fn running_notice(&self) -> Option<Notice> {
        match &*self.0.phase.borrow() {
            Phase::Idle | Phase::Starting => None,
            Phase::Admitted(cell) => Some(Notice::Running { directory: cell.clone() }),
            Phase::Unannounced => Some(Notice::Running { directory: None }),
        }
    }

    fn connection(&self) -> Option<Rc<Connection>> {
        self.0.connection.borrow().clone()
    }

    /// Returns the current connection, or else makes a new one.
    fn connect(&self) -> Result<Rc<Connection>, DialError> {
        if let Some(connection) = self.connection() {
            return Ok(connection);
        }
        let connection = Rc::new(Connection::dial(&self.0.directory)?);
        let stopping = self.0.stop_cause.borrow().clone().map(|cause| Notice::Stopping { cause });
        let mut greeting = [Notice::Hello(self.0.hello.clone())]
            .into_iter()
            .chain(self.running_notice())
            .chain(stopping);
        if !greeting.all(|notice| connection.send(&notice, &[])) {
            return Err(DialError::Busy);
        }
        self.0.connection.replace(Some(connection.clone()));
        for client in self.0.clients.borrow_mut().values_mut() {
            (client.is_introduced, client.is_covered) = (false, false);
        }
        self.introduce_clients();
        spawn_local(self.clone().listen(connection.clone()));
        Ok(connection)
    }

    async fn listen(self, connection: Rc<Connection>) {
        connection.listen(|directive| self.obey(directive)).await;
        let lost = self.0.connection.borrow_mut().take_if(|it| Rc::ptr_eq(it, &connection));
        if lost.is_some() {
            tracing::debug!("lost the link to the host's daemon");
            self.redial();
        }
    }

    /// Starts trying to reconnect if there is no connection. Under a control daemon that is not
    /// ours nothing is tried, so that the shim stays asleep.
    fn await_next_daemon(&self) {
        let has_met_one = self.0.past.borrow().has_any;
        if self.connection().is_none()
            && (has_met_one || PipeDirectory::belongs_to_daemon(&self.0.directory))
        {
            self.redial();
        }
    }

    /// Looks for a daemon until there is one. Each call begins again with the shortest pause.
    fn redial(&self) {
        let (this, began) = (self.clone(), Instant::now());
        let redialer = spawn_local(async move {
            loop {
                let has_clients = this.0.clients.borrow().values().any(Client::is_held);
                sleep(redial_pause(began.elapsed(), has_clients)).await;
                if this.running_notice().is_none() || this.connect().is_ok() {
                    break;
                }
            }
        });
        self.0.redialer.replace(Some(redialer)).inspect(JoinHandle::abort);
    }

    fn obey(&self, directive: Directive) {
        messages::from_daemon(&directive);
        let event = match directive {
            Directive::Stop { reason } => Event::StopDirective(printable(&reason)),
            Directive::Blame(Blame::Tenant(_)) | Directive::ServerEnding { .. } => Event::Innocent,
            Directive::EndOverrun { reason, largest } => {
                let largest = self
                    .0
                    .clients
                    .borrow()
                    .keys()
                    .copied()
                    .find(|&pid| Some(client_id(pid)) == largest);
                Event::OverBudget { reason: printable(&reason), largest }
            }
            Directive::Covered { client, daemon_limit } => {
                let mut clients = self.0.clients.borrow_mut();
                let named = clients.iter_mut().filter(|(pid, _)| client_id(**pid) == client);
                return named.for_each(|(_, client)| {
                    client.is_covered = true;
                    client.daemon_limit = client.daemon_limit.or(daemon_limit);
                });
            }
            Directive::Blame(Blame::You | Blame::Unknown)
            | Directive::Admission(_)
            | Directive::OverBudget { .. } => return,
        };
        let _ = self.0.inputs.send(Input::Event(event));
    }

    /// Sends the daemon each client's descriptors, but only once it has read all earlier messages.
    /// In the queue of a stopped daemon, they would pin the clients' memory for as long as it is
    /// stopped.
    fn introduce_clients(&self) {
        if self.introduce_next() && !self.0.is_introducing.replace(true) {
            let this = self.clone();
            spawn_local(async move {
                let mut pause = FIRST_PAUSE;
                while this.introduce_next() {
                    sleep(pause).await;
                    pause = (pause + pause / 4).min(LONGEST_PAUSE);
                }
                this.0.is_introducing.set(false);
            });
        }
    }

    /// Introduces the next client if the daemon is ready, and returns whether any is left.
    fn introduce_next(&self) -> bool {
        let Some(connection) = self.connection() else { return false };
        let mut clients = self.0.clients.borrow_mut();
        clients.retain(|_, client| client.is_held());
        let mut waiting = clients.iter_mut().filter(|(_, client)| !client.is_introduced);
        if !connection.has_unread()
            && let Some((pid, client)) = waiting.next()
        {
            client.is_introduced = true;
            if let Some((process, uvm)) = client.process.upgrade().zip(client.uvm.upgrade()) {
                let all: Vec<_> =
                    process.pidfd().into_iter().chain(&*uvm).map(AsRawFd::as_raw_fd).collect();
                connection.send(&Notice::Attached { client: client_id(*pid) }, &all);
            }
            if client.is_stuck {
                connection.send(&Notice::Stuck { client: client_id(*pid), is_stuck: true }, &[]);
            }
            if let Some(limit) = client.limit.clone() {
                let limit = ClientLimit { daemon_limit: client.daemon_limit, ..limit };
                connection.send(&Notice::Limited { client: client_id(*pid), limit }, &[]);
            }
        }
        waiting.next().is_some()
    }

    /// A notice is lost if the daemon's queue is full. The daemon also finds deaths and faults by
    /// itself.
    fn send(&self, notice: &Notice) -> bool {
        self.connection().is_some_and(|connection| connection.send(notice, &[]))
    }
}

/// The id of a client in messages to and from the daemon.
fn client_id(pid: Pid) -> u64 {
    pid.as_raw() as u64
}

/// A daemon that restarts is back within seconds. One that has stayed away may never come.
fn redial_pause(absence: Duration, has_clients: bool) -> Duration {
    if has_clients {
        LONGEST_PAUSE
    } else {
        (absence / 10).clamp(LONGEST_PAUSE, LONGEST_IDLE_PAUSE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_shim_with_no_client_slows_down_and_only_after_a_long_absence() {
        let (restart, day) = (Duration::from_secs(5), Duration::from_secs(86_400));
        assert_eq!(redial_pause(restart, false), LONGEST_PAUSE);
        assert_eq!(redial_pause(day, true), LONGEST_PAUSE);
        assert_eq!(redial_pause(day, false), LONGEST_IDLE_PAUSE);
    }
}
