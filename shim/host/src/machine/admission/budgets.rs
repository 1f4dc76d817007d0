//! Reserves each tenant's memory before it starts, in the order in which tenants asked.

use std::collections::BTreeMap;
use std::time::Duration;

use mps_shim_mps::limits::SERVER_BYTES;
use mps_shim_protocol::Gpu;
use mps_shim_protocol::host::Admission;
use mps_shim_protocol::share::mebibytes;

use super::{Admissions, Conditions, Phase, Request};
use crate::machine::event::Action;
use crate::machine::facts::{CardMemory, Figures, Group, Holds, Place, ShimId, Time};
use crate::machine::stored::Claim;
use crate::machine::turn::Turn;

/// How long an inherited claim waits for its shim to reconnect. A waiting shim looks for a new
/// daemon at least every 2 s, and a running one every 5 s.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(8);
/// How often a card is read while a tenant waits for its memory.
const READ_INTERVAL: Duration = Duration::from_millis(200);
/// A read of the card that takes longer than this is given as a reason to wait.
const SLOW_READ: Duration = Duration::from_millis(700);

/// A tenant's reserved memory. It lasts while the shim is registered, and then until the last of
/// the tenant's clients has been released.
pub struct Reservation {
    pub group: usize,
    pub bytes: u64,
}

/// A reservation or a place in the queue that the previous daemon stored, and whose shim has not
/// reconnected yet.
pub struct Inherited {
    claim: Claim,
    /// The claim's position in the queue, if its shim was waiting.
    ticket: u64,
    /// `None` for a reservation whose shim's process can be watched. That reservation lasts as long
    /// as the process, since the shim may only be paused.
    expires: Option<Time>,
}

/// The memory of one group that is left for budgets, during one pass over the waiting tenants.
pub struct BudgetPool {
    /// `None` until each card has fresh figures.
    available_bytes: Option<u64>,
    usable_bytes: u64,
    /// An earlier tenant is waiting for memory, so all later ones must wait too.
    is_blocked: bool,
}

/// Why a tenant has no reservation yet.
pub enum Delay {
    Answer(Admission),
    /// The cards are being read. That is usually quick, so the shim is told nothing yet.
    Reading,
}

impl Admissions {
    pub fn inherit(&mut self, claims: Vec<Claim>, turn: &mut Turn) {
        for claim in claims {
            self.tickets_issued += 1;
            let can_be_watched = claim.pid > 0 && claim.started.is_some();
            if can_be_watched {
                turn.act(Action::FollowShim { pid: claim.pid, started: claim.started });
            }
            let expires =
                (!can_be_watched || claim.is_waiting).then(|| turn.now + RECONNECT_TIMEOUT);
            self.inherited.push(Inherited { claim, ticket: self.tickets_issued, expires });
        }
    }

    pub fn awaits_shim(&self, pid: i32) -> bool {
        self.inherited.iter().any(|it| it.claim.pid == pid)
    }

    pub fn shim_ended(&mut self, pid: i32) {
        self.inherited.retain(|it| it.claim.pid != pid);
    }

    /// Gives a shim that has just registered the reservation that it had from the last daemon.
    pub(super) fn restore_reservation(&mut self, shim: ShimId, turn: &Turn) {
        if let Some(Inherited { claim, .. }) = self.take_inherited(shim, false, turn) {
            let group = self.requests[&shim].group;
            self.reservations.insert(shim, Reservation { group, bytes: claim.bytes });
        }
        // A shim that has left one of its GPUs does not register there again.
        let instance = &self.requests[&shim].tenant.instance;
        for other in self.inherited.iter_mut().filter(|it| it.claim.shim == *instance) {
            other.expires.get_or_insert(turn.now + RECONNECT_TIMEOUT);
        }
    }

    /// Takes over the shim's ticket from the previous daemon's queue. Until then, the inherited
    /// claim blocks the tenants behind it.
    pub(super) fn take_earlier_ticket(&mut self, shim: ShimId, turn: &Turn) -> Option<u64> {
        self.take_inherited(shim, true, turn).map(|it| it.ticket)
    }

    fn take_inherited(&mut self, shim: ShimId, is_waiting: bool, turn: &Turn) -> Option<Inherited> {
        let request = self.requests.get(&shim)?;
        let position = self.inherited.iter().position(|Inherited { claim, .. }| {
            claim.shim == request.tenant.instance
                && claim.gpu == turn.gpu(request.group)
                && claim.is_waiting == is_waiting
        });
        Some(self.inherited.remove(position?))
    }

    /// For the next daemon: the reservations, and then the queue in its order.
    pub fn claims(&self, groups: &[Group], default_budget: Option<u64>) -> Vec<Claim> {
        let inherited = self.inherited.iter().map(|it| (it.ticket, it.claim.clone()));
        let own = self.requests.iter().filter_map(|(shim, request)| {
            let (ticket, bytes) = match self.reservations.get(shim) {
                Some(reservation) => (None, reservation.bytes),
                None => (Some(request.waiting_ticket()?), request.budget(default_budget)?),
            };
            let claim = Claim {
                gpu: groups[request.group].uuid().into(),
                shim: request.tenant.instance.clone(),
                pid: request.tenant.pid,
                started: request.tenant.started,
                bytes,
                is_waiting: ticket.is_some(),
            };
            Some((ticket.unwrap_or(0), claim))
        });
        let mut claims: Vec<_> = inherited.chain(own).collect();
        claims.sort_by_key(|(ticket, claim)| (claim.is_waiting, *ticket));
        claims.into_iter().map(|(_, claim)| claim).collect()
    }

    pub(super) fn end_lapsed_reservations(
        &mut self,
        conditions: &impl Conditions,
        turn: &mut Turn,
    ) {
        let requests = &self.requests;
        self.reservations
            .retain(|shim, _| requests.contains_key(shim) || conditions.has_memory(*shim));
        self.inherited.retain(|it| it.expires.is_none_or(|time| turn.now < time));
        self.inherited.iter().filter_map(|it| it.expires).for_each(|time| turn.wake_at(time));
    }

    pub fn budget_of(&self, shim: ShimId, default_budget: Option<u64>) -> Option<u64> {
        let wanted = || {
            let request = self.requests.get(&shim)?;
            request.budget(default_budget.filter(|_| request.waiting_ticket().is_some()))
        };
        self.reservations.get(&shim).map(|it| it.bytes).or_else(wanted)
    }

    /// The bytes that are reserved on each GPU of the group.
    pub fn reserved_bytes(&self, group: usize, groups: &[Group]) -> u64 {
        let own = self.reservations.values().filter(|it| it.group == group).map(|it| it.bytes);
        let inherited = self.inherited.iter().map(|it| &it.claim);
        let inherited = inherited.filter(|it| !it.is_waiting && it.gpu == groups[group].uuid());
        own.chain(inherited.map(|it| it.bytes)).fold(0, u64::saturating_add)
    }

    /// The memory of one card that is left for another budget. A tenant counts as its budget, or as
    /// its use if that is more. Everything else on the card counts as its use.
    pub fn available_bytes(&self, group: usize, card: &CardMemory, groups: &[Group]) -> u64 {
        let (mut live, mut held) = (0, 0);
        for (shim, used) in &card.uses {
            let Some(own) = self.reservations.get(shim).filter(|it| it.group == group) else {
                continue;
            };
            live += used.live_bytes().min(own.bytes);
            held += used.held_bytes.min(own.bytes.saturating_sub(used.live_bytes()));
        }
        // A dead client may have freed memory after it was last read.
        let beyond_budgets = card.used_bytes.saturating_sub(live + held.min(card.unlisted_bytes));
        card.usable_bytes
            .saturating_sub(self.reserved_bytes(group, groups).saturating_add(beyond_budgets))
    }

    /// The sum of the budgets that wait for a reservation on the group.
    pub(super) fn queued_bytes(&self, group: usize, default_budget: Option<u64>) -> u64 {
        let waiting = self.without_reservation().filter(|it| it.group == group);
        waiting.filter_map(|request| request.budget(default_budget)).fold(0, u64::saturating_add)
    }

    pub(super) fn waits_for_memory(&self, shim: ShimId, default_budget: Option<u64>) -> bool {
        let has_budget =
            self.requests.get(&shim).and_then(|it| it.budget(default_budget)).is_some();
        has_budget && !self.reservations.contains_key(&shim)
    }

    fn without_reservation(&self) -> impl Iterator<Item = &Request> {
        let waiting =
            self.requests.iter().filter(|(_, it)| matches!(it.phase, Phase::Waiting { .. }));
        waiting.filter(|(shim, _)| !self.reservations.contains_key(shim)).map(|(_, it)| it)
    }

    /// The groups whose cards should be read more often than usual, each with the interval.
    pub fn read_intervals(
        &self,
        conditions: &impl Conditions,
        turn: &Turn,
    ) -> Vec<(usize, Duration)> {
        let waits_for_memory = |it: &&Request| {
            it.budget(turn.rules.default_budget).is_some()
                && self.cordon(&turn.groups[it.group]).is_none()
        };
        let waiting = self.without_reservation().filter(waits_for_memory);
        let mut intervals: Vec<_> = waiting.map(|it| (it.group, READ_INTERVAL)).collect();
        intervals.extend(self.intervals_for_overruns(conditions));
        intervals.sort();
        intervals.dedup_by_key(|(group, _)| *group);
        intervals
    }

    /// Makes sure that a waiting shim has its reservation, if it has a budget.
    pub(super) fn reserve(
        &mut self,
        shim: ShimId,
        place: &Place,
        pools: &mut BTreeMap<usize, BudgetPool>,
        conditions: &impl Conditions,
        turn: &mut Turn,
    ) -> Result<(), Delay> {
        let request = &self.requests[&shim];
        let reserved = self.reservations.get(&shim).map(|it| it.bytes);
        let Some(bytes) = reserved.or(request.budget(turn.rules.default_budget)) else {
            return Ok(());
        };
        let (group, budget) = (request.group, mebibytes(bytes));
        let gpu = turn.groups[group].cards[0].alias();
        let wait = |what: &str| {
            let reason = format!("it waits for its budget of {budget} on GPU {gpu}, {what}");
            // A Nomad task gives up at its start timeout, so that Nomad can move it.
            Err(Delay::Answer(match request.tenant.is_scheduled {
                true => Admission::Wait { reason },
                false => Admission::Cordoned { reason },
            }))
        };
        let pool =
            pools.entry(group).or_insert_with(|| self.budget_pool(group, conditions, turn.now));
        let server_bytes = if place.cell.is_some() { SERVER_BYTES } else { 0 };
        let usable = pool.usable_bytes.saturating_sub(server_bytes);
        if reserved.is_none() && bytes > usable {
            let most = mebibytes(usable);
            let option = match request.tenant.share.budget_bytes {
                Some(_) => "lower --gpu-memory",
                None => "set --gpu-memory, lower the daemon's --default-gpu-memory",
            };
            let reason = format!(
                "a budget of {budget} can never fit on GPU {gpu}, which has at most {most} for \
                 tenants; {option}, or use a larger GPU"
            );
            return Err(Delay::Answer(Admission::Refused { reason, is_setting_wrong: true }));
        }
        match conditions.holds_of(shim) {
            Holds::None => {}
            // A stuck hold may never end, so this tenant does not block the queue.
            Holds::Stuck => return wait("part of which is held for a stuck client of its own"),
            Holds::Passing => {
                pool.is_blocked |= reserved.is_none();
                return wait("part of which is still held for its last run");
            }
        }
        if reserved.is_some() {
            return Ok(());
        }
        let is_ahead = |it: &Inherited| {
            it.claim.is_waiting
                && it.claim.gpu == turn.gpu(group)
                && Some(it.ticket) < request.waiting_ticket()
        };
        if pool.is_blocked || self.inherited.iter().any(is_ahead) {
            return wait("behind tenants that came earlier");
        }
        let Some(available) = pool.available_bytes else {
            let slow_at = request.ticket.map_or(turn.now, |it| it.issued) + SLOW_READ;
            turn.wake_at(slow_at);
            let is_slow =
                turn.now >= slow_at && matches!(request.phase, Phase::Waiting { told: None });
            let reason = format!("GPU {gpu} is slow to tell how much of its memory is free");
            return Err(if is_slow {
                Delay::Answer(Admission::Wait { reason })
            } else {
                Delay::Reading
            });
        };
        let Some(left) = available.checked_sub(bytes.saturating_add(server_bytes)) else {
            pool.is_blocked = true;
            return wait("until other tenants leave that much free");
        };
        pool.available_bytes = Some(left);
        if place.cell.is_some() {
            // The next step starts the cell's server.
            turn.wake_at(turn.now + Duration::from_millis(1));
        }
        self.reservations.insert(shim, Reservation { group, bytes });
        Ok(())
    }

    /// A card that does not report its memory sets no limit.
    fn budget_pool(&self, group: usize, conditions: &impl Conditions, now: Time) -> BudgetPool {
        let mut pool = BudgetPool {
            available_bytes: Some(u64::MAX),
            usable_bytes: u64::MAX,
            is_blocked: false,
        };
        let figures = |gpu: &Gpu| conditions.figures(gpu, now);
        for figures in conditions.groups()[group].gpus().map(figures) {
            let available = match figures {
                Figures::Unread => None,
                Figures::Unavailable => continue,
                Figures::Known(card) => {
                    pool.usable_bytes = pool.usable_bytes.min(card.usable_bytes);
                    card.is_fresh.then(|| self.available_bytes(group, &card, conditions.groups()))
                }
            };
            pool.available_bytes = pool.available_bytes.min(available);
        }
        pool
    }
}

impl Request {
    pub(super) fn budget(&self, default_budget: Option<u64>) -> Option<u64> {
        self.tenant.share.budget_bytes.or(default_budget)
    }

    pub(super) fn waiting_ticket(&self) -> Option<u64> {
        self.ticket.filter(|_| matches!(self.phase, Phase::Waiting { .. })).map(|it| it.number)
    }
}
