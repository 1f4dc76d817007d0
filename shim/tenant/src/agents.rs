//! The links to the agents, and the descriptors held for them.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use mps_shim_linux::packet::{self, Packet};
use mps_shim_policy::{ClientId, Event};
use mps_shim_protocol::{MAX_FRAME, Order, Report, Timing, decode, encode};
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{Backlog, MsgFlags, SockFlag, SockType, accept4, getsockopt, listen, send};
use nix::unistd::Pid;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::{JoinHandle, spawn_local};

use super::input::{Input, Inputs};
use super::sockets;
use super::tenant::Tenant;

const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub struct Agents {
    welcome: Order,
    links: HashMap<ClientId, Link>,
    admitted: u64,
}

struct Link {
    pid: Pid,
    socket: Rc<AsyncFd<OwnedFd>>,
    reader: JoinHandle<()>,
    /// The client's UVM descriptors. While they are open its GPU page tables stay, dead or alive.
    held: Arc<[OwnedFd]>,
}

impl Agents {
    /// Also gives the value of the link variable.
    pub fn listen(timing: Timing, inputs: Inputs) -> io::Result<(Self, String)> {
        let (listener, name) = sockets::bound("agents", SockType::SeqPacket)?;
        listen(&listener, Backlog::MAXCONN)?;
        spawn_local(accept_all(packet::watched(listener)?, inputs));
        let key = sockets::unguessable();
        let variable = format!("{name}:{key}");
        Ok((
            Self { welcome: Order::Welcome { key, timing }, links: HashMap::new(), admitted: 0 },
            variable,
        ))
    }

    /// Welcomes the tenant's own processes, and hangs up on any other.
    pub fn admit(&mut self, socket: OwnedFd, tenant: &Tenant) -> Option<Event> {
        let pid = Pid::from_raw(getsockopt(&socket, PeerCredentials).ok()?.pid());
        let command = tenant.processes.borrow_mut().find(pid)?.command();
        let socket = Rc::new(packet::watched(socket).ok()?);
        self.admitted += 1;
        let client = ClientId(self.admitted);
        let reader = spawn_local(relay(client, socket.clone(), tenant.inputs.clone()));
        self.links.insert(client, Link { pid, socket, reader, held: Arc::default() });
        self.tell(client, &self.welcome);
        tracing::debug!(pid = pid.as_raw(), "an agent connected");
        Some(Event::Linked { client, pid, command })
    }

    pub fn read(&mut self, client: ClientId, packet: Packet, tenant: &Tenant) -> Option<Event> {
        let link = self.links.get_mut(&client)?;
        let report = decode(&packet.bytes).inspect_err(|error| {
            tracing::error!(
                pid = link.pid.as_raw(),
                reason = error.to_string(),
                "ignored a message from an agent"
            );
        });
        let report = report.ok()?;
        match report {
            Report::Descriptors => {
                link.held = packet.descriptors.into();
                tenant.registration.attached(link.pid, Arc::downgrade(&link.held));
            }
            Report::Beat { latency } => tenant.beat_seconds.observe(latency.as_secs_f64()),
            _ => {}
        }
        Some(Event::Reported { client, report })
    }

    /// An order that does not arrive goes unanswered, and the policy has a deadline for that.
    pub fn tell(&self, client: ClientId, order: &Order) {
        if let (Some(link), Ok(packet)) =
            (self.links.get(&client), encode(order, &mut [0; MAX_FRAME]))
        {
            let _ = send(link.socket.as_raw_fd(), packet, MsgFlags::MSG_NOSIGNAL);
        }
    }

    pub fn release(&mut self, client: ClientId) {
        let Some(Link { reader, held, .. }) = self.links.remove(&client) else { return };
        reader.abort();
        // The last close tears the page tables down, which can wait for the driver.
        // With no room for a thread, they are closed right here.
        let _ = std::thread::Builder::new().spawn(move || drop(held));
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

async fn relay(client: ClientId, socket: Rc<AsyncFd<OwnedFd>>, inputs: Inputs) {
    loop {
        match sockets::receive(&socket, MAX_FRAME).await {
            Ok(packet) if !packet.bytes.is_empty() => {
                drop(inputs.send(Input::FromAgent(client, packet)))
            }
            // The agent died with an order unread. Its last reports are still in our queue.
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => {}
            Ok(_) | Err(_) => return drop(inputs.send(Input::Event(Event::Unlinked { client }))),
        }
    }
}
