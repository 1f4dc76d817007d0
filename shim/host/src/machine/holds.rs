//! How long a dead client's memory stays mapped, and the record of its departure.

use std::sync::Once;
use std::time::Duration;

use mps_shim_protocol::Departure;
use mps_shim_protocol::status::host::Departed;

use super::Machine;
use super::blame::LONGEST_DOUBT;
use super::clients::Client;
use super::event::{Action, ClientId, Time};

/// The driver must have freed the memory before the next job has its context, some 130 ms after it
/// attaches. At 100 ms it sometimes has not.
pub const SHORTEST_HOLD: Duration = Duration::from_millis(20);
/// Word of a departure can come this much after that of the next job's arrival.
const LATE_NEWS: Duration = Duration::from_millis(100);
/// For an exit status or a shim's word, which can come after the server's.
const LAST_WORD: Duration = Duration::from_secs(2);
const DEPARTURES_KEPT: usize = 200;

impl Client {
    /// Known to have no work on the GPU.
    pub(super) fn is_drained(&self) -> bool {
        matches!(self.reported, Some(Departure::Exited | Departure::Drained | Departure::Poisoned))
    }

    pub(super) fn was_killed(&self) -> bool {
        match self.status {
            Some(status) => status.code().is_none(),
            // Its shim would have said so, had it left in good order.
            None => self.number.is_some() && !self.is_drained(),
        }
    }

    fn departure(&self) -> Option<Departure> {
        self.reported.or(match self.status {
            _ if self.was_killed() => Some(Departure::Abrupt),
            _ if self.poisoned.is_some() => Some(Departure::Poisoned),
            Some(_) => Some(Departure::Exited),
            None => None,
        })
    }
}

impl Machine {
    pub(super) fn cover(&mut self, id: ClientId) {
        let is_wanted = |it: &Client| it.is_attached() && it.is_tenant_s() && it.identity.pid > 0;
        if !self.rules.hold.is_zero() && self.clients.get(&id).is_some_and(is_wanted) {
            self.actions.push(Action::Cover(id));
        }
    }

    pub(super) fn covered(&mut self, id: ClientId, result: Result<(), String>) {
        static WARNED: Once = Once::new();
        let Some(client) = self.clients.get_mut(&id).filter(|it| it.released.is_none()) else {
            return;
        };
        match result {
            Ok(()) => client.is_covered = true,
            Err(_) if client.is_covered || !client.is_attached() => {}
            Err(cause) => WARNED.call_once(|| {
                tracing::warn!(
                    cause,
                    "cannot take clients' descriptors, so those with no shim are not covered; run \
                     the daemon as root with CAP_SYS_PTRACE, on Linux 5.6 or later"
                )
            }),
        }
    }

    pub(super) fn settle_holds(&mut self) {
        let gone = self.clients.iter().filter_map(|(&id, client)| Some((id, client.gone?)));
        for (id, gone) in gone.collect::<Vec<_>>() {
            let client = &self.clients[&id];
            let is_told = client.reported.is_some()
                || (client.has_ended && client.number.and(client.shim).is_none());
            let is_settled = is_told || self.has_come(gone + LAST_WORD);
            if is_settled {
                self.record_departure(id, gone);
            }
            let client = &self.clients[&id];
            let is_due = match (client.is_covered, client.has_ended) {
                _ if client.released.is_some() => false,
                (true, _) => self.has_come(self.end_of_hold(client, gone)),
                (false, has_ended) => has_ended || is_settled,
            };
            if is_due {
                self.clients.entry(id).and_modify(|client| client.released = Some(self.now));
                self.actions.push(Action::Release(id));
            }
            if self.clients[&id].released.is_some_and(|time| self.has_come(time + LONGEST_DOUBT))
                && !self.is_listed_after_its_end(&self.clients[&id])
            {
                self.clients.remove(&id);
            }
        }
    }

    /// A forked child can keep the connection open. Were such a client forgotten, the next owner of
    /// its pid would be taken for it, and could be evicted.
    fn is_listed_after_its_end(&self, client: &Client) -> bool {
        let servers = client.servers.iter().filter_map(|id| self.servers.get(id));
        client.has_ended
            && servers.flat_map(|it| it.listed_clients()).any(|pid| pid == client.identity.pid)
            && client.identity.pid > 0
    }

    /// One that left by itself has usually finished its work, but cannot say so. It keeps its hold
    /// only until another client comes that may need its memory.
    pub(super) fn end_of_hold(&self, client: &Client, gone: Time) -> Time {
        let is_next_job = |other: &Client| {
            let is_same_process = other.identity.pid == client.identity.pid;
            other.is_tenant_s()
                && other.is_attached()
                && other.group == client.group
                && other.arrived >= gone.saturating_sub(LATE_NEWS).max(client.arrived)
                && (client.has_ended || is_same_process)
        };
        if client.is_drained() || client.poisoned.is_some() {
            gone
        } else if !client.was_killed() && self.clients.values().any(is_next_job) {
            gone + self.rules.hold.min(SHORTEST_HOLD)
        } else {
            gone + self.rules.hold
        }
    }

    fn record_departure(&mut self, id: ClientId, gone: Time) {
        let Some(client) = self.clients.get_mut(&id).filter(|it| !it.is_recorded) else { return };
        client.is_recorded = true;
        if !client.is_tenant_s() {
            return;
        }
        let (group, how) = (&mut self.groups[client.group], client.departure());
        *group.counts.departures.entry(how.map_or("unknown", Departure::name)).or_default() += 1;
        if self.departures.len() == DEPARTURES_KEPT {
            self.departures.pop_front();
        }
        self.departures.push_back(Departed {
            unix_seconds: gone.as_secs_f64(),
            gpu: group.uuid().into(),
            tenant: client.tenant.clone(),
            pid: client.identity.pid,
            how,
            covered: client.is_covered,
        });
    }
}
