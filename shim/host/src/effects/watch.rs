//! Wakes the daemon when a server writes to its log, or when anybody changes a pipe directory.

use std::future::pending;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use mps_shim_linux::packet::watched;
use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// `Err` where the user has no inotify instance left. Each watch then fails with that error.
pub struct Watch(nix::Result<(Inotify, AsyncFd<OwnedFd>)>);

#[derive(PartialEq)]
pub enum Change {
    LogsOnly,
    Directory,
}

impl Watch {
    pub fn new() -> Self {
        Self(Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).and_then(|inotify| {
            let ready = inotify.as_fd().try_clone_to_owned().and_then(watched);
            Ok((inotify, ready.map_err(|error| error.try_into().unwrap_or(Errno::EIO))?))
        }))
    }

    pub fn add_file(&self, path: &Path) -> nix::Result<()> {
        self.add(path, AddWatchFlags::IN_MODIFY)
    }

    /// Adding the same directory again changes nothing.
    pub fn add_directory(&self, path: &Path) -> nix::Result<()> {
        self.add(path, AddWatchFlags::IN_CREATE | AddWatchFlags::IN_DELETE | AddWatchFlags::IN_MOVE)
    }

    fn add(&self, path: &Path, events: AddWatchFlags) -> nix::Result<()> {
        let (inotify, _) = self.0.as_ref().map_err(|&errno| errno)?;
        inotify.add_watch(path, events).map(drop)
    }

    pub async fn changed(&self) -> io::Result<Change> {
        let Ok((inotify, ready)) = &self.0 else { return pending().await };
        let events = ready.async_io(Interest::READABLE, |_| Ok(inotify.read_events()?)).await?;
        let are_writes = events.iter().all(|event| event.mask == AddWatchFlags::IN_MODIFY);
        Ok(if are_writes { Change::LogsOnly } else { Change::Directory })
    }
}
