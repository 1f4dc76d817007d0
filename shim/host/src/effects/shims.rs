//! The shims' connections, with limits that keep one peer from starving the others.

use std::io::ErrorKind;
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use mps_shim_linux::packet::{self, Packet, watched};
use mps_shim_linux::process::Process;
use mps_shim_protocol::host::{Directive, Notice};
use mps_shim_protocol::{MAX_FRAME, decode, encode};
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{MsgFlags, SockFlag, accept4, getsockopt, send};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::{AbortHandle, spawn_local, yield_now};
use tokio::time::sleep;

use super::clients::Descriptors;
use super::{Host, identity};
use crate::machine::{Event, ShimId};

/// The most connections for one GPU. At the limit, the oldest connection that has not said hello is
/// closed. If all have, the new one is closed, and its shim tries again.
const MOST_CONNECTIONS: usize = 2048;
const MOST_OF_ONE_PROCESS: usize = 4;
/// A peer has at most this many messages read in each `PAUSE`.
const BURST: u32 = 16;
const PAUSE: Duration = Duration::from_millis(100);

/// How often to check that a shim is still alive, if the previous daemon knew it and it has not
/// registered again yet.
const SHIM_POLL: Duration = Duration::from_millis(500);

pub struct Link {
    group: usize,
    pid: i32,
    socket: Rc<AsyncFd<OwnedFd>>,
    is_registered: bool,
    reader: AbortHandle,
}

impl Host {
    pub(super) async fn accept_shims(self: Rc<Self>, group: usize, listener: AsyncFd<OwnedFd>) {
        let accept = |listener: &OwnedFd| {
            Ok(accept4(listener, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK)?)
        };
        loop {
            match listener.async_io(Interest::READABLE, accept).await.and_then(watched) {
                Ok(socket) => self.take_connection(group, socket.into()),
                // A failed `accept`, as when descriptors run out, leaves the listener readable, so
                // an immediate retry would spin.
                Err(_) => sleep(PAUSE).await,
            }
            yield_now().await;
        }
    }

    fn take_connection(self: &Rc<Self>, group: usize, socket: Rc<AsyncFd<OwnedFd>>) {
        let Ok(pid) = getsockopt(socket.get_ref(), PeerCredentials).map(|it| it.pid()) else {
            return;
        };
        let mut links = self.shims.borrow_mut();
        let here = || links.iter().filter(|(_, link)| link.group == group);
        if pid > 0 && here().filter(|(_, link)| link.pid == pid).count() >= MOST_OF_ONE_PROCESS {
            return;
        }
        if here().count() >= MOST_CONNECTIONS {
            let Some((&silent, _)) = here().find(|(_, link)| !link.is_registered) else { return };
            links.remove(&silent).inspect(|link| link.reader.abort());
        }
        let id = ShimId(self.connections_accepted.replace(self.connections_accepted.get() + 1));
        let reader = spawn_local(self.clone().read_notices(id, socket.clone())).abort_handle();
        links.insert(id, Link { group, pid, socket, is_registered: false, reader });
    }

    async fn read_notices(self: Rc<Self>, id: ShimId, socket: Rc<AsyncFd<OwnedFd>>) {
        let mut burst = (self.now(), 0);
        loop {
            match socket.async_io(Interest::READABLE, |it| packet::receive(it, MAX_FRAME)).await {
                Ok(packet) if packet.bytes.is_empty() => {
                    break drop(Descriptors(packet.descriptors));
                }
                Ok(packet) => self.take_notice(id, packet),
                // The shim died with a directive unread, and its last notices are still in our
                // queue.
                Err(error) if error.kind() == ErrorKind::ConnectionReset => {}
                Err(_) => break,
            }
            burst.1 += 1;
            if burst.1 == BURST {
                sleep((burst.0 + PAUSE).saturating_sub(self.now())).await;
                burst = (self.now(), 0);
            }
            yield_now().await;
        }
        if self.shims.borrow_mut().remove(&id).is_some_and(|link| link.is_registered) {
            self.handle(Event::Unregistered(id));
        }
    }

    fn take_notice(self: &Rc<Self>, shim: ShimId, packet: Packet) {
        let descriptors = Descriptors(packet.descriptors);
        let mut links = self.shims.borrow_mut();
        let (Some(link), Ok(notice)) = (links.get_mut(&shim), decode(&packet.bytes)) else {
            return;
        };
        let (group, pid, was_registered) = (link.group, link.pid, link.is_registered);
        link.is_registered |= matches!(notice, Notice::Hello(_));
        drop(links);
        match (notice, was_registered) {
            (Notice::Hello(hello), false) => {
                let identity = identity::of(&Process::open(pid), self.now());
                self.handle(Event::Registered { shim, group, identity, hello });
            }
            (Notice::Attached { client }, true) => self.introduce(shim, client, descriptors),
            (Notice::Waited { micros }, true) => self.machine.borrow_mut().note_wait(shim, micros),
            (notice, true) => self.handle(Event::Told { shim, notice }),
            (_, false) => {}
        }
    }

    fn introduce(self: &Rc<Self>, shim: ShimId, number: u64, mut descriptors: Descriptors) {
        let pidfd = (!descriptors.0.is_empty()).then(|| descriptors.0.remove(0));
        let process = pidfd.and_then(Process::from_pidfd).filter(|it| it.exit_status().is_none());
        let Some(process) = process else { return };
        self.handle(Event::Introduced {
            shim,
            number,
            identity: identity::of(&process, self.now()),
        });
        let Some(client) = self.machine().attached_as(shim, number) else { return };
        self.follow(client, process);
        self.keep_descriptors(client, descriptors);
    }

    pub(super) fn follow_shim(self: &Rc<Self>, pid: i32, started: Option<u64>) {
        let host = self.clone();
        spawn_local(async move {
            while host.machine().awaits_shim(pid) {
                let shim = Process::open(pid);
                if shim.started != started || shim.has_gone() {
                    return host.handle(Event::ShimEnded { pid });
                }
                sleep(SHIM_POLL).await;
            }
        });
    }

    /// A directive is lost if the shim's socket is full, since no shim may make us wait.
    pub(super) fn tell(&self, shim: ShimId, directive: &Directive) {
        if let (Some(link), Ok(frame)) =
            (self.shims.borrow().get(&shim), encode(directive, &mut [0; MAX_FRAME]))
        {
            let _ = send(link.socket.as_raw_fd(), frame, MsgFlags::MSG_NOSIGNAL);
        }
    }
}
