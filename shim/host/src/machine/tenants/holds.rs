//! How long a dead client's memory stays mapped, when it has really gone, and the record of its
//! departure.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::time::Duration;

use mps_shim_protocol::Departure;
use mps_shim_protocol::status::host::Departed;

use super::client::{Client, Presence};
use super::stuck::end_of_stuck_hold;
use super::{News, Shim, Tenants};
use crate::machine::event::Action;
use crate::machine::facts::{ClientId, Time, seconds};
use crate::machine::turn::Turn;

/// The driver must have freed the memory before the next job has its context, some 130 ms after it
/// attaches. At 100 ms it sometimes has not.
const SHORTEST_HOLD: Duration = Duration::from_millis(20);
/// A client's exit may be reported this long after the next client has attached.
const LATE_EXIT: Duration = Duration::from_millis(100);
/// How long we wait for an exit status or a shim's report, which can come after the server's line.
const LATE_REPORT: Duration = Duration::from_secs(2);
/// An exit that waits for its queue can keep the memory mapped this long without us.
const LONGEST_EXIT: Duration = Duration::from_secs(3);
/// The `--crash-hold` that is assumed for an older shim that does not report its own.
const ASSUMED_CRASH_HOLD: Duration = Duration::from_secs(60);
/// How much longer than its `--crash-hold` a shim is waited for, since its container may be paused.
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// A client or a shim is remembered this long after the memory has gone, since a fault may follow.
const REMEMBERED: Duration = Duration::from_secs(3);
const DEPARTURES_KEPT: usize = 200;

impl Tenants {
    pub(super) fn copy_uvm_descriptors(&self, id: ClientId, turn: &mut Turn) {
        let is_wanted =
            |it: &Client| it.is_attached() && it.tenant.is_some() && it.identity.pid > 0;
        if !turn.rules.hold.is_zero() && self.clients.get(&id).is_some_and(is_wanted) {
            turn.act(Action::CopyUvmDescriptors(id));
        }
    }

    pub fn descriptors_copied(
        &mut self,
        id: ClientId,
        result: Result<(), String>,
        turn: &mut Turn,
    ) {
        let Some(client) = self.clients.get_mut(&id).filter(|it| !it.is_released()) else { return };
        match result {
            Ok(()) if client.has_descriptors => {}
            Ok(()) => {
                client.has_descriptors = true;
                self.tell_shim_if_covered(id, turn);
            }
            Err(_) if client.has_descriptors || !client.is_attached() => {}
            Err(_) if self.has_warned_of_rights => {}
            Err(cause) => {
                self.has_warned_of_rights = true;
                tracing::warn!(
                    cause,
                    "cannot take clients' descriptors, so those with no shim are not covered; run \
                     the daemon as root with CAP_SYS_PTRACE, on Linux 5.6 or later"
                );
            }
        }
    }

    /// Records departures, and ends the holds whose time is up.
    pub fn settle(&mut self, turn: &mut Turn) {
        let departed = self.clients.iter().filter_map(|(&id, client)| match client.presence {
            Presence::Attached => None,
            Presence::Departed { at } | Presence::Released { departed: at, .. } => Some((id, at)),
        });
        for (id, departed) in departed.collect::<Vec<_>>() {
            let client = &self.clients[&id];
            let awaits_its_shim = client.introduction.is_some() && self.shim_of(client).is_some();
            let is_told = client.reported.is_some() || (client.has_ended && !awaits_its_shim);
            let recorded = if is_told { departed } else { departed + LATE_REPORT };
            let released = match (client.has_descriptors, client.has_ended) {
                _ if client.has_stuck_hold() => end_of_stuck_hold(departed, &turn.rules),
                (true, _) => Some(self.end_of_hold(client, departed, turn.rules.hold)),
                (false, true) => Some(departed),
                (false, false) => Some(recorded),
            };
            if let Some(released) = released.filter(|_| !client.is_released()) {
                self.release_at(id, departed, released, turn);
            }
            turn.wake_at(recorded);
            if turn.now >= recorded {
                self.record_departure(id, departed, turn);
            }
        }
        self.begin_stuck_holds(turn);
    }

    pub(super) fn release_at(&mut self, id: ClientId, departed: Time, due: Time, turn: &mut Turn) {
        let Some(client) = self.clients.get_mut(&id).filter(|_| turn.now >= due) else {
            return turn.wake_at(due);
        };
        client.presence = Presence::Released { departed, at: turn.now };
        turn.act(Action::Release(id));
        self.news.extend(client.tenant.map(|_| News::Released { group: client.group }));
    }

    /// A client that left by itself has usually finished its work, but cannot say so. It keeps its
    /// hold only until another client comes that may need its memory.
    fn end_of_hold(&self, client: &Client, departed: Time, hold: Duration) -> Time {
        let is_next_job = |other: &Client| {
            let is_same_process = other.identity.pid == client.identity.pid;
            other.tenant.is_some()
                && other.is_attached()
                && other.group == client.group
                && other.arrived >= departed.saturating_sub(LATE_EXIT).max(client.arrived)
                && (client.has_ended || is_same_process)
        };
        if client.is_drained() || client.poisoned.is_some() {
            departed
        } else if client.left_by_itself() && self.clients.values().any(is_next_job) {
            departed + hold.min(SHORTEST_HOLD)
        } else {
            departed + hold
        }
    }

    fn record_departure(&mut self, id: ClientId, departed: Time, turn: &Turn) {
        let Some(client) = self.clients.get_mut(&id).filter(|it| !it.is_in_history) else { return };
        client.is_in_history = true;
        let Some(tenant) = client.tenant.and_then(|id| self.tenants.get(&id)) else { return };
        let how = client.departure();
        let key = (client.group, how.map_or("unknown", Departure::name));
        *self.departure_counts.entry(key).or_default() += 1;
        if self.departures.len() >= DEPARTURES_KEPT {
            self.departures.pop_front();
        }
        self.departures.push_back(Departed {
            unix_seconds: seconds(Time::ZERO, departed),
            gpu: turn.gpu(client.group).into(),
            tenant: tenant.name.name.clone(),
            project: tenant.name.project.clone(),
            allocation: tenant.allocation(),
            pid: client.identity.pid,
            how,
            covered: client.has_descriptors,
        });
    }

    /// The times at which its memory may have been unmapped while its work still ran. That happens
    /// at the last close of its descriptors, and ours need not be the last.
    pub(super) fn exposure(&self, client: &Client) -> Option<RangeInclusive<Time>> {
        let has_had_no_context = client.gpus().is_some_and(|gpus| gpus.is_empty());
        if client.is_drained() || client.identity.is_probe || has_had_no_context {
            return None;
        }
        let (departed, earliest, our_release) = match (client.presence, client.has_descriptors) {
            (Presence::Attached, _) | (Presence::Departed { .. }, true) => return None,
            (Presence::Released { departed, at }, true) => (departed, at, at),
            (Presence::Departed { at } | Presence::Released { departed: at, .. }, false) => {
                (at, Time::ZERO, at + LONGEST_EXIT)
            }
        };
        // A process that lives on after an `exec` may be listed because its next program is a
        // client too.
        let last_child_exit = if client.has_ended { client.listed_until } else { Time::ZERO };
        let shim_release = self.latest_release_by_shim(client, departed);
        Some(earliest..=our_release.max(last_child_exit).max(shim_release))
    }

    /// The latest time at which a shim may close its copies of the client's descriptors. A client
    /// that was never identified may have belonged to any shim of the group.
    fn latest_release_by_shim(&self, client: &Client, departed: Time) -> Time {
        let end = |shim: &Shim| {
            let hold = match shim.request.crash_hold_millis.map(Duration::from_millis) {
                Some(hold) if client.introduction.is_some() => hold + LONGEST_PAUSE,
                hold => hold.unwrap_or(ASSUMED_CRASH_HOLD),
            };
            client.released_by_shim.unwrap_or(departed + hold).min(shim.left.unwrap_or(Time::MAX))
        };
        let end = match self.tenant_of(client) {
            Some(tenant) => tenant.shim.as_ref().map(end),
            None => {
                let shims = self.tenants.values().filter_map(|tenant| tenant.shim.as_ref());
                shims.filter(|shim| shim.group == client.group).map(end).max()
            }
        };
        end.unwrap_or(departed)
    }

    /// A client that its server still lists is kept. Otherwise the next owner of its pid would be taken
    /// for it, and could be evicted.
    pub fn forget_departed_clients(&mut self, turn: &mut Turn) {
        let mut forgotten = Vec::new();
        for (&id, client) in &self.clients {
            let Presence::Released { at, .. } = client.presence else { continue };
            if (client.is_listed() && client.has_ended) || !client.is_in_history {
                continue;
            }
            let exposure = self.exposure(client).filter(|_| client.poisoned.is_none());
            let due = exposure.map_or(at, |times| at.max(*times.end())) + REMEMBERED;
            turn.wake_at(due);
            forgotten.extend((turn.now >= due).then_some(id));
        }
        forgotten.iter().for_each(|id| _ = self.clients.remove(id));
        let owners: BTreeSet<_> = self.clients.values().filter_map(|it| it.tenant).collect();
        self.tenants.retain(|id, tenant| {
            let due = match &tenant.shim {
                Some(Shim { left: None, .. }) => return true,
                Some(Shim { left: Some(left), .. }) => *left + REMEMBERED,
                None => Time::ZERO,
            };
            turn.wake_at(due);
            turn.now < due || owners.contains(id)
        });
    }
}
