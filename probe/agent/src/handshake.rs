//! A client that dies while it shakes hands with the MPS server leaves that closed to all newcomers.
//!
//! The driver does so in `cuInit` and for each context, and is connected to the control daemon only
//! meanwhile. Nothing here allocates.

use std::os::fd::RawFd;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::sys::{descriptor, directory};

/// Enough for a server to start. A stop must not wait for a daemon that never answers.
pub const PATIENCE: Duration = Duration::from_secs(2);

pub struct Handshake {
    socket: RawFd,
    deadline: Instant,
}

impl Handshake {
    /// One that goes on now, unless the time for waiting is up.
    pub fn find_before(deadline: Instant) -> Option<Self> {
        let mut found = None;
        let _ = directory::for_each_descriptor(|socket| {
            if found.is_none() {
                found = Some(Self { socket, deadline }).filter(Self::is_awaited);
            }
        });
        found
    }

    pub fn await_end(&self) {
        while self.is_awaited() {
            sleep(Duration::from_micros(100));
        }
    }

    fn is_awaited(&self) -> bool {
        // Only the name is sure: the daemon may know its directory by another path.
        descriptor::is_packet_socket_to(self.socket, b"/control") && Instant::now() < self.deadline
    }
}
