//! Who may start, and where. A request gets a lease on a server, waits with a reason, or is refused.

mod budgets;
mod cordons;
mod overruns;
mod picks;
mod queue;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use mps_shim_protocol::Gpu;
use mps_shim_protocol::host::{Admission, Directive, cell_name};
use mps_shim_protocol::status::host::{Restriction, Waiting};
use tracing::warn;

use self::budgets::{Inherited, Reservation};
use self::overruns::Overrun;
use self::picks::Pick;
use super::event::Action;
use super::facts::{
    Applicant, Figures, Group, Holds, PRIORITY_CELL, Place, Restricted, ShimId, TenantName, Time,
    cell_directory, isolation_cell, seconds,
};
use super::stored::{CordonNote, Maintenance};
use super::turn::Turn;

#[derive(Default)]
pub struct Admissions {
    /// Cordons and evacuations by GPU UUID. This may include GPUs that are not served now.
    maintenance: BTreeMap<String, Maintenance>,
    cordon_notes: BTreeMap<String, CordonNote>,
    requests: BTreeMap<ShimId, Request>,
    /// The oldest first.
    picks: VecDeque<Pick>,
    tickets_issued: u64,
    reservations: BTreeMap<ShimId, Reservation>,
    inherited: Vec<Inherited>,
    overruns: BTreeMap<Gpu, BTreeMap<ShimId, Overrun>>,
}

/// What admission needs to know of the rest of the daemon.
pub trait Conditions {
    fn groups(&self) -> &[Group];
    fn restriction(&self, name: &TenantName) -> Option<Restricted>;
    /// Why nobody may start on the group for now, apart from a cordon.
    fn why_closed(&self, group: usize) -> Option<String>;
    fn offer(&self, place: &Place) -> Offer;
    fn shims_with_clients(&self, group: usize) -> BTreeSet<ShimId>;
    fn shims_with_contexts(&self, group: usize) -> BTreeSet<ShimId>;
    /// The group's state as `ps` would show it, apart from a cordon.
    fn state(&self, group: usize) -> String;
    fn takes_picks(&self, group: usize) -> bool;
    fn tenant_count(&self, group: usize) -> usize;
    fn figures(&self, gpu: &Gpu, now: Time) -> Figures;
    /// Whether any client of the shim's tenant is attached or held.
    fn has_memory(&self, shim: ShimId) -> bool;
    fn holds_of(&self, shim: ShimId) -> Holds;
    fn shims_not_bounded_by_a_cap(&self) -> BTreeSet<ShimId>;
}

/// Whether a place has a server for newcomers, and how much room that server has.
#[derive(Clone)]
pub enum Offer {
    Open(Room),
    Starting,
    /// Why no server can be started there.
    Failed(String),
}

/// A server's free capacity, before leases are subtracted.
#[derive(Clone, Copy)]
pub struct Room {
    /// The slots that no context occupies.
    pub free_slots: usize,
    /// The free slots that a newcomer is sure to get, allowing for contexts that are about to be
    /// made.
    pub sure_slots: usize,
    /// How many more contexts the group's memory is sure to take.
    pub sure_contexts: usize,
}

/// The admission state of one registered shim.
struct Request {
    group: usize,
    tenant: Applicant,
    phase: Phase,
    /// The shim's place in the order of arrival, from when it asks to start until its workload
    /// runs.
    ticket: Option<Ticket>,
    /// When the shim first asked to start, and the GPUs that were picked for it, if any.
    arrival: Option<(Time, Vec<Gpu>)>,
}

#[derive(Clone, Copy)]
struct Ticket {
    number: u64,
    issued: Time,
    /// The shim has waited at a cordon, for memory, or behind queued shims. It waits for its turn
    /// with no deadline.
    is_queued: bool,
}

enum Phase {
    /// The shim has not asked to start, or has been refused.
    Idle,
    Waiting {
        told: Option<Admission>,
    },
    Leased(Lease),
    /// The shim has been told to stop.
    Stopping(Place),
}

struct Lease {
    place: Place,
    /// When the lease was granted, or when the workload began. Zero if an earlier daemon granted
    /// it.
    since: Time,
}

impl Admissions {
    pub fn new(
        maintenance: BTreeMap<String, Maintenance>,
        cordon_notes: BTreeMap<String, CordonNote>,
    ) -> Self {
        Self { maintenance, cordon_notes, ..Self::default() }
    }

    pub fn register(&mut self, shim: ShimId, group: usize, tenant: Applicant, turn: &Turn) {
        let request = Request { group, tenant, phase: Phase::Idle, ticket: None, arrival: None };
        self.requests.insert(shim, request);
        self.restore_reservation(shim, turn);
    }

    pub fn unregister(&mut self, shim: ShimId) {
        self.requests.remove(&shim);
    }

    /// A shim asks again whenever its gate fails, and keeps its ticket.
    pub fn ask(&mut self, shim: ShimId, turn: &Turn) {
        let earlier_ticket = self.take_earlier_ticket(shim, turn);
        let Some(request) = self.requests.get_mut(&shim) else { return };
        request.phase = Phase::Waiting { told: None };
        self.tickets_issued += 1;
        let number = earlier_ticket.unwrap_or(self.tickets_issued);
        request.ticket.get_or_insert(Ticket { number, issued: turn.now, is_queued: false });
        let (group, share) = (&turn.groups[request.group], request.tenant.share);
        (request.arrival).get_or_insert_with(|| {
            (turn.now, picks::claim(&mut self.picks, group, share, turn.now))
        });
    }

    /// Records that the shim's workload is running, in the cell that has this directory.
    pub fn runs(&mut self, shim: ShimId, directory: Option<String>, turn: &Turn) {
        self.take_earlier_ticket(shim, turn);
        let Some(request) = self.requests.get_mut(&shim) else { return };
        request.ticket = None;
        match &mut request.phase {
            Phase::Leased(lease) => lease.since = turn.now,
            Phase::Stopping(_) => {}
            // The workload started before this daemon did.
            Phase::Idle | Phase::Waiting { .. } => {
                let Applicant { name, cell, share, .. } = &request.tenant;
                // The workload already has its memory, so the budget is reserved even if it does
                // not fit.
                if let Some(bytes) = share.budget_bytes {
                    self.reservations.insert(shim, Reservation { group: request.group, bytes });
                }
                let asked = cell.as_deref().and_then(|cell| cell_name(cell).ok());
                let isolated = [&name.to_string(), &name.name].map(|it| isolation_cell(it));
                let mut cells = asked.into_iter().chain(isolated).chain([PRIORITY_CELL.into()]);
                let cell = cells.find(|cell| Some(cell_directory(cell)) == directory);
                let place = Place { group: request.group, cell };
                request.phase = Phase::Leased(Lease { place, since: Time::ZERO });
            }
        }
    }

    /// Where the shim's workload runs, or is about to.
    pub fn place_of(&self, shim: ShimId) -> Option<Place> {
        self.requests.get(&shim)?.place().cloned()
    }

    pub fn why_waiting(&self, shim: ShimId) -> Option<String> {
        self.requests.get(&shim)?.why_waiting()
    }

    /// The tenants that wait for the group, in the queue's order.
    pub fn waiting(&self, group: usize, default_budget: Option<u64>, now: Time) -> Vec<Waiting> {
        let describe = |request: &Request| {
            let (ticket, Applicant { name, id, .. }) = (request.ticket?, &request.tenant);
            let row = Waiting {
                reason: request.why_waiting()?,
                name: name.name.clone(),
                project: name.project.clone(),
                id: id.clone(),
                budget_bytes: request.budget(default_budget),
                waited_seconds: seconds(ticket.issued, now),
            };
            Some((ticket.number, row))
        };
        let here = self.requests.values().filter(|request| request.group == group);
        here.filter_map(describe).collect::<BTreeMap<_, _>>().into_values().collect()
    }

    /// The sum of the shares of the tenants that run on the group.
    pub fn share_percent(&self, group: usize) -> f64 {
        let running = self.requests.values().filter(|it| it.group == group && it.place().is_some());
        running.filter_map(|it| it.tenant.share.share_percent).fold(0.0, |sum, share| sum + share)
    }

    /// The places where shims run, or wait only for a server to start.
    pub fn places_in_use(
        &self,
        default_budget: Option<u64>,
        conditions: &impl Conditions,
    ) -> BTreeSet<Place> {
        let place = |(&shim, request): (&ShimId, &Request)| match request.phase {
            // A server started for this shim would take memory from the tenants ahead of it.
            Phase::Waiting { .. } if self.waits_for_memory(shim, default_budget) => None,
            Phase::Waiting { .. } => self.destination(request, conditions).ok().map(|it| it.place),
            _ => request.place().cloned(),
        };
        self.requests.iter().filter_map(place).collect()
    }

    pub fn settle(&mut self, conditions: &impl Conditions, turn: &mut Turn) {
        for (index, group) in conditions.groups().iter().enumerate() {
            if self.is_evacuating(group) {
                // A client with no agent may be on another GPU than its shim.
                let here = self.requests.iter().filter(|(_, request)| request.group == index);
                let mut shims = conditions.shims_with_clients(index);
                shims.extend(here.map(|(&shim, _)| shim));
                let reason =
                    format!("the operator is evacuating this GPU{}", self.given_reason(group));
                for shim in shims {
                    self.stop(shim, &reason, turn);
                }
            }
        }
        self.end_lapsed_reservations(conditions, turn);
        self.answer_waiting_shims(conditions, turn);
    }

    /// Stops a tenant whose client has attached at `place` in breach of a cordon, an isolation or a
    /// refusal. The agent normally asks for admission first, but a script can keep the agent from
    /// loading.
    pub fn check_arrival(
        &mut self,
        shim: ShimId,
        place: &Place,
        conditions: &impl Conditions,
        turn: &mut Turn,
    ) {
        let Some(request) = self.requests.get(&shim) else { return };
        let Some(leased) = request.place().filter(|&leased| leased != place) else { return };
        let is_elsewhere = leased.group != place.group;
        let restriction = conditions.restriction(&request.tenant.name).filter(|it| {
            // An order applies from the next start, so it does not bind a lease from before it.
            let is_in_force = is_elsewhere || leased.cell.as_ref() == Some(&it.cell);
            let is_obeyed =
                it.how == Restriction::Isolated && place.cell.as_ref() == Some(&it.cell);
            is_in_force && !is_obeyed
        });
        let cordon = self.why_cordoned(&conditions.groups()[place.group]).filter(|_| is_elsewhere);
        if let Some(order) = restriction.map(|it| it.reason).or(cordon) {
            let (gpu, tenant) = (turn.gpu(place.group), request.tenant.name.to_string());
            warn!(gpu, tenant, "stopping a tenant whose client has gone where it was not admitted");
            let reason = format!(
                "a client has joined a server that it was not admitted to, though {order}; leave \
                 CUDA_MPS_PIPE_DIRECTORY and CUDA_INJECTION64_PATH as the shim sets them"
            );
            self.stop(shim, &reason, turn);
        }
    }

    /// The tenant's shim connections: one for each GPU that it is registered on.
    pub fn shims_of(&self, name: &str, id: &str) -> Vec<ShimId> {
        let is_it = |it: &Request| it.tenant.id == id && it.tenant.name.to_string() == name;
        self.requests.iter().filter(|(_, it)| is_it(it)).map(|(&shim, _)| shim).collect()
    }

    /// For `tenant stop`. A waiting tenant gives up its place in the queue, and its shim exits.
    pub fn dismiss(&mut self, shim: ShimId, turn: &mut Turn) {
        let Some(request) = self.requests.get_mut(&shim) else { return };
        request.phase = request.place().cloned().map_or(Phase::Idle, Phase::Stopping);
        let reason = "the operator ran `mps-shim tenant stop`".into();
        turn.act(Action::Tell(shim, Directive::Stop { reason }));
    }

    /// Does nothing to a tenant that is still waiting, since it has no workload to stop.
    fn stop(&mut self, shim: ShimId, reason: &str, turn: &mut Turn) {
        let Some(request) = self.requests.get_mut(&shim) else { return };
        if let Phase::Leased(lease) = &request.phase {
            request.phase = Phase::Stopping(lease.place.clone());
            turn.act(Action::Tell(shim, Directive::Stop { reason: reason.into() }));
        }
    }
}

impl Request {
    fn why_waiting(&self) -> Option<String> {
        match &self.phase {
            Phase::Waiting {
                told: Some(Admission::Wait { reason } | Admission::Cordoned { reason }),
            } => Some(reason.clone()),
            _ => None,
        }
    }

    fn place(&self) -> Option<&Place> {
        match &self.phase {
            Phase::Leased(Lease { place, .. }) | Phase::Stopping(place) => Some(place),
            Phase::Idle | Phase::Waiting { .. } => None,
        }
    }
}
