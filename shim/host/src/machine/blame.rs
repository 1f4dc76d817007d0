//! Whose fault it was. After a bad kernel the server's log names the right client, but after a death
//! with work in flight it names a bystander.

use std::collections::BTreeSet;
use std::mem;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use mps_shim_protocol::host::{Blame, Directive};
use mps_shim_protocol::status::host::Fault;
use nix::sys::signal::Signal;
use tracing::warn;

use super::Machine;
use super::clients::Client;
use super::event::{Action, ClientId, Place, ServerId, Time};

/// For the clients that came with the same lines of the log to be identified.
const INTRODUCTIONS: Duration = Duration::from_millis(5);
/// The fault of a death that we did not cover can be logged before that death is.
const LATE_DEATHS: Duration = Duration::from_millis(250);
/// Work faults this soon after its memory is unmapped.
const CONSEQUENCE: Duration = Duration::from_millis(500);
/// Where we held nothing, an exit's wait or a shim's hold may have kept the memory this long.
pub const LONGEST_DOUBT: Duration = Duration::from_secs(3);

/// A fault that has no verdict yet.
pub struct Inquiry {
    pub place: Place,
    server: ServerId,
    began: Time,
    named_pid: Option<i32>,
    was_unwatched: bool,
    attached: Vec<ClientId>,
}

#[derive(PartialEq)]
enum Suspicion {
    /// It was killed, and its memory went just before the fault.
    Strong,
    Weak,
}

impl Machine {
    pub(super) fn faulted(&mut self, id: ServerId) {
        let Some(server) = self.servers.get_mut(&id) else { return };
        server.check_soon();
        let (place, named_pid) = (server.place.clone(), server.named.take());
        let (group, was_unwatched) = (&mut self.groups[place.group], server.is_catching_up);
        group.counts.faults += 1;
        group.blamed_pid = named_pid.or(group.blamed_pid);
        let attached =
            self.clients.iter().filter(|(_, it)| it.is_attached() && it.servers.contains(&id));
        let attached = attached.map(|(&id, _)| id).collect();
        let (server, began) = (id, self.now);
        self.inquiries.push(Inquiry { place, server, began, named_pid, was_unwatched, attached });
    }

    pub(super) fn server_died(&mut self, id: ServerId, pid: i32) {
        let Some(server) = self.servers.get_mut(&id).filter(|it| it.is_serving()) else { return };
        server.check_soon();
        let place = server.place.clone();
        // A single-user server makes way for one of another uid when it is idle.
        if server.watched != Some(pid) || !(self.rules.multi_user || self.is_occupied(id)) {
            return;
        }
        let (cause, victims) = ("the MPS server died", names(self.clients_of(id)));
        self.lose_clients(id, cause);
        self.groups[place.group].counts.faults += 1;
        self.conclude(&place, self.now, None, cause, victims, None);
    }

    pub(super) fn settle_inquiries(&mut self) {
        for inquiry in mem::take(&mut self.inquiries) {
            let mut attached = inquiry.attached.iter().filter_map(|id| self.clients.get(id));
            let all_covered = attached.all(|client| client.is_covered || client.identity.is_probe);
            if self.has_come(inquiry.began + if all_covered { INTRODUCTIONS } else { LATE_DEATHS })
            {
                self.judge(&inquiry);
            } else {
                self.inquiries.push(inquiry);
            }
        }
    }

    fn judge(&mut self, inquiry: &Inquiry) {
        let (culprit, cause) = self.culprit(inquiry);
        let (name, own_shim) =
            (culprit.map(|it| it.tenant.clone()), culprit.and_then(|it| it.shim));
        let attached = inquiry.attached.iter().filter_map(|id| self.clients.get(id));
        let victims = names(attached.clone().filter(|it| Some(&it.tenant) != name.as_ref()));
        for shim in attached.filter_map(|it| it.shim).chain(own_shim).collect::<BTreeSet<_>>() {
            let blame = match &name {
                _ if Some(shim) == own_shim => Blame::You,
                Some(name) => Blame::Tenant(name.clone()),
                None => Blame::Unknown,
            };
            self.actions.push(Action::Tell(shim, Directive::Blame(blame)));
        }
        self.conclude(&inquiry.place, inquiry.began, name, cause, victims, inquiry.named_pid);
    }

    fn culprit(&self, inquiry: &Inquiry) -> (Option<&Client>, &'static str) {
        if inquiry.was_unwatched {
            return (None, "it happened between two daemons, when no death was seen or held");
        }
        // One that ended before it could be identified is a suspect too, though never a culprit.
        let counts = |it: &Client| it.is_tenant_s() || (it.tenant.is_empty() && it.has_had_context);
        let present = (self.clients.iter().rev())
            .filter(|(_, it)| it.servers.contains(&inquiry.server) && counts(it));
        let named = (present.clone().map(|(_, it)| it))
            .find(|it| it.is_tenant_s() && inquiry.named_pid == Some(it.identity.pid))
            .filter(|it| it.identity.pid > 0);
        let suspects: Vec<_> =
            present.filter_map(|(&id, it)| Some((it, suspicion(id, it, inquiry)?))).collect();
        let all_are_with = |one: &Client| suspects.iter().all(|(it, _)| it.tenant == one.tenant);
        let dead = suspects.iter().find(|(_, how)| *how == Suspicion::Strong).map(|(it, _)| *it);
        match (dead, named) {
            (Some(dead), _) if all_are_with(dead) => (Some(dead), "it died with work in flight"),
            (_, Some(named)) if all_are_with(named) => (Some(named), "the server's log names it"),
            _ if suspects.is_empty() => (None, "the server's log names no client that is known"),
            _ => (None, "a client left at the same time, perhaps with work in flight"),
        }
    }

    fn conclude(
        &mut self,
        place: &Place,
        time: Time,
        culprit: Option<String>,
        cause: &str,
        victims: Vec<String>,
        blamed_pid: Option<i32>,
    ) {
        let (gpu, cell) = (self.groups[place.group].uuid().to_owned(), place.cell.clone());
        let shown = culprit.as_deref().unwrap_or("unknown");
        warn!(gpu, cell, culprit = shown, cause, blamed_pid, ?victims, "a server has faulted");
        let (unix_seconds, cause) = (time.as_secs_f64(), cause.into());
        let fault = Fault { unix_seconds, gpu, cell, culprit, cause, victims };
        self.ledger.record(fault, time, self.rules.on_culprit);
    }
}

fn suspicion(id: ClientId, client: &Client, inquiry: &Inquiry) -> Option<Suspicion> {
    let gone = client.gone.filter(|_| !client.is_drained())?;
    let by_its_end = if client.was_killed() { Suspicion::Strong } else { Suspicion::Weak };
    if client.poisoned.is_some_and(|time| time < inquiry.began) {
        None
    } else if client.is_covered {
        let unmapped = client.released.filter(|&time| time < inquiry.began)?;
        (inquiry.began <= unmapped + CONSEQUENCE).then_some(by_its_end)
    } else if inquiry.attached.contains(&id) {
        // A victim leaves at this time too, with an error status or by an uncaught exception.
        let has_failed = client.status.is_some_and(|status| {
            status.code().is_some_and(|code| code != 0)
                || status.signal() == Some(Signal::SIGABRT as i32)
        });
        (!has_failed).then_some(by_its_end)
    } else if inquiry.began <= gone + CONSEQUENCE {
        Some(by_its_end)
    } else {
        Some(Suspicion::Weak)
    }
}

fn names<'a>(clients: impl Iterator<Item = &'a Client>) -> Vec<String> {
    let names = clients.filter(|client| client.is_tenant_s()).map(|client| client.tenant.clone());
    names.collect::<BTreeSet<_>>().into_iter().collect()
}
