//! Tracks the tenant's clients, both those whose agents connect and those that are found to have no
//! agent.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use mps_shim_linux::process::Process;
use mps_shim_linux::{inherited, packet};
use mps_shim_policy::{ClientId, Event, Origin, Tree};
use mps_shim_protocol::{Order, Timing};
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{Backlog, SockFlag, SockType, accept4, getsockopt, listen};
use nix::unistd::Pid;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::spawn_local;

use crate::entry::Entry;
use crate::input::{Input, Inputs};
use crate::link::Link;
use crate::registration::Registration;
use crate::sockets;
use crate::tenant::Tenant;

const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// A client takes a socket, a pidfd and two UVM descriptors.
const DESCRIPTORS_A_CLIENT: u64 = 4;
/// For the shim's other sockets, and so that a stop can always read `/proc`.
const SPARE_DESCRIPTORS: u64 = 16;

pub struct Agents {
    key: String,
    timing: Timing,
    links: BTreeMap<ClientId, Link>,
    /// The clients with no agent that have been checked against the standing orders. Each is
    /// checked only once, so a later order does not turn it away.
    checked: BTreeSet<Pid>,
    most_links: u64,
    admitted: u64,
}

impl Agents {
    /// Starts listening for agents. Also returns the value of `MPS_SHIM_LINK`, by which they find
    /// the shim.
    pub fn listen(timing: Timing, inputs: Inputs) -> io::Result<(Self, String)> {
        let limit = inherited::raise_descriptor_limit()?;
        let (listener, name) = sockets::bound("agents", SockType::SeqPacket)?;
        let free = limit.saturating_sub(listener.as_raw_fd() as u64 + SPARE_DESCRIPTORS);
        listen(&listener, Backlog::MAXCONN)?;
        spawn_local(accept_all(packet::watched(listener)?, inputs));
        let key = sockets::unguessable();
        let variable = format!("{name}:{key}");
        let most_links = free / DESCRIPTORS_A_CLIENT;
        let (links, checked) = Default::default();
        Ok((Self { key, timing, links, checked, most_links, admitted: 0 }, variable))
    }

    /// Welcomes the tenant's own processes, and hangs up on any other.
    pub fn admit(&mut self, socket: OwnedFd, tenant: &Tenant) -> Option<Event> {
        let pid = Pid::from_raw(getsockopt(&socket, PeerCredentials).ok()?.pid());
        let entry = tenant.processes.borrow_mut().admit(pid)?;
        let (Some(client), Ok(socket)) = (self.next_id(), packet::watched(socket)) else {
            return Some(Event::NoRoom(pid));
        };
        let process = Process::with_pidfd(pid.as_raw()).ok();
        let link = Link::new(client, (pid, entry), Some(socket), process, tenant.inputs.clone());
        link.tell(&Order::Welcome {
            key: self.key.clone(),
            timing: self.timing,
            settled_pipe_directory: tenant.routes.settled_value(),
        });
        self.links.insert(client, link);
        tracing::debug!(pid = pid.as_raw(), "an agent connected");
        Some(Event::Linked { client, pid, command: entry.command() })
    }

    /// Checks each new client with no agent against the orders for its GPU, and holds it.
    pub fn take_in_agentless(&mut self, tree: &Tree, tenant: &Tenant) -> Vec<Event> {
        self.checked.retain(|pid| tree.is_partial || tree.processes.contains_key(pid));
        let mut events = Vec::new();
        for (&pid, process) in tree.processes.iter().filter(|(_, process)| process.uses_gpu) {
            if self.links.values().any(|link| link.pid == pid) {
                continue;
            }
            let Some(entry) = tenant.processes.borrow_mut().find(pid) else { continue };
            let route = entry.destination().and_then(|it| tenant.routes.find(&it));
            let registration = route.filter(|it| !it.hides_all_gpus).map(|it| it.registration);
            // A client that someone started with `docker exec` must not end the tenant by being
            // refused.
            let must_check = process.origin != Origin::Outside && self.checked.insert(pid);
            let refusal = registration
                .as_ref()
                .filter(|_| must_check)
                .and_then(|it| it.admit_unasked().err());
            events.extend(self.hold((pid, entry), registration, refusal.is_none(), tenant));
            events.extend(refusal.map(Event::NotAdmitted));
        }
        events
    }

    /// Takes the UVM descriptors of a client with no agent, where the shim is allowed to.
    fn hold(
        &mut self,
        (pid, entry): (Pid, Entry),
        registration: Option<Registration>,
        is_admitted: bool,
        tenant: &Tenant,
    ) -> Option<Event> {
        let (client, process) = (self.next_id()?, Process::with_pidfd(pid.as_raw()).ok()?);
        let numbers = entry.uvm_descriptors().ok()?.filter(|numbers| !numbers.is_empty())?;
        let uvm = numbers
            .into_iter()
            .map(|it| process.copy_descriptor(it).ok())
            .collect::<Option<_>>()?;
        let mut link = Link::new(client, (pid, entry), None, Some(process), tenant.inputs.clone());
        link.registration = registration;
        self.links.entry(client).or_insert(link).hold(uvm, is_admitted, tenant);
        Some(Event::Held { client, pid })
    }

    pub fn has_agent(&self, pid: Pid) -> bool {
        self.links.values().any(|link| link.pid == pid && link.has_agent())
    }

    pub fn read(&mut self, client: ClientId, tenant: &Tenant) -> Vec<Event> {
        self.links.get_mut(&client).map(|link| link.read(tenant)).unwrap_or_default()
    }

    /// Reads the events of all open links, or of all closed ones if `open` is false.
    pub fn read_all(&mut self, open: bool, tenant: &Tenant) -> Vec<Event> {
        let links = self.links.values_mut().filter(|link| link.is_open() == open);
        links.flat_map(|link| link.read(tenant)).collect()
    }

    pub fn tell(&self, client: ClientId, order: &Order) {
        self.links.get(&client).inspect(|link| link.tell(order));
    }

    pub fn release(&mut self, client: ClientId) {
        self.links.remove(&client).into_iter().for_each(Link::release);
    }

    /// `None` if the shim has too few file descriptors left for another client.
    fn next_id(&mut self) -> Option<ClientId> {
        self.admitted += 1;
        ((self.links.len() as u64) < self.most_links).then_some(ClientId(self.admitted))
    }
}

async fn accept_all(listener: AsyncFd<OwnedFd>, inputs: Inputs) {
    let accept = |listener: &OwnedFd| {
        Ok(accept4(listener, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK)?)
    };
    loop {
        match listener.async_io(Interest::READABLE, accept).await {
            Ok(socket) => drop(inputs.send(Input::AgentConnected(socket))),
            Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
        }
        tokio::task::yield_now().await;
    }
}
