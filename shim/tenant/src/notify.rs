//! The `sd_notify` protocol: what the workload says to the shim, and the shim to its own manager.

use std::io;
use std::time::Duration;

use mps_shim_linux::packet::{self, Packet};
use mps_shim_linux::procfs;
use mps_shim_policy::{Event, Note};
use mps_shim_serve::notify as upward;
use nix::sys::socket::sockopt::PassCred;
use nix::sys::socket::{SockType, UnixCredentials, setsockopt};
use nix::unistd::{Pid, Uid, geteuid};

use super::input::{Input, Inputs};
use super::sockets;
use super::tenant::Tenant;

/// As in systemd.
const MAX_MESSAGE: usize = 4096;
/// Asked of our manager on top of the deadline, for the exit that follows SIGKILL.
const EXIT_ALLOWANCE: Duration = Duration::from_secs(3);

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BadMessage {
    #[error("it is longer than {MAX_MESSAGE} bytes; shorten it")]
    Oversized,
    #[error("it is not UTF-8 text")]
    NotText,
    #[error("{0:?} is not of the form NAME=VALUE")]
    NoAssignment(String),
    #[error("EXTEND_TIMEOUT_USEC is {0:?}; give a whole number of microseconds")]
    BadTime(String),
}

/// Gives the value of `NOTIFY_SOCKET`.
pub(crate) fn listen(inputs: Inputs) -> io::Result<String> {
    let (socket, name) = sockets::bound("notify", SockType::Datagram)?;
    setsockopt(&socket, PassCred, &true)?;
    let socket = packet::watched(socket)?;
    tokio::task::spawn_local(async move {
        while let Ok(packet) = sockets::receive(&socket, MAX_MESSAGE).await {
            let _ = inputs.send(Input::FromWorkload(packet));
        }
    });
    Ok(format!("@{name}"))
}

pub(crate) fn read(packet: &Packet, tenant: &Tenant) -> Vec<Event> {
    let Some(sender) = packet.sender.filter(|sender| is_of_tenant(sender, tenant)) else {
        tracing::debug!("ignored an sd_notify message from outside the tenant");
        return Vec::new();
    };
    let mut events = Vec::new();
    for line in parse(&packet.bytes) {
        match &line {
            Ok(Event::WorkloadStatus(text)) => upward::send(&format!("STATUS={text}")),
            Ok(Event::WorkloadStopping) => upward::send("STOPPING=1"),
            Ok(Event::WorkloadReady) if tenant.waits_for_ready => upward::send("READY=1"),
            Ok(_) => {}
            Err(error) => tracing::error!(
                pid = sender.pid(),
                reason = error.to_string(),
                "ignored an sd_notify message"
            ),
        }
        events.extend(line);
    }
    events
}

pub(crate) fn pass_upward(note: &Note, tenant: &Tenant) {
    let extend = |&deadline_in| {
        format!("EXTEND_TIMEOUT_USEC={}", (EXIT_ALLOWANCE + deadline_in).as_micros())
    };
    match note {
        // A manager that is told of a stop would not let the workload be restarted in place.
        Note::Stopping { cause, .. } if tenant.machine.borrow().will_restart() => {
            upward::send(&format!("STATUS=restarting: {cause}"))
        }
        Note::Stopping { cause, deadline_in } => {
            upward::send(&format!("STOPPING=1\nSTATUS=stopping: {cause}\n{}", extend(deadline_in)))
        }
        Note::Extended { deadline_in, .. } => upward::send(&extend(deadline_in)),
        _ => {}
    }
}

/// A sender such as `systemd-notify` may have exited before we look, and is then judged by its uid
/// alone.
fn is_of_tenant(sender: &UnixCredentials, tenant: &Tenant) -> bool {
    let (pid, uid) = (Pid::from_raw(sender.pid()), Uid::from_raw(sender.uid()));
    let has_our_uid = uid == geteuid() || tenant.user.is_some_and(|user| user.uid == uid);
    // The pid is 0 for a sender in a pid namespace that we cannot see into.
    sender.pid() != 0
        && (tenant.machine.borrow().main_process() == Some(pid)
            || tenant.processes.borrow_mut().find(pid).is_some()
            || has_our_uid && procfs::has_ended(pid))
}

/// Names that we do not know are skipped, as the protocol asks.
pub fn parse(message: &[u8]) -> Vec<Result<Event, BadMessage>> {
    let text = match str::from_utf8(message) {
        _ if message.len() > MAX_MESSAGE => return vec![Err(BadMessage::Oversized)],
        Ok(text) => text.trim_end_matches('\0'),
        Err(_) => return vec![Err(BadMessage::NotText)],
    };
    let event =
        |line: &str| match line.split_once('=').map(|(name, value)| (name.trim(), value.trim())) {
            Some(("READY", "1")) => Some(Ok(Event::WorkloadReady)),
            Some(("STOPPING", "1")) => Some(Ok(Event::WorkloadStopping)),
            Some(("STATUS", text)) => Some(Ok(Event::WorkloadStatus(text.into()))),
            Some(("EXTEND_TIMEOUT_USEC", time)) => Some(match time.parse() {
                Ok(micros) => Ok(Event::ExtendTimeout(Duration::from_micros(micros))),
                Err(_) => Err(BadMessage::BadTime(time.into())),
            }),
            Some(_) => None,
            None => Some(Err(BadMessage::NoAssignment(line.into()))),
        };
    text.lines().filter(|line| !line.trim().is_empty()).filter_map(event).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_bad_line_does_not_lose_the_good_ones() {
        let lines = parse(b"EXTEND_TIMEOUT_USEC=5s\nWATCHDOG=1\r\nSTATUS=a=b\n\nREADY=1\0");
        assert!(matches!(
            &lines[..],
            [Err(BadMessage::BadTime(_)), Ok(Event::WorkloadStatus(status)), Ok(Event::WorkloadReady)] if status == "a=b"
        ));
    }

    proptest! {
        #[test]
        fn a_status_never_spans_lines(text in "(STATUS=|READY=1|\n|\r|.){0,20}") {
            for line in parse(text.as_bytes()) {
                if let Ok(Event::WorkloadStatus(status)) = line {
                    prop_assert!(!status.contains('\n'));
                }
            }
        }
    }
}
