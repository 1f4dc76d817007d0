//! Clients' processes and their UVM descriptors.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{mem, thread};

use mps_shim_linux::process::Process;
use mps_shim_protocol::DeviceNode;
use tokio::sync::oneshot;
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::sleep;

use super::{Host, identity};
use crate::machine::{ClientId, Event};

/// `cuInit` opens two UVM descriptors, but the server may log the client before both are open.
const USUAL_DESCRIPTORS: usize = 2;
const MOST_DESCRIPTORS: usize = 8;
const ATTEMPTS: u32 = 10;
const BETWEEN_ATTEMPTS: Duration = Duration::from_millis(20);

pub struct Followed {
    process: Arc<Process>,
    descriptors: Descriptors,
    watcher: AbortHandle,
}

/// The last close of a UVM descriptor can wait for the driver, so a thread does it.
#[derive(Default)]
pub struct Descriptors(pub Vec<OwnedFd>);

impl Drop for Descriptors {
    fn drop(&mut self) {
        let descriptors = mem::take(&mut self.0);
        if !descriptors.is_empty() {
            // If the thread cannot start, the descriptors are closed right here.
            let _ = thread::Builder::new().spawn(move || drop(descriptors));
        }
    }
}

impl Host {
    pub(super) fn identify(
        self: &Rc<Self>,
        client: ClientId,
        pid: i32,
        started: Option<u64>,
    ) -> Event {
        let process = Process::open(pid);
        // The identity counts only if the process still has its pid afterwards.
        let identity = identity::of(&process, self.now());
        let is_another = started.zip(process.started).is_some_and(|(then, now)| then != now);
        if is_another || process.has_gone() {
            return Event::Ended(client);
        }
        self.follow(client, process);
        Event::Identified { client, identity }
    }

    pub(super) fn follow(self: &Rc<Self>, client: ClientId, process: Process) {
        self.clients.borrow_mut().entry(client).or_insert_with(|| {
            let (host, process) = (self.clone(), Arc::new(process));
            let watched = process.clone();
            let watcher = spawn_local(async move {
                watched.ended().await;
                let status = host.examine(client);
                let mut events = host.read_logs();
                events.extend(status.into_iter().chain([Event::Ended(client)]));
                host.step(events);
            });
            Followed {
                process,
                descriptors: Descriptors::default(),
                watcher: watcher.abort_handle(),
            }
        });
    }

    fn process(&self, client: ClientId) -> Option<Arc<Process>> {
        Some(self.clients.borrow().get(&client)?.process.clone())
    }

    pub(super) fn copy_uvm_descriptors(self: &Rc<Self>, client: ClientId) {
        let host = self.clone();
        spawn_local(async move {
            for _ in 0..ATTEMPTS {
                let Some(process) = host.process(client) else { return };
                match copy_descriptors(process).await {
                    Ok(found) if found.0.len() >= USUAL_DESCRIPTORS => {
                        return host.keep_descriptors(client, found);
                    }
                    Ok(found) => host.keep_descriptors(client, found),
                    Err(error)
                        if matches!(
                            error.kind(),
                            ErrorKind::PermissionDenied | ErrorKind::Unsupported
                        ) =>
                    {
                        return host
                            .handle(Event::Copied { client, result: Err(error.to_string()) });
                    }
                    // If every attempt fails, the server's next check asks for the copy again.
                    Err(_) => {}
                }
                sleep(BETWEEN_ATTEMPTS).await;
            }
        });
    }

    /// A process that is starting or dying shows only some of its descriptors, so the largest set
    /// seen is kept.
    pub(super) fn keep_descriptors(self: &Rc<Self>, client: ClientId, mut found: Descriptors) {
        let mut clients = self.clients.borrow_mut();
        let Some(Followed { descriptors, .. }) = clients.get_mut(&client) else { return };
        if !self.rules.hold.is_zero() && found.0.len().min(MOST_DESCRIPTORS) > descriptors.0.len() {
            *descriptors =
                Descriptors(found.0.drain(..found.0.len().min(MOST_DESCRIPTORS)).collect());
            drop(clients);
            self.handle(Event::Copied { client, result: Ok(()) });
        }
    }

    pub(super) fn examine(&self, client: ClientId) -> Option<Event> {
        Some(Event::Exiting { client, status: self.process(client)?.exit_status()? })
    }

    pub(super) fn evict(&self, client: ClientId) -> Option<Event> {
        let process = self.process(client)?;
        let refused = |cause: &io::Error| {
            let remedy = "the daemon needs CAP_KILL";
            if cause.kind() == ErrorKind::PermissionDenied {
                tracing::warn!(
                    pid = process.pid,
                    "cannot kill a client that holds the server in FAULT; {remedy}"
                );
            }
        };
        process.kill().inspect_err(refused).ok().map(|()| Event::Evicted(client))
    }

    pub(super) fn with_descriptors<T>(
        &self,
        client: ClientId,
        task: impl FnOnce(&[OwnedFd]) -> T,
    ) -> Option<T> {
        self.clients.borrow().get(&client).map(|followed| task(&followed.descriptors.0))
    }

    pub(super) fn release(&self, client: ClientId) {
        self.end_keeper(client);
        self.clients.borrow_mut().remove(&client).inspect(|followed| followed.watcher.abort());
    }
}

async fn copy_descriptors(process: Arc<Process>) -> io::Result<Descriptors> {
    let (give, copies) = oneshot::channel();
    thread::Builder::new().spawn(move || {
        let is_uvm = |path: &[u8]| DeviceNode::of(path) == Some(DeviceNode::Uvm);
        // A dying process's descriptors become unreadable, which must not be reported as a missing
        // permission.
        let copies = process.copy_descriptors(is_uvm).map(Descriptors);
        give.send(
            copies.or_else(|error| {
                process.exit_status().map(|_| Descriptors::default()).ok_or(error)
            }),
        )
    })?;
    copies.await.map_err(io::Error::other)?
}
