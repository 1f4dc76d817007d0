//! Answers the shims that wait, in the order of their arrival.
//!
//! Shims that have waited at a cordon or for memory form a queue. They are admitted a few at a time
//! as slots come free, since many that started at once would run out of slots or time out.

use std::collections::BTreeMap;
use std::time::Duration;

use mps_shim_protocol::host::{Admission, Directive, cell_name};
use mps_shim_protocol::share::{Priority, Terms};
use mps_shim_protocol::status::host::Restriction;

use super::budgets::Delay;
use super::{Admissions, Conditions, Lease, Offer, Phase, Request, Room};
use crate::machine::event::Action;
use crate::machine::facts::{Figures, PRIORITY_CELL, Place, Restricted, ShimId};
use crate::machine::turn::Turn;

/// The queue pauses while this many admitted tenants are running their gates. The driver attaches
/// clients one at a time anyway.
const MOST_AT_THE_GATE: usize = 8;
/// How long the queue leaves a slot to a tenant that was admitted, and has made no context yet.
const RESERVATION: Duration = Duration::from_secs(5);
/// How long an admitted tenant that has no client yet is subtracted from the room that is
/// guaranteed to others.
const PROMISE: Duration = Duration::from_secs(60);
const IN_THE_QUEUE: &str = "it is in the queue of those that waited for this GPU, and starts in its turn once a slot is free";

pub struct Destination {
    pub place: Place,
    isolation: Option<Restricted>,
    why_no_priority: Option<String>,
}

/// A place's offer, with the leases that count against it.
struct Vacancies {
    offer: Offer,
    at_the_gate: usize,
    /// Leases that are younger than `RESERVATION`, and have no context yet.
    reserved_slots: usize,
    /// The leases on this place that have no client yet. `promised_contexts` counts such leases on
    /// the whole group.
    promised_slots: usize,
    promised_contexts: usize,
    /// An earlier shim is queued for this place, so all later ones must wait too.
    has_queue: bool,
}

impl Admissions {
    pub(super) fn answer_waiting_shims(&mut self, conditions: &impl Conditions, turn: &mut Turn) {
        let waiting =
            self.requests.iter().filter_map(|(&shim, it)| Some((it.waiting_ticket()?, shim)));
        let (mut vacancies_by_place, mut pools) =
            (BTreeMap::<Place, Vacancies>::new(), BTreeMap::new());
        for shim in waiting.collect::<BTreeMap<_, _>>().into_values() {
            let request = &self.requests[&shim];
            let is_queued = request.ticket.is_some_and(|ticket| ticket.is_queued);
            let to = self.destination(request, conditions).map_err(Delay::Answer);
            let to = to.and_then(|to| {
                self.reserve(shim, &to.place, &mut pools, conditions, turn).map(|()| to)
            });
            let (answer, place) = match to {
                Err(Delay::Reading) => continue,
                Err(Delay::Answer(answer)) => (answer, None),
                Ok(to) => {
                    let vacancies = (vacancies_by_place.entry(to.place.clone()))
                        .or_insert_with(|| self.vacancies(&to.place, conditions, turn));
                    let terms = |turn: &Turn| self.terms(shim, &to, conditions, turn);
                    (vacancies.answer(&to, is_queued, terms, turn), Some(to.place))
                }
            };
            let Some(request) = self.requests.get_mut(&shim) else { continue };
            if request.take_answer(&answer, place, turn) {
                turn.act(Action::Tell(shim, Directive::Admission(answer)));
            }
        }
    }

    /// Where the tenant should run. `Err` is the answer for a tenant that must wait or is refused.
    pub(super) fn destination(
        &self,
        request: &Request,
        conditions: &impl Conditions,
    ) -> Result<Destination, Admission> {
        let (group, restriction) = (request.group, conditions.restriction(&request.tenant.name));
        if let Some(Restricted { how: Restriction::Refused, reason, .. }) = restriction {
            return Err(refused(reason));
        }
        if let Some(reason) = self.why_cordoned(&conditions.groups()[group]) {
            // Nomad restarts a task on the same GPU, and moves it only once it has failed.
            return Err(match request.tenant.is_scheduled {
                true => refused(format!("{reason}; the task fails, so that Nomad can move it")),
                false => Admission::Cordoned { reason },
            });
        }
        if let Some(reason) = conditions.why_closed(group) {
            return Err(Admission::Wait { reason });
        }
        let refuse = |why| refused(format!("the cell's name is wrong; {why}"));
        let cell = match &restriction {
            Some(isolation) => Some(isolation.cell.clone()),
            None => request.tenant.cell.as_deref().map(cell_name).transpose().map_err(refuse)?,
        };
        let mut to = Destination {
            place: Place { group, cell },
            isolation: restriction,
            why_no_priority: None,
        };
        if request.tenant.share.priority == Priority::High && to.isolation.is_none() {
            let own = Place { group, cell: Some(PRIORITY_CELL.into()) };
            match (&to.place.cell, conditions.offer(&own)) {
                (Some(cell), _) => {
                    let why = format!("--cell puts it on the server of the cell {cell:?}");
                    to.why_no_priority = Some(why);
                }
                (None, Offer::Failed(why)) => to.why_no_priority = Some(why),
                (None, Offer::Open(_) | Offer::Starting) => to.place = own,
            }
        }
        Ok(to)
    }

    fn terms(
        &self,
        shim: ShimId,
        to: &Destination,
        conditions: &impl Conditions,
        turn: &Turn,
    ) -> Terms {
        let gpus: Vec<_> = turn.groups[to.place.group].gpus().cloned().collect();
        let total = |gpu| match conditions.figures(gpu, turn.now) {
            Figures::Known(card) => Some(card.total_bytes),
            Figures::Unread | Figures::Unavailable => None,
        };
        Terms {
            budget_bytes: self.reservations.get(&shim).map(|it| it.bytes),
            total_bytes: gpus.iter().filter_map(total).max(),
            gpus,
            process_limit_bytes: turn.rules.limits.memory_limit_bytes(),
            why_no_priority: to.why_no_priority.clone(),
        }
    }

    fn vacancies(&self, place: &Place, conditions: &impl Conditions, turn: &mut Turn) -> Vacancies {
        let with_clients = conditions.shims_with_clients(place.group);
        let with_contexts = conditions.shims_with_contexts(place.group);
        let mut vacancies = Vacancies {
            offer: conditions.offer(place),
            at_the_gate: 0,
            reserved_slots: 0,
            promised_slots: 0,
            promised_contexts: 0,
            has_queue: false,
        };
        for (shim, request) in self.requests.iter().filter(|(_, it)| it.group == place.group) {
            let Phase::Leased(lease) = &request.phase else { continue };
            let is_promised = turn.now < lease.since + PROMISE && !with_clients.contains(shim);
            vacancies.promised_contexts += usize::from(is_promised);
            if lease.place == *place {
                let is_reserved =
                    turn.now < lease.since + RESERVATION && !with_contexts.contains(shim);
                vacancies.promised_slots += usize::from(is_promised);
                vacancies.reserved_slots += usize::from(is_reserved);
                vacancies.at_the_gate += usize::from(is_reserved && request.ticket.is_some());
                turn.wake_at(lease.since + RESERVATION);
            }
        }
        vacancies
    }
}

fn refused(reason: String) -> Admission {
    Admission::Refused { reason, is_setting_wrong: false }
}

impl Vacancies {
    fn answer(
        &mut self,
        to: &Destination,
        is_queued: bool,
        terms: impl FnOnce(&Turn) -> Terms,
        turn: &mut Turn,
    ) -> Admission {
        let room = match (&self.offer, &to.place.cell) {
            (&Offer::Open(room), _) => room,
            (Offer::Starting, _) => {
                return Admission::Wait { reason: "a new server is starting".into() };
            }
            (Offer::Failed(why), None) => {
                let reason = format!("the GPU's server cannot be started: {why}");
                return Admission::Wait { reason };
            }
            (Offer::Failed(why), Some(cell)) => {
                let (what, remedy) = match &to.isolation {
                    Some(it) => ("it is isolated, and its cell".into(), it.remedy.as_str()),
                    None => (format!("the cell {cell:?}"), "leave out --cell to share a server"),
                };
                let reason = format!("{what} can have no server: {why}; {remedy}");
                return refused(reason);
            }
        };
        let is_crowded =
            self.at_the_gate >= MOST_AT_THE_GATE || self.reserved_slots >= room.free_slots;
        self.has_queue |= is_queued && is_crowded;
        if self.has_queue {
            return Admission::Cordoned { reason: IN_THE_QUEUE.into() };
        }
        turn.wake_at(turn.now + RESERVATION);
        Admission::Granted {
            directory: to.place.directory(),
            has_room: self.admit_one(room),
            isolation: to.isolation.as_ref().map(|it| it.reason.clone()),
            terms: Some(terms(turn).into()),
        }
    }

    /// Counts one more lease, and returns whether that tenant's context is sure to get a slot and
    /// memory.
    fn admit_one(&mut self, room: Room) -> bool {
        self.at_the_gate += 1;
        self.reserved_slots += 1;
        self.promised_slots += 1;
        self.promised_contexts += 1;
        self.promised_slots <= room.sure_slots && self.promised_contexts <= room.sure_contexts
    }
}

impl Request {
    /// Records the answer, and returns whether it differs from what the shim was last told.
    fn take_answer(&mut self, answer: &Admission, place: Option<Place>, turn: &Turn) -> bool {
        if matches!(&self.phase, Phase::Waiting { told: Some(told) } if told == answer) {
            return false;
        }
        if let (Admission::Cordoned { .. }, Some(ticket)) = (answer, &mut self.ticket) {
            ticket.is_queued = true;
        }
        self.phase = match (answer, place) {
            (Admission::Granted { .. }, Some(place)) => {
                Phase::Leased(Lease { place, since: turn.now })
            }
            (Admission::Refused { .. }, _) => Phase::Idle,
            _ => Phase::Waiting { told: Some(answer.clone()) },
        };
        true
    }
}
