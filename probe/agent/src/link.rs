//! The connection to the supervisor, which may be missing.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use mps_shim_protocol::{MAX_FRAME, Order, Report, Timing, decode, encode};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::sockopt::SendTimeout;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr, connect, recv, setsockopt, socket,
};
use nix::sys::time::TimeVal;

use crate::state::AGENT;
use crate::sys::descriptor;

/// A dying process's descriptors are released from the highest down. Above the driver's, the link
/// closes when the death begins, and the supervisor can tell how long the exit waited for the GPU.
const LOWEST_NUMBER: RawFd = 500;
const WITHOUT_SUPERVISOR: Timing =
    Timing { heartbeat: None, drain: Duration::from_secs(3), stop: Duration::from_secs(9) };

pub fn timing() -> Timing {
    AGENT.timing.get().copied().unwrap_or(WITHOUT_SUPERVISOR)
}

/// Identifies the current connection, if the supervisor has welcomed it. A new connection must be
/// told everything again.
pub fn session() -> Option<u32> {
    Some(AGENT.session.load(SeqCst)).filter(|session| session % 2 == 1)
}

/// Never blocks or allocates. False if the report did not go.
pub fn send(report: &Report) -> bool {
    send_with(report, &[])
}

pub fn send_with(report: &Report, descriptors: &[RawFd]) -> bool {
    let mut buffer = [0; MAX_FRAME];
    match (session().and_then(|_| AGENT.link.get()), encode(report, &mut buffer)) {
        (Some(socket), Ok(packet)) => descriptor::send(socket, packet, descriptors).is_ok(),
        _ => false,
    }
}

/// The receiving side.
pub struct Link {
    address: UnixAddr,
    key: String,
}

/// The supervisor has gone, has refused us, or is not who it should be.
pub struct Lost;

impl Link {
    pub fn parse(variable: &str) -> Option<Self> {
        let (name, key) = variable.rsplit_once(':')?;
        Some(Self { address: UnixAddr::new_abstract(name.as_bytes()).ok()?, key: key.into() })
    }

    /// Waits for an order, connecting anew if the workload has closed our socket.
    pub fn receive(&self, patience: Duration) -> Result<Option<Order>, Lost> {
        let Some(socket) = AGENT.link.get() else {
            match self.connect() {
                Ok(()) => {}
                // A shortage that may pass says nothing of the supervisor.
                Err(Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM | Errno::EAGAIN) => {
                    std::thread::sleep(patience)
                }
                Err(_) => return Err(Lost),
            }
            return Ok(None);
        };
        let timeout = PollTimeout::try_from(patience).unwrap_or(PollTimeout::MAX);
        let _ = poll(&mut [PollFd::new(socket, PollFlags::POLLIN)], timeout);
        let Some(socket) = AGENT.link.get() else { return Ok(None) };

        let mut buffer = [0; MAX_FRAME + 1];
        let order = match recv(socket.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT) {
            Err(Errno::EAGAIN | Errno::EINTR) => return Ok(None),
            Ok(0) | Err(_) => return Err(Lost),
            Ok(length) => decode(&buffer[..length]).ok(),
        };
        match order {
            order if session().is_some() => Ok(order),
            Some(Order::Welcome { key, timing, settled_pipe_directory }) if key == self.key => {
                AGENT.timing.get_or_init(|| timing);
                if let Some(value) = settled_pipe_directory {
                    AGENT.settled_pipe_directory.get_or_init(|| value);
                }
                AGENT.session.fetch_add(1, SeqCst);
                Ok(None)
            }
            _ => Err(Lost),
        }
    }

    fn connect(&self) -> nix::Result<()> {
        AGENT.session.store(AGENT.session.load(SeqCst).next_multiple_of(2), SeqCst);
        let socket =
            socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None)?;
        setsockopt(&socket, SendTimeout, &TimeVal::new(5, 0))?;
        connect(socket.as_raw_fd(), &self.address)?;
        AGENT.link.keep(descriptor::renumber(socket, LOWEST_NUMBER))
    }
}
