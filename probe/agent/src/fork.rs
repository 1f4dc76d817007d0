//! A forked child cannot use its parent's GPU, but its copies of the descriptors would defeat the escrow.

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;

use crate::state::AGENT;
use crate::sys::descriptor::replace;
use crate::{escrow, orders};

static FORKED: AtomicBool = AtomicBool::new(false);

/// Whether this is a forked child, which has the agent's memory but none of its threads.
pub fn is_child() -> bool {
    FORKED.load(SeqCst)
}

pub extern "C" fn let_go() {
    if FORKED.swap(true, SeqCst) {
        return;
    }
    let errno = Errno::last_raw();
    orders::disarm();
    // Replaced rather than closed, so that the driver never touches a number that has been reused.
    if let Ok(null) = open(c"/dev/null", OFlag::O_RDWR | OFlag::O_CLOEXEC, Mode::empty()) {
        escrow::for_each_device(|number, _| replace(number, &null));
        for socket in [AGENT.escrow.get(), AGENT.link.get()].into_iter().flatten() {
            replace(socket.as_raw_fd(), &null);
        }
    }
    Errno::set_raw(errno);
}
