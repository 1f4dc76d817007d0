//! Starts, follows and ends the keepers of stuck clients' memory.

use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::process::Stdio;
use std::rc::Rc;

use mps_shim_linux::child::{Child, in_new_session};
use mps_shim_linux::process::Process;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use tokio::process::Command;
use tokio::task::spawn_local;

use super::Host;
use crate::keeper;
use crate::machine::{ClientId, Event, Keeper, ServerId};

impl Host {
    pub(super) fn start_keeper(
        self: &Rc<Self>,
        client: ClientId,
        servers: &[ServerId],
    ) -> Option<Event> {
        let control_pids = servers.iter().filter_map(|&server| self.control_pid(server));
        let started = self.with_descriptors(client, |held| spawn(held, control_pids))?;
        let process = started.inspect_err(|error| {
            let cause = error.to_string();
            tracing::warn!(
                cause,
                "cannot start a keeper, so a stuck client's hold ends if this daemon does"
            );
        });
        let Process { pid, started, .. } = *process.ok()?.process();
        let keeper = Keeper { pid, started };
        self.follow_keeper(client, keeper).or(Some(Event::KeeperStarted { client, keeper }))
    }

    /// Returns an event if the keeper has ended already.
    pub(super) fn follow_keeper(
        self: &Rc<Self>,
        client: ClientId,
        keeper: Keeper,
    ) -> Option<Event> {
        let process = Rc::new(Process::open(keeper.pid));
        if process.started.is_none() || process.started != keeper.started {
            return Some(Event::KeeperEnded(client));
        }
        self.keepers.borrow_mut().insert(client, process.clone());
        let host = self.clone();
        spawn_local(async move {
            process.ended().await;
            host.keepers.borrow_mut().remove(&client);
            host.handle(Event::KeeperEnded(client));
        });
        None
    }

    pub(super) fn end_keeper(&self, client: ClientId) {
        self.keepers.borrow().get(&client).inspect(|process| _ = process.kill());
    }
}

/// The descriptors are sent before the keeper starts. The socket's queue keeps them open until the
/// keeper receives them.
fn spawn(held: &[OwnedFd], control_pids: impl Iterator<Item = i32>) -> io::Result<Child> {
    let (ours, theirs) = UnixDatagram::pair()?;
    let numbers: Vec<_> = held.iter().map(AsRawFd::as_raw_fd).collect();
    let (data, rights) = ([IoSlice::new(b"1")], [ControlMessage::ScmRights(&numbers)]);
    sendmsg::<()>(ours.as_raw_fd(), &data, &rights, MsgFlags::MSG_DONTWAIT, None)?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0("mps-shim").arg(keeper::VERB).args(control_pids.map(|pid| pid.to_string()));
    command
        .current_dir("/")
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    Ok(Child::spawn(in_new_session(&mut command))?.surviving_drop())
}
