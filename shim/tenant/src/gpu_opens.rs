//! Learns that some process has opened the GPU, so that one with no agent is found without polling.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;

use mps_shim_linux::packet;
use mps_shim_policy::Event;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use tokio::io::Interest;
use tokio::task::{JoinHandle, spawn_local};

use super::input::{Input, Inputs};

pub fn watch(
    uvm_device: Option<PathBuf>,
    driver: Option<PathBuf>,
    inputs: Inputs,
) -> JoinHandle<()> {
    let device = uvm_device.unwrap_or_else(|| "/dev/nvidia-uvm".into());
    // Only a device node is sure to be the one that every client opens. They all load the driver.
    let is_node = device.metadata().is_ok_and(|found| found.file_type().is_char_device());
    let mut files: Vec<_> = driver.filter(|_| !is_node).into_iter().chain([device]).collect();
    files.retain(|file| file.exists());
    let opens = (!files.is_empty()).then(|| opens_of(&files).and_then(packet::watched)).transpose();
    let opens = opens.unwrap_or_else(|error| {
        tracing::warn!(%error, "a process that uses the GPU with no agent will be noticed only on a stop; raise fs.inotify.max_user_instances");
        None
    });
    spawn_local(async move {
        let Some(opens) = opens else { return };
        let read = |opens: &OwnedFd| Ok(nix::unistd::read(opens, &mut [0; 1024])?);
        while opens.async_io(Interest::READABLE, read).await.is_ok() {
            let _ = inputs.send(Input::Event(Event::GpuOpened));
        }
    })
}

fn opens_of(files: &[PathBuf]) -> io::Result<OwnedFd> {
    let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
    let watches = files.iter().map(|file| inotify.add_watch(file, AddWatchFlags::IN_OPEN));
    watches.reduce(Result::or).transpose()?;
    Ok(inotify.into())
}
