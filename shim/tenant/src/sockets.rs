//! Sockets with abstract names, which need no writable file system and survive a change of uid.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use mps_shim_linux::packet::{self, Packet};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, bind, socket};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// std keys each `RandomState` from the kernel's random source.
pub fn unguessable() -> String {
    format!("{:016x}", RandomState::new().hash_one(()))
}

/// Binds a new socket to a random name, so that nobody can take the name first. Returns both.
pub fn bound(purpose: &str, kind: SockType) -> io::Result<(OwnedFd, String)> {
    let name = format!("mps-shim-{purpose}-{}", unguessable());
    let socket =
        socket(AddressFamily::Unix, kind, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, None)?;
    bind(socket.as_raw_fd(), &UnixAddr::new_abstract(name.as_bytes())?)?;
    Ok((socket, name))
}

pub async fn receive(socket: &AsyncFd<OwnedFd>, limit: usize) -> io::Result<Packet> {
    // A sender that never pauses must not keep the loop from its deadlines.
    tokio::task::yield_now().await;
    socket.async_io(Interest::READABLE, |socket| packet::receive(socket, limit)).await
}
