//! Detects a handshake with the MPS server. If a client dies during one, the server accepts no new
//! clients afterwards.
//!
//! The driver makes a handshake in `cuInit` and for each context, and is connected to the control
//! daemon only meanwhile. Nothing here allocates.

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
    /// Finds a handshake in progress, unless the deadline has passed.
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
        // Only the socket's file name is compared, since the daemon may know its directory by
        // another path.
        descriptor::is_packet_socket_to(self.socket, b"/control") && Instant::now() < self.deadline
    }
}
