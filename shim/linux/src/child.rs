#![allow(unsafe_code)]

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use tokio::process::Command;

/// Has the kernel kill the child when the thread that spawns it ends, however that ends.
pub fn die_with_parent(command: &mut Command) -> &mut Command {
    // SAFETY: `prctl` is one system call, which allocates nothing and takes no lock.
    unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) }
}
