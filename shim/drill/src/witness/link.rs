//! A victim's side of the witness.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;
use std::{mem, thread};

use mps_shim_console::exit::{Exit, Failure};
use mps_shim_probe::IpcHandle;
use mps_shim_protocol::DeviceNode;
use rustix::io::fcntl_dupfd_cloexec;
use serde::de::DeserializeOwned;

use super::protocol::{self, Answer, Place, Request, SOCKET};
use crate::PATIENCE;

/// Our descriptors go above the driver's, because a dying process closes its descriptors from the
/// highest down, and closing the driver's may block.
const ABOVE_THE_DRIVERS: RawFd = 512;

pub struct Link {
    socket: OwnedFd,
    pub memory: IpcHandle,
    pub word: usize,
}

impl Link {
    /// Opens the decoy for good. Call it before `cuInit`, after which the agent looks for such files.
    pub fn open(directory: &Path) -> Result<Self, Failure> {
        let socket = UnixStream::connect(directory.join(SOCKET))?;
        socket.set_read_timeout(Some(2 * PATIENCE))?;
        let socket = move_above_driver(socket.into())?;
        let Place { decoy, memory, word } = ask(&socket, &Request::Place, &[])?;
        mem::forget(move_above_driver(File::options().write(true).open(decoy)?.into())?);
        Ok(Self { socket, memory: IpcHandle(memory[..].try_into()?), word })
    }

    pub fn hold(&self, name: String, queue: Duration) -> Result<(), Failure> {
        let request = Request::Hold { name, queue: queue.as_secs_f64() };
        ask(&self.socket, &request, &real_uvm_descriptors()?)
    }

    pub fn check(&self) -> Result<(), Failure> {
        ask(&self.socket, &Request::Check, &[])
    }

    /// Keeps the connection until the process dies, since its end tells the witness of that death.
    pub fn watch(self, on_loss: impl FnOnce() + Send + 'static) -> io::Result<()> {
        let mut socket = UnixStream::from(self.socket);
        socket.set_read_timeout(None)?;
        let watch = move || {
            let _ = socket.read_exact(&mut [0]);
            mem::forget(socket);
            on_loss();
        };
        thread::Builder::new().spawn(watch).map(drop)
    }
}

fn move_above_driver(file: OwnedFd) -> Result<OwnedFd, Failure> {
    fcntl_dupfd_cloexec(file, ABOVE_THE_DRIVERS).map_err(|error| {
        let message =
            format!("cannot use descriptor {ABOVE_THE_DRIVERS}: {error}; raise ulimit -n");
        Failure::new(Exit::Shim, message)
    })
}

fn ask<T: DeserializeOwned>(
    socket: &OwnedFd,
    request: &Request,
    files: &[RawFd],
) -> Result<T, Failure> {
    let answer = protocol::send(socket, request, files)
        .and_then(|()| protocol::receive::<Answer<T>>(socket))
        .map_or_else(
            |error| Err(format!("the witness did not answer: {error}")),
            |(answer, _)| answer,
        );
    answer.map_err(|reason| Failure::new(Exit::MpsUnavailable, reason))
}

fn real_uvm_descriptors() -> io::Result<Vec<RawFd>> {
    let mut found = Vec::new();
    for entry in fs::read_dir("/proc/self/fd")? {
        let entry = entry?;
        let target = match fs::read_link(entry.path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            target => target?,
        };
        if DeviceNode::of(target.as_os_str().as_bytes()) == Some(DeviceNode::Uvm)
            && !fs::metadata(entry.path())?.file_type().is_fifo()
        {
            found.push(entry.file_name().to_string_lossy().parse().map_err(io::Error::other)?);
        }
    }
    Ok(found)
}
