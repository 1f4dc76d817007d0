//! Learns that some process has opened the GPU, so that one with no agent is found without polling.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use mps_shim_linux::packet;
use mps_shim_policy::Event;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use tokio::io::Interest;
use tokio::task::{JoinHandle, spawn_local};

use super::input::{Input, Inputs};

pub fn watch(uvm_device: Option<PathBuf>, inputs: Inputs) -> JoinHandle<()> {
    let device = uvm_device.unwrap_or_else(|| "/dev/nvidia-uvm".into());
    let opens = device.exists().then(|| opens_of(&device).and_then(packet::watched)).transpose();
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

fn opens_of(device: &Path) -> io::Result<OwnedFd> {
    let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
    inotify.add_watch(device, AddWatchFlags::IN_OPEN)?;
    Ok(inotify.into())
}
