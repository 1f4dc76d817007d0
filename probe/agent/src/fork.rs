//! A forked child cannot use its parent's GPU, but its copies of the descriptors would defeat the escrow.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;

use crate::state::AGENT;
use crate::sys::descriptor::replace;
use crate::{arming, escrow};

static FORKED: AtomicBool = AtomicBool::new(false);

pub extern "C" fn drop_inherited_state() {
    if FORKED.swap(true, SeqCst) {
        return;
    }
    let errno = Errno::last_raw();
    arming::disarm();
    AGENT.link.close();
    AGENT.escrow.close();
    // Replaced rather than closed, so that the driver never touches a number that has been reused.
    let null = open(c"/dev/null", OFlag::O_RDWR | OFlag::O_CLOEXEC, Mode::empty()).ok();
    let _ = escrow::for_each_device(|number, _| replace(number, null.as_ref()));
    drop(null);
    Errno::set_raw(errno);
}
