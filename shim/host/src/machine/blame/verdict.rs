//! Whose fault it was, from the recorded departures and the server's log.
//!
//! After a bad kernel the log names the right client. After a death with work in flight it names a
//! bystander, in the same words. And nothing tells us whether a dead client had work in flight. So
//! the log is believed only where no other tenant's death could explain the fault.

use std::collections::BTreeSet;
use std::time::Duration;

use mps_shim_protocol::Gpu;

use crate::machine::facts::{ClientId, Involved, ServerFault, TenantId, TenantName, Time};

/// Work faults within this time after its memory is unmapped.
const LONGEST_DELAY: Duration = Duration::from_millis(500);

/// A fault that has no verdict yet.
pub struct Inquiry {
    pub fault: ServerFault,
    /// The fault happened between `not_before` and `seen`.
    pub not_before: Time,
    pub seen: Time,
    /// The GPUs that faulted, or `None` if it may be any of the server's.
    pub gpus: Option<BTreeSet<Gpu>>,
    /// The clients that were attached when the fault was seen.
    pub attached: Vec<ClientId>,
}

#[derive(Debug)]
pub struct Verdict {
    pub culprit: Option<(TenantId, TenantName)>,
    pub cause: &'static str,
    /// Tenants whose deaths could explain a fault that has no culprit.
    pub suspects: BTreeSet<TenantName>,
    pub victims: BTreeSet<TenantName>,
}

impl Inquiry {
    pub fn verdict(&self, clients: &[Involved]) -> Verdict {
        let is_named = |it: &&Involved| it.pid > 0 && Some(it.pid) == self.fault.named_pid;
        let named = clients.iter().find(is_named).and_then(|client| client.tenant.as_ref());
        let deaths: Vec<_> =
            clients.iter().filter(|client| self.could_follow_from(client)).collect();
        let (culprit, cause) = match named {
            _ if self.fault.was_unwatched => {
                (None, "it happened while no daemon could see which clients died")
            }
            Some(named) if deaths.iter().all(|dead| dead.tenant.as_ref() == Some(named)) => {
                (Some(named.clone()), "the server's log names it")
            }
            _ if deaths.is_empty() => (None, "the server's log names no client that is known"),
            _ => (None, "a client left at the same time, perhaps with work in flight"),
        };
        let mut victims = names(self.present(clients));
        victims.retain(|victim| culprit.as_ref().is_none_or(|(_, name)| name != victim));
        let suspects = names(deaths.into_iter().filter(|_| culprit.is_none()));
        Verdict { culprit, cause, suspects, victims }
    }

    /// The clients that were attached when the fault was seen, and that the fault may have reached.
    pub fn present<'a>(&self, clients: &'a [Involved]) -> impl Iterator<Item = &'a Involved> {
        clients.iter().filter(|it| self.attached.contains(&it.client) && self.may_reach(it))
    }

    fn may_reach(&self, client: &Involved) -> bool {
        let both = self.gpus.as_ref().zip(client.gpus.as_ref());
        both.is_none_or(|(faulted, own)| !faulted.is_disjoint(own))
    }

    /// Whether this client's memory may have been unmapped just before the fault, while its work
    /// still ran.
    fn could_follow_from(&self, client: &Involved) -> bool {
        let Some(exposure) = &client.exposure else { return false };
        let had_no_work_left = client.poisoned.is_some_and(|time| time < self.not_before);
        *exposure.start() < self.seen
            && self.not_before <= exposure.end().saturating_add(LONGEST_DELAY)
            && client.arrived <= self.seen
            && self.may_reach(client)
            && !had_no_work_left
    }
}

pub fn names<'a>(clients: impl Iterator<Item = &'a Involved>) -> BTreeSet<TenantName> {
    clients.filter_map(|client| client.tenant.as_ref()).map(|(_, name)| name.clone()).collect()
}
