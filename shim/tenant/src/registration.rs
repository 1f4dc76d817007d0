//! The link to the host's daemon, where there is one. Nothing here waits for it without a deadline.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::rc::{self, Rc};
use std::sync::Weak;
use std::time::Duration;

use mps_shim_console::values::printable;
use mps_shim_linux::packet;
use mps_shim_linux::process::Process;
use mps_shim_linux::unread::has_unread;
use mps_shim_policy::{Event, Note};
use mps_shim_preflight::PipeDirectory;
use mps_shim_preflight::gate::Host;
use mps_shim_protocol::host::{Admission, Blame, Directive, Hello, Notice, SOCKET};
use mps_shim_protocol::{MAX_FRAME, decode, encode};
use nix::sys::socket::{
    self, AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr,
};
use nix::unistd::Pid;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use crate::input::{Input, Inputs};
use crate::{messages, sockets};

/// For the answer to `Starting`. Without one the gate finds out for itself.
const PATIENCE: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Registration(Rc<Shared>);

struct Shared {
    path: PathBuf,
    hello: Notice,
    inputs: Inputs,
    socket: RefCell<Option<Rc<AsyncFd<OwnedFd>>>>,
    /// `Starting` or `Running`, for the next daemon to hear.
    phase: RefCell<Notice>,
    admission: watch::Sender<Option<Admission>>,
    clients: RefCell<BTreeMap<Pid, Client>>,
    is_introducing: Cell<bool>,
    is_redialing: Cell<bool>,
    /// The directory of the cell that the daemon's last answer gave.
    cell: RefCell<Option<String>>,
}

struct Client {
    process: rc::Weak<Process>,
    uvm: Weak<[OwnedFd]>,
    is_introduced: bool,
}

impl Registration {
    pub fn new(hello: Hello, inputs: Inputs) -> Self {
        Self(Rc::new(Shared {
            path: PipeDirectory::named_or_default().join(SOCKET),
            hello: Notice::Hello(hello),
            inputs,
            socket: RefCell::default(),
            phase: Notice::Starting.into(),
            admission: watch::Sender::default(),
            clients: RefCell::default(),
            is_introducing: Cell::default(),
            is_redialing: Cell::default(),
            cell: RefCell::default(),
        }))
    }

    pub fn running(&self, directory: Option<String>) {
        self.0.phase.replace(Notice::Running { directory });
        self.send(&self.0.phase.borrow(), &[]);
    }

    /// A daemon that came after the workload's start is found here.
    pub fn attached(&self, pid: Pid, process: rc::Weak<Process>, uvm: Weak<[OwnedFd]>) {
        self.0.clients.borrow_mut().insert(pid, Client { process, uvm, is_introduced: false });
        // A daemon keeps `control` as a link, so this server has outlived one and awaits the next.
        if !self.connect() && self.0.path.with_file_name("control").is_symlink() {
            spawn_local(self.clone().redial());
        }
        self.introduce_clients();
    }

    pub fn pass_on(&self, note: &Note) {
        let number = |pid: Pid| pid.as_raw() as u64;
        match *note {
            Note::Fault { pid, code } => {
                self.send(&Notice::Faulted { client: number(pid), code }, &[])
            }
            Note::Departed { pid, kind, .. } => {
                let client = self.0.clients.borrow_mut().remove(&pid);
                if client.is_some_and(|client| client.is_introduced) {
                    self.send(&Notice::Departed { client: number(pid), how: kind }, &[]);
                }
            }
            _ => {}
        }
    }

    /// Whether there is a link, new or old.
    fn connect(&self) -> bool {
        if self.0.socket.borrow().is_some() {
            return true;
        }
        let Ok(socket) = self.dial().map(Rc::new) else { return false };
        self.0.socket.replace(Some(socket.clone()));
        self.send(&self.0.hello, &[]);
        self.send(&self.0.phase.borrow(), &[]);
        self.0.clients.borrow_mut().values_mut().for_each(|client| client.is_introduced = false);
        self.introduce_clients();
        spawn_local(self.clone().listen(socket));
        true
    }

    fn dial(&self) -> io::Result<AsyncFd<OwnedFd>> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let link = socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None)?;
        socket::connect(link.as_raw_fd(), &UnixAddr::new(&self.0.path)?)?;
        packet::watched(link)
    }

    async fn listen(self, socket: Rc<AsyncFd<OwnedFd>>) {
        while let Ok(packet) = sockets::receive(&socket, MAX_FRAME).await
            && !packet.bytes.is_empty()
        {
            decode(&packet.bytes).into_iter().for_each(|directive| self.obey(directive));
        }
        self.0.socket.take();
        self.0.admission.send_replace(None);
        drop(socket);
        tracing::debug!("lost the link to the host's daemon");
        self.redial().await;
    }

    async fn redial(self) {
        if self.0.is_redialing.replace(true) {
            return;
        }
        sleep(LONGEST_PAUSE).await;
        while !self.connect() {
            sleep(LONGEST_PAUSE).await;
        }
        self.0.is_redialing.set(false);
    }

    fn obey(&self, directive: Directive) {
        messages::from_daemon(&directive);
        let event = match directive {
            Directive::Admission(answer) => {
                self.0.cell.replace(match &answer {
                    Admission::Granted { directory, .. } => directory.clone(),
                    _ => None,
                });
                return drop(self.0.admission.send_replace(Some(answer)));
            }
            Directive::Stop { reason } => Event::StopDirective(printable(&reason)),
            Directive::Blame(Blame::Tenant(_)) | Directive::ServerEnding { .. } => Event::Innocent,
            Directive::Blame(Blame::You | Blame::Unknown) => return,
        };
        let _ = self.0.inputs.send(Input::Event(event));
    }

    /// Descriptors in the queue of a stopped daemon would pin their clients' memory for as long as
    /// it is stopped. So they go only to one that has read everything before them.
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

    /// Whether any client is left to introduce.
    fn introduce_next(&self) -> bool {
        let Some(socket) = self.0.socket.borrow().clone() else { return false };
        let mut clients = self.0.clients.borrow_mut();
        clients.retain(|_, client| client.uvm.strong_count() > 0);
        let mut waiting = clients.iter_mut().filter(|(_, client)| !client.is_introduced);
        if !has_unread(socket.as_fd())
            && let Some((pid, client)) = waiting.next()
        {
            client.is_introduced = true;
            if let Some((process, uvm)) = client.process.upgrade().zip(client.uvm.upgrade()) {
                let all: Vec<_> =
                    process.pidfd().into_iter().chain(&*uvm).map(AsRawFd::as_raw_fd).collect();
                self.send(&Notice::Attached { client: pid.as_raw() as u64 }, &all);
            }
        }
        waiting.next().is_some()
    }

    /// What a daemon has no room for is lost. It finds clients, deaths and faults by itself too.
    fn send(&self, notice: &Notice, descriptors: &[RawFd]) {
        let mut buffer = [0; MAX_FRAME];
        if let (Some(link), Ok(frame)) = (&*self.0.socket.borrow(), encode(notice, &mut buffer)) {
            let rights = [ControlMessage::ScmRights(descriptors)];
            let (frame, flags) = ([IoSlice::new(frame)], MsgFlags::MSG_NOSIGNAL);
            let _ = socket::sendmsg::<()>(link.as_raw_fd(), &frame, &rights, flags, None);
        }
    }
}

impl Host for Registration {
    async fn admission(&self) -> Option<Admission> {
        self.0.phase.replace(Notice::Starting);
        self.send(&Notice::Starting, &[]);
        if self.connect()
            && let Ok(Some(answer)) = timeout(PATIENCE, self.next_admission()).await
        {
            return Some(answer);
        }
        // An isolated tenant that restarts between two daemons must not join the others.
        let directory = self.0.cell.borrow().clone();
        let isolation = None;
        directory.is_some().then_some(Admission::Granted { directory, has_room: false, isolation })
    }

    async fn next_admission(&self) -> Option<Admission> {
        let mut answers = self.0.admission.subscribe();
        answers.changed().await.ok()?;
        answers.borrow().clone()
    }
}
