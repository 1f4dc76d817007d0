//! The daemon's sockets in its directory, which are bound again if they are removed.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use mps_shim_linux::packet::watched;
use mps_shim_protocol::{host, operator};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use tokio::net::UnixListener;
use tokio::task::{AbortHandle, spawn_local};

use super::Host;
use super::directory::Error;

pub struct Listener {
    path: PathBuf,
    inode: Option<u64>,
    task: AbortHandle,
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Host {
    pub(super) fn listen(self: &Rc<Self>) -> Result<(), Error> {
        self.listeners.borrow_mut().retain(|listener| inode(&listener.path) == listener.inode);
        for group in 0..self.root.group_count() {
            self.bind(self.root.pipes(group).join(host::SOCKET), SockType::SeqPacket, |socket| {
                Ok(spawn_local(self.clone().accept_shims(group, watched(socket)?)).abort_handle())
            })?;
        }
        self.bind(self.root.path().join(operator::SOCKET), SockType::Stream, |socket| {
            let listener = UnixListener::from_std(socket.into())?;
            Ok(spawn_local(self.clone().accept_operators(listener)).abort_handle())
        })
    }

    fn bind(
        &self,
        path: PathBuf,
        kind: SockType,
        serve: impl FnOnce(OwnedFd) -> io::Result<AbortHandle>,
    ) -> Result<(), Error> {
        let mut listeners = self.listeners.borrow_mut();
        if listeners.iter().all(|listener| listener.path != path) {
            let task = bound(&path, kind).and_then(serve);
            let task = task.map_err(|cause| Error::Prepare(path.clone(), cause))?;
            listeners.push(Listener { inode: inode(&path), path, task });
        }
        Ok(())
    }

    pub(super) fn stop_listening(&self) {
        for listener in self.listeners.take().iter().filter(|it| inode(&it.path) == it.inode) {
            let _ = fs::remove_file(&listener.path);
        }
    }
}

/// It gets its name only once any user can connect.
fn bound(path: &Path, kind: SockType) -> io::Result<OwnedFd> {
    let (draft, flags) =
        (path.with_extension("new"), SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK);
    let listener = socket::socket(AddressFamily::Unix, kind, flags, None)?;
    let _ = fs::remove_file(&draft);
    socket::bind(listener.as_raw_fd(), &UnixAddr::new(&draft)?)?;
    socket::listen(&listener, Backlog::MAXCONN)?;
    fs::set_permissions(&draft, Permissions::from_mode(0o666))?;
    fs::rename(draft, path).map(|()| listener)
}

fn inode(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().map(|found| found.ino())
}
