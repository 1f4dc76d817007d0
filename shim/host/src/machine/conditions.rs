//! Gathers what one module needs to know from the others before it can decide.

use std::collections::BTreeSet;

use mps_shim_protocol::Gpu;
use mps_shim_protocol::operator::Picked;
use mps_shim_protocol::share::Share;
use mps_shim_protocol::status::daemon::State;

use super::Machine;
use super::admission::{Conditions, Offer, Room};
use super::blame::Blame;
use super::capacity::Capacity;
use super::facts::{Figures, Group, Holds, Place, Restricted, ServerId, ShimId, TenantName, Time};
use super::life::{Life, Progress};
use super::servers::{Availability, Demand, GroupDemand, Servers};
use super::tenants::Tenants;
use crate::options::Rules;

/// A read-only view of the other modules, which admission consults.
pub struct OtherModules<'a> {
    pub rules: &'a Rules,
    pub groups: &'a [Group],
    pub tenants: &'a Tenants,
    pub servers: &'a Servers,
    pub capacity: &'a Capacity,
    pub blame: &'a Blame,
    pub life: &'a Life,
}

impl Conditions for OtherModules<'_> {
    fn groups(&self) -> &[Group] {
        self.groups
    }

    fn restriction(&self, name: &TenantName) -> Option<Restricted> {
        self.blame.restriction(name)
    }

    fn why_closed(&self, group: usize) -> Option<String> {
        if self.life.stop_deadline().is_some() {
            Some("the host's daemon is stopping".into())
        } else if self.blame.is_inquiring(group) {
            Some("the GPU has just faulted".into())
        } else {
            self.capacity.breakdown(group).map(|breakdown| breakdown.reason)
        }
    }

    fn offer(&self, place: &Place) -> Offer {
        let (server, looks_ready) = match self.servers.availability(place) {
            Availability::Open { server, looks_ready } => (server, looks_ready),
            Availability::Starting => return Offer::Starting,
            Availability::Failed(why) => return Offer::Failed(why),
        };
        let occupancy = self.tenants.occupancy_of(server);
        let slots = self.capacity.slots(server, &self.groups[place.group]);
        let free_slots = slots.saturating_sub(slots_in_use(server, self.tenants, self.servers));
        // The last slot is never counted on, since a probe may be about to take it.
        let sure_slots = free_slots.saturating_sub(occupancy.contexts_to_come + 1);
        let clients = self.tenants.attached_pids(place.group);
        Offer::Open(Room {
            free_slots,
            sure_slots: if looks_ready { sure_slots } else { 0 },
            sure_contexts: self.capacity.contexts_that_fit(place.group, &clients, self.rules),
        })
    }

    fn shims_with_clients(&self, group: usize) -> BTreeSet<ShimId> {
        self.tenants.shims_with_clients(group)
    }

    fn shims_with_contexts(&self, group: usize) -> BTreeSet<ShimId> {
        self.tenants.shims_with_contexts(group)
    }

    fn state(&self, group: usize) -> String {
        match self.capacity.breakdown(group) {
            _ if self.life.stop_deadline().is_some() => "stopping".into(),
            Some(breakdown) => breakdown.state.to_string(),
            None => self.servers.condition(group, self.rules).0.to_string(),
        }
    }

    fn takes_picks(&self, group: usize) -> bool {
        [State::Ready, State::Busy].map(|state| state.to_string()).contains(&self.state(group))
    }

    fn figures(&self, gpu: &Gpu, now: Time) -> Figures {
        let mut figures = self.capacity.figures(gpu, now);
        if let (Figures::Known(card), Some(usage)) =
            (&mut figures, self.capacity.last_known_usage(gpu))
        {
            card.uses = self.tenants.memory_uses(usage);
        }
        figures
    }

    fn has_memory(&self, shim: ShimId) -> bool {
        self.tenants.has_memory(shim)
    }

    fn holds_of(&self, shim: ShimId) -> Holds {
        self.tenants.holds_of(shim)
    }

    fn shims_not_bounded_by_a_cap(&self) -> BTreeSet<ShimId> {
        self.tenants.shims_not_bounded_by_a_cap()
    }

    fn tenant_count(&self, group: usize) -> usize {
        self.tenants.count_on(group)
    }
}

/// The slots in use on the server's fullest GPU. A client outside our pid namespace is assumed to
/// have one context there.
pub fn slots_in_use(server: ServerId, tenants: &Tenants, servers: &Servers) -> usize {
    tenants.contexts_on_fullest_gpu(server) + servers.unseen_clients_of(server)
}

impl Machine {
    /// Leases one of the choices, each a set of GPUs, to a container that is about to be made.
    pub fn pick(&mut self, choices: &[Vec<Gpu>], share: Share, now: Time) -> Picked {
        let default_budget = self.rules.default_budget;
        let (admission, others) = self.admission_and_others();
        admission.pick(choices, share, default_budget, &others, now)
    }

    /// The largest budget that one card of the group would take now.
    pub(super) fn available_bytes(&self, group: usize, gpu: &Gpu, now: Time) -> Option<u64> {
        let Self { rules, groups, tenants, servers, capacity, blame, life, .. } = self;
        let others = OtherModules { rules, groups, tenants, servers, capacity, blame, life };
        let Figures::Known(card) = others.figures(gpu, now) else { return None };
        Some(self.admission.available_bytes(group, &card, groups))
    }

    pub(super) fn demand(&mut self) -> Demand {
        let default_budget = self.rules.default_budget;
        let (admission, others) = self.admission_and_others();
        let places = admission.places_in_use(default_budget, &others);
        let of_group = |(index, group)| GroupDemand {
            is_evacuating: self.admission.is_evacuating(group),
            is_broken: self.capacity.breakdown(index).is_some(),
            why_no_second_server: self.capacity.why_no_second_server(index),
            may_have_unknown_clients: self.servers.lacks_a_client_list(index)
                && self.capacity.may_have_outsiders(index, &self.tenants.known_pids()),
        };
        Demand {
            stop_deadline: self.life.stop_deadline(),
            places,
            occupancy: self.tenants.occupancy(),
            groups: self.groups.iter().enumerate().map(of_group).collect(),
        }
    }

    /// The groups that are being evacuated, and have no server or held client left.
    pub(super) fn vacated_groups(&self) -> BTreeSet<usize> {
        let is_vacated = |&group: &usize| {
            self.admission.is_evacuating(&self.groups[group])
                && !self.servers.has_any(group)
                && self.tenants.has_released_all(group)
        };
        (0..self.groups.len()).filter(is_vacated).collect()
    }

    pub(super) fn progress(&self) -> Progress {
        let needs_no_server = |group| {
            self.admission.is_evacuating(&self.groups[group])
                || self.capacity.breakdown(group).is_some()
        };
        Progress {
            start: self.servers.outcome_of_start(self.groups.len(), needs_no_server),
            are_servers_settled: self.servers.are_settled(self.rules.keep_servers),
            is_holding: self.tenants.is_holding(),
        }
    }
}
