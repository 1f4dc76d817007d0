//! Learns that some process has opened the GPU, so that one with no agent is found without polling.

use std::convert::Infallible;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::time::Duration;
use std::{io, iter};

use mps_shim_linux::packet;
use mps_shim_policy::Event;
use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::sleep;

use super::input::{Input, Inputs};

/// Every shim hears of every open on the host. While the events lie unread the kernel merges them,
/// so a burst wakes the shim only this often.
const BETWEEN_READS: Duration = Duration::from_millis(250);
/// Enough for a full queue, so that opens that never pause cannot hold up the loop.
const MOST_READS: usize = 64;
/// The time between two scans, where the files cannot be watched.
const POLL: Duration = Duration::from_secs(2);

pub fn watch(
    uvm_device: Option<PathBuf>,
    driver: Option<PathBuf>,
    inputs: Inputs,
) -> JoinHandle<()> {
    let device = uvm_device.unwrap_or_else(|| "/dev/nvidia-uvm".into());
    // Only a real device node is sure to be the file that every client opens. Otherwise the driver
    // library is watched too, since every client loads that.
    let is_node = device.metadata().is_ok_and(|found| found.file_type().is_char_device());
    let mut files: Vec<_> = driver.filter(|_| !is_node).into_iter().chain([device]).collect();
    files.retain(|file| file.exists());
    // The watch begins here, before the workload can open anything.
    let opens = (!files.is_empty()).then(|| Opens::of(files));
    spawn_local(async move {
        let Some(opens) = opens else { return };
        let Err(error) = async { opens?.report(&inputs).await }.await;
        tracing::warn!(
            error = error.to_string(),
            "cannot watch for opens of the GPU, so clients with no agent are sought every {POLL:?}; \
             on a host with many tenants, raise fs.inotify.max_user_instances and max_user_watches"
        );
        while inputs.send(Input::Event(Event::SeekAgentless)).is_ok() {
            sleep(POLL).await;
        }
    })
}

struct Opens {
    files: Vec<PathBuf>,
    inotify: Inotify,
    /// A copy of the inotify descriptor, since tokio cannot wait on nix's type.
    queue: AsyncFd<OwnedFd>,
}

impl Opens {
    fn of(files: Vec<PathBuf>) -> io::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
        let queue = packet::watched(inotify.as_fd().try_clone_to_owned()?)?;
        let opens = Self { files, inotify, queue };
        opens.add_watches().map(|()| opens)
    }

    /// Each file that exists must be watched, and at least one must exist.
    fn add_watches(&self) -> io::Result<()> {
        let add = |file| self.inotify.add_watch(file, AddWatchFlags::IN_OPEN);
        let watches = self.files.iter().map(add).filter(|added| *added != Err(Errno::ENOENT));
        watches.reduce(Result::and).unwrap_or(Err(Errno::ENOENT))?;
        Ok(())
    }

    /// Returns only when the watch has failed.
    async fn report(self, inputs: &Inputs) -> io::Result<Infallible> {
        loop {
            let kinds =
                self.queue.async_io(Interest::READABLE, |_| read_all(&self.inotify)).await?;
            // The kernel ends the watch of a file that has been deleted. Another may have its name now.
            if kinds.intersects(AddWatchFlags::IN_IGNORED | AddWatchFlags::IN_Q_OVERFLOW) {
                self.add_watches()?;
            }
            let _ = inputs.send(Input::Event(Event::GpuOpened));
            sleep(BETWEEN_READS).await;
        }
    }
}

/// The kinds of event that were queued.
fn read_all(inotify: &Inotify) -> io::Result<AddWatchFlags> {
    let first = inotify.read_events()?;
    let rest = iter::from_fn(|| inotify.read_events().ok()).take(MOST_READS).flatten();
    Ok(first.into_iter().chain(rest).map(|event| event.mask).collect())
}
