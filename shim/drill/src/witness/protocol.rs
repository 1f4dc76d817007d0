//! What the witness says to its victims, and to whoever started it. Each message is a line of JSON.

use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::time::Duration;

use mps_shim_linux::packet;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use nix::time::{ClockId, clock_gettime};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The name of the socket in the witness's directory.
pub const SOCKET: &str = "witness";
const LONGEST_MESSAGE: usize = 8192;

/// The host's monotonic clock, on which all these processes agree. In seconds, as are all times here.
pub fn now() -> f64 {
    clock_gettime(ClockId::CLOCK_MONOTONIC)
        .map_or(f64::NAN, |time| Duration::from(time).as_secs_f64())
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    Ready {
        directory: PathBuf,
    },
    /// From here on the client can die without harm. The pid is that of the witness's namespace.
    Held {
        name: String,
        pid: i32,
    },
    /// The victim has gone, and its hold has ended.
    Departed {
        name: String,
        work_ended: f64,
        /// When its memory would have gone, but for the hold.
        released: f64,
    },
    /// The hold has ended, and lasted for as long as the work could have.
    Unjudged {
        name: String,
        reason: String,
    },
}

/// A client that only wants to be held sends nothing but `Hold`.
#[derive(Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub enum Request {
    /// Answered with a [`Place`].
    Place,
    /// Comes with the UVM descriptors. `queue` is the most work that the client will have queued.
    Hold { name: String, queue: f64 },
    /// The victim has run a kernel on its word. Does the observer see that?
    Check,
}

pub type Answer<T> = Result<T, String>;

#[derive(Serialize, Deserialize)]
pub struct Place {
    pub decoy: PathBuf,
    /// The IPC handle of the observer's memory, and the word of it that is this victim's.
    pub memory: Vec<u8>,
    pub word: usize,
}

pub fn send(socket: &OwnedFd, message: &impl Serialize, files: &[RawFd]) -> io::Result<()> {
    let line = serde_json::to_string(message)? + "\n";
    let rights = [ControlMessage::ScmRights(files)];
    let control = if files.is_empty() { &[][..] } else { &rights };
    let data = [IoSlice::new(line.as_bytes())];
    sendmsg::<()>(socket.as_raw_fd(), &data, control, MsgFlags::MSG_NOSIGNAL, None)?;
    Ok(())
}

/// Each side waits for the other's message, so one read gives exactly one.
pub fn receive<T: DeserializeOwned>(socket: &OwnedFd) -> io::Result<(T, Vec<OwnedFd>)> {
    loop {
        match packet::receive(socket, LONGEST_MESSAGE) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
            Ok(packet) => return Ok((serde_json::from_slice(&packet.bytes)?, packet.descriptors)),
        }
    }
}
