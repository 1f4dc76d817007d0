//! The daemon's sockets in its directory, which are bound again if they are removed.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;

use mps_shim_linux::packet::watched;
use mps_shim_protocol::{host, operator};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use tokio::net::UnixListener;
use tokio::task::{AbortHandle, spawn_local};

use super::Host;
use super::directory::{Directory, Error, identity};

/// Who connects to a socket.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Callers {
    Shims { group: usize },
    Operators,
}

pub struct Listener {
    file: Option<(u64, u64)>,
    task: AbortHandle,
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Host {
    pub(super) fn listen_for_shims(self: &Rc<Self>, group: usize) -> Result<(), Error> {
        let (callers, pipes) = (Callers::Shims { group }, self.root.pipes(group)?);
        let bound = self.bind(callers, &pipes, host::SOCKET, SockType::SeqPacket, |socket| {
            Ok(spawn_local(self.clone().accept_shims(group, watched(socket)?)).abort_handle())
        });
        bound.map_err(|cause| Error::Prepare(self.root.pipes_path(group).join(host::SOCKET), cause))
    }

    pub(super) fn listen_for_operators(self: &Rc<Self>) -> Result<(), Error> {
        let (callers, top) = (Callers::Operators, self.root.top());
        let bound = self.bind(callers, &top, operator::SOCKET, SockType::Stream, |socket| {
            let listener = UnixListener::from_std(socket.into())?;
            Ok(spawn_local(self.clone().accept_operators(listener)).abort_handle())
        });
        bound.map_err(|cause| Error::Prepare(self.root.path().join(operator::SOCKET), cause))
    }

    /// Does nothing if the file at `name` is still our socket.
    fn bind(
        &self,
        callers: Callers,
        directory: &Directory,
        name: &str,
        kind: SockType,
        serve: impl FnOnce(OwnedFd) -> io::Result<AbortHandle>,
    ) -> io::Result<()> {
        // A tenant's `chmod` may have closed the socket to other users, and it is then bound again.
        let file = directory.inspect(name).filter(|found| found.mode() & 0o666 == 0o666);
        let file = file.as_ref().map(identity);
        let mut listeners = self.listeners.borrow_mut();
        if listeners.get(&callers).is_some_and(|it| it.file.is_some() && it.file == file) {
            return Ok(());
        }
        let (flags, drafts) = (SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, self.root.top());
        let listener = socket::socket(AddressFamily::Unix, kind, flags, None)?;
        let file = directory.put(name, &drafts, |draft, path| {
            socket::bind(listener.as_raw_fd(), &UnixAddr::new(path)?)?;
            socket::listen(&listener, Backlog::MAXCONN)?;
            drafts.set_mode(draft, 0o666).map(|()| drafts.inspect(draft).as_ref().map(identity))
        })?;
        listeners.insert(callers, Listener { file, task: serve(listener)? });
        Ok(())
    }

    pub(super) fn stop_listening(&self) {
        for callers in self.listeners.take().into_keys().filter(|_| self.root.is_ours()) {
            match callers {
                Callers::Operators => self.root.top().remove(operator::SOCKET),
                Callers::Shims { group } => {
                    self.root.pipes(group).iter().for_each(|pipes| pipes.remove(host::SOCKET))
                }
            }
        }
    }
}
