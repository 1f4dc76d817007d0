//! A process that holds a stuck client's UVM descriptors, so that the hold outlasts the daemon.

use std::io;
use std::os::fd::AsFd;
use std::thread::sleep;
use std::time::Duration;

use mps_shim_console::exit::{Exit, Outcome};
use mps_shim_linux::packet;
use mps_shim_mps::process::has_members;
use nix::sys::prctl;

/// The hidden verb that calls [`run`].
pub const VERB: &str = "keep-memory";
const POLL: Duration = Duration::from_secs(1);

/// Takes the descriptors from the socket on standard input. A daemon kills it to end the hold.
/// With no daemon, it ends once these control daemons and their servers have gone.
pub fn run(control_pids: &[i32]) -> Outcome {
    prctl::set_name(c"mps-shim-keeper")?;
    let _held = packet::receive(&io::stdin().as_fd().try_clone_to_owned()?, 1)?;
    while control_pids.iter().any(|&pid| has_members(pid)) {
        sleep(POLL);
    }
    Ok(Exit::SUCCESS)
}
