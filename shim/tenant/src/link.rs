//! The supervisor's end of one client: its agent's socket, its process, and its UVM descriptors.

use std::io::ErrorKind::{ConnectionReset, WouldBlock};
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::OptionFuture;
use mps_shim_linux::packet::{self, Packet};
use mps_shim_linux::process::Process;
use mps_shim_policy::{ClientId, Event};
use mps_shim_preflight::memory_limit;
use mps_shim_protocol::host::ClientLimit;
use mps_shim_protocol::{Destination, MAX_FRAME, Order, OwnLimits, Report, decode, encode};
use nix::sys::socket::{MsgFlags, send};
use nix::unistd::Pid;
use tokio::io::unix::AsyncFd;
use tokio::task::{JoinHandle, spawn_local};

use crate::entry::Entry;
use crate::input::{Input, Inputs};
use crate::messages;
use crate::registration::Registration;
use crate::tenant::Tenant;

/// More than a socket can queue, so that a sender that never pauses cannot hold up the loop.
const PACKETS_AT_ONCE: usize = 1024;

pub struct Link {
    pub pid: Pid,
    id: ClientId,
    entry: Entry,
    /// `None` for a client with no agent.
    socket: Option<Rc<AsyncFd<OwnedFd>>>,
    /// `None` before Linux 5.3.
    process: Option<Rc<Process>>,
    is_open: bool,
    watcher: JoinHandle<()>,
    /// The registration for the GPU that the client has named. With `None`, the client is reported
    /// through the registration for the shim's own GPU.
    pub registration: Option<Registration>,
    /// The task that waits for admission to that GPU, and then answers the agent.
    asker: Option<JoinHandle<()>>,
    own_limits: OwnLimits,
    /// While these are open the client's GPU page tables stay, dead or alive.
    held: Arc<[OwnedFd]>,
}

impl Link {
    pub fn new(
        id: ClientId,
        (pid, entry): (Pid, Entry),
        socket: Option<AsyncFd<OwnedFd>>,
        process: Option<Process>,
        inputs: Inputs,
    ) -> Self {
        let (socket, process) = (socket.map(Rc::new), process.map(Rc::new));
        let watcher = spawn_local(watch(id, socket.clone(), process.clone(), inputs));
        let (registration, asker, own_limits, held) = Default::default();
        Self {
            pid,
            id,
            entry,
            socket,
            process,
            is_open: true,
            watcher,
            registration,
            asker,
            own_limits,
            held,
        }
    }

    pub fn is_open(&self) -> bool {
        self.is_open
    }

    pub fn has_agent(&self) -> bool {
        self.is_open && self.socket.is_some()
    }

    /// Keeps the client's UVM descriptors. The daemon is told only of an admitted client, since it
    /// would otherwise keep a place for a tenant that it refuses.
    pub fn hold(&mut self, uvm: Vec<OwnedFd>, is_admitted: bool, tenant: &Tenant) {
        self.held = uvm.into();
        if is_admitted {
            let process = self.process.as_ref().map(Rc::downgrade).unwrap_or_default();
            let registration = self.registration.as_ref().unwrap_or(&tenant.routes.own);
            registration.attached(self.pid, process, Arc::downgrade(&self.held));
        }
    }

    pub fn tell(&self, order: &Order) {
        tell(self.socket.as_deref(), order);
    }

    /// Tells a client that waits at the start of `cuInit` which pipe directory and limits to use.
    fn answer_destination(&mut self, destination: &Destination, tenant: &Tenant) {
        if self.asker.is_some() {
            return;
        }
        let (limits, own) = (tenant.routes.limits.borrow().clone(), self.own_limits.clone());
        let Some(route) = tenant.routes.find(destination) else {
            self.tell(&Order::Limit { variables: limits.driver_variables(&own) });
            return self.tell(&Order::Proceed { pipe_directory: None });
        };
        if route.hides_all_gpus {
            let pipe_directory = Some(route.directory_without_asking());
            return self.tell(&Order::Proceed { pipe_directory });
        }
        self.tell(&Order::AwaitAdmission);
        let (pid, socket, inputs) = (self.pid, self.socket.clone(), tenant.inputs.clone());
        self.registration = Some(route.registration.clone());
        let asker = spawn_local(async move {
            match route.follow().await {
                Ok(pipe_directory) => {
                    pipe_directory.as_ref().inspect(|it| messages::redirected(pid, it.as_ref()));
                    let variables = limits.under(route.registration.terms()).driver_variables(&own);
                    tell(socket.as_deref(), &Order::Limit { variables });
                    tell(socket.as_deref(), &Order::Proceed { pipe_directory });
                }
                Err(failure) => {
                    drop(inputs.send(Input::Event(Event::NotAdmitted(failure.message))))
                }
            }
        });
        self.asker = Some(asker);
    }

    /// All that has happened since the last call.
    pub fn read(&mut self, tenant: &Tenant) -> Vec<Event> {
        let (client, mut events) = (self.id, Vec::new());
        let has_ended = self.process.as_ref().is_some_and(|process| process.has_gone());
        for _ in 0..if self.is_open { PACKETS_AT_ONCE } else { 0 } {
            let received = self.socket.as_ref().map(|it| packet::receive(it.get_ref(), MAX_FRAME));
            match received.unwrap_or(Err(WouldBlock.into())) {
                Ok(packet) if !packet.bytes.is_empty() => {
                    events.extend(self.handle_packet(packet, tenant))
                }
                // The agent died with an order unread. Its last reports are still in our queue.
                Err(error) if error.kind() == ConnectionReset => {}
                Err(error) if error.kind() == WouldBlock && !has_ended => break,
                last => {
                    // If the process has ended with its socket still open, a child of a raw `clone`
                    // has that socket. The child has the driver's descriptors too, so the exit did
                    // not wait for the queue.
                    events.extend(last.is_err().then_some(Event::LeftWork { client }));
                    events.push(Event::Unlinked { client });
                    self.is_open = false;
                    break;
                }
            }
        }
        events.extend((!self.is_open && self.was_killed()).then_some(Event::LeftWork { client }));
        events
    }

    /// `/proc` has the answer until the process is reaped, and its pidfd from then on.
    fn was_killed(&self) -> bool {
        self.entry.stat().is_some_and(|stat| stat.was_killed)
            || self.process.as_ref().is_some_and(|process| process.was_killed())
    }

    fn handle_packet(&mut self, packet: Packet, tenant: &Tenant) -> Option<Event> {
        let report = decode(&packet.bytes).inspect_err(|error| {
            let (pid, reason) = (self.pid.as_raw(), error.to_string());
            tracing::error!(pid, reason, "ignored a message from an agent");
        });
        let report = report.ok()?;
        match report {
            Report::Descriptors if packet.lost_descriptors => return Some(Event::NoRoom(self.pid)),
            Report::Descriptors => {
                // An agent stops waiting for a shim that has stalled, so there may be no grant.
                let refusal = self.registration.as_ref().and_then(|it| it.admit_unasked().err());
                self.hold(packet.descriptors, refusal.is_none(), tenant);
                if let Some(reason) = refusal {
                    let _ = tenant.inputs.send(Input::Event(Event::NotAdmitted(reason)));
                }
            }
            Report::Destination(ref destination) => self.answer_destination(destination, tenant),
            Report::OwnLimits(ref limits) => self.own_limits = limits.clone(),
            Report::Beat { latency } => {
                tenant.beat_seconds.observe(latency.as_secs_f64());
                let median = tenant.waits.borrow_mut().add(latency, Instant::now());
                let registration = self.registration.as_ref().unwrap_or(&tenant.routes.own);
                median.into_iter().for_each(|median| registration.report_wait(median));
            }
            Report::MemoryLimit { ref text, ref gpus } => {
                if let Some(reason) = memory_limit::complaint(text.as_deref(), gpus) {
                    let pid = self.pid.as_raw();
                    tracing::warn!(pid, reason, "client lacks the memory limit that was meant");
                }
                let limit =
                    ClientLimit { text: text.clone(), gpus: gpus.clone(), daemon_limit: None };
                self.registration
                    .as_ref()
                    .unwrap_or(&tenant.routes.own)
                    .report_limit(self.pid, limit);
            }
            _ => {}
        }
        Some(Event::Reported { client: self.id, report })
    }

    pub fn release(self) {
        self.watcher.abort();
        self.asker.inspect(JoinHandle::abort);
        // The last close tears the page tables down, which can wait for the driver.
        // With no room for a thread, they are closed right here.
        let held = self.held;
        let _ = std::thread::Builder::new().spawn(move || drop(held));
    }
}

/// An order that does not arrive goes unanswered, and the policy has a deadline for that.
fn tell(socket: Option<&AsyncFd<OwnedFd>>, order: &Order) {
    if let (Some(socket), Ok(packet)) = (socket, encode(order, &mut [0; MAX_FRAME])) {
        let _ = send(socket.as_raw_fd(), packet, MsgFlags::MSG_NOSIGNAL);
    }
}

/// Only wakes the loop, which reads for itself so that it can put reports before an exit.
async fn watch(
    client: ClientId,
    socket: Option<Rc<AsyncFd<OwnedFd>>>,
    process: Option<Rc<Process>>,
    inputs: Inputs,
) {
    let reports = async {
        while let Some(Ok(mut ready)) =
            OptionFuture::from(socket.as_ref().map(|it| it.readable())).await
        {
            let _ = inputs.send(Input::FromClient(client));
            if ready.ready().is_read_closed() {
                return;
            }
            ready.clear_ready();
        }
    };
    let end = async {
        OptionFuture::from(process.as_ref().map(|process| process.ended())).await;
        let _ = inputs.send(Input::FromClient(client));
    };
    tokio::join!(reports, end);
}
