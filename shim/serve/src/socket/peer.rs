//! Who is at the other end of a connection.

use mps_shim_linux::process::Process;
use mps_shim_linux::procfs::numbers;
use nix::unistd::{Pid, Uid};
use tokio::net::UnixStream;

/// A process of this very pid namespace.
#[derive(Clone, Copy)]
pub struct Peer {
    pub pid: Pid,
    pub uid: Uid,
}

impl Peer {
    /// `None` for a peer in another pid namespace. The kernel gives pid 0 for a process outside
    /// this namespace, but a real pid for one in a nested namespace, such as a container seen from
    /// the host. A nested process is recognised by having pids in more namespaces than we do.
    pub fn of(stream: &UnixStream) -> Option<Self> {
        let credentials = stream.peer_cred().ok()?;
        let pid = credentials.pid()?;
        (pids_of(pid)?.len() == own_pids()?.len())
            .then(|| Self { pid: Pid::from_raw(pid), uid: credentials.uid().into() })
    }
}

/// The effective user of this namespace's first process.
pub fn uid_of_init() -> Option<Uid> {
    let status = format!("/proc/{}/status", pids_of(1)?.first()?);
    numbers(&status, "Uid:")?.get(1).copied().map(Uid::from_raw)
}

/// A process's pid in each namespace, from the namespace of `/proc`, which may be an outer one,
/// down to its own.
fn pids_of(pid: i32) -> Option<Vec<i32>> {
    // Before Linux 5.5 a pidfd does not give these pids, so `/proc` has to belong to this
    // namespace.
    Process::open(pid).namespace_pids().or_else(|| {
        (own_pids()?.len() == 1).then(|| numbers(&format!("/proc/{pid}/status"), "NSpid:"))?
    })
}

fn own_pids() -> Option<Vec<i32>> {
    numbers("/proc/self/status", "NSpid:")
}
