//! Tests whether a control daemon answers on its socket. It serves one connection at a time, so
//! each connection is kept brief.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::time::timeout;

pub const SOCKET: &str = "control";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Greeting {
    Answered(Daemon),
    /// The control daemon is stopped or wedged, or is busy with another connection.
    Silent,
    /// There is no socket, or nothing listens on it.
    Dead,
    Failed(Errno),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Daemon {
    /// `None` if the control daemon is outside this pid namespace.
    pub pid: Option<i32>,
    pub uid: u32,
}

/// Waits for the packet that the daemon sends on each new connection, and hangs up.
pub async fn greet(pipe_directory: &Path, patience: Duration) -> Greeting {
    match timeout(patience, first_packet(pipe_directory)).await {
        Ok(Ok(daemon)) => Greeting::Answered(daemon),
        Ok(Err(error)) => match Errno::try_from(error).unwrap_or(Errno::EIO) {
            Errno::ENOENT | Errno::ECONNREFUSED => Greeting::Dead,
            // Its queue of connections is full.
            Errno::EAGAIN => Greeting::Silent,
            errno => Greeting::Failed(errno),
        },
        Err(_) => Greeting::Silent,
    }
}

/// Whether a daemon listens here, even a wedged one.
pub fn is_listening(pipe_directory: &Path) -> bool {
    matches!(connect_to_daemon(pipe_directory), Ok(_) | Err(Errno::EAGAIN))
}

fn connect_to_daemon(pipe_directory: &Path) -> nix::Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let connection = socket(AddressFamily::Unix, SockType::SeqPacket, flags, None)?;
    connect(connection.as_raw_fd(), &UnixAddr::new(&pipe_directory.join(SOCKET))?)?;
    Ok(connection)
}

async fn first_packet(pipe_directory: &Path) -> io::Result<Daemon> {
    // tokio has no type for packet sockets, but reading one is no different.
    let mut connection = UnixStream::from_std(connect_to_daemon(pipe_directory)?.into())?;
    if connection.read(&mut [0; 64]).await? == 0 {
        return Err(Errno::ECONNRESET.into());
    }
    let peer = connection.peer_cred()?;
    Ok(Daemon { pid: peer.pid().filter(|&pid| pid > 0), uid: peer.uid() })
}
