//! Drains a tenant's clients together, since a kernel of one may be waiting for a launch by another.
//!
//! No client is ended until all are quiet at the same moment. While one waits for the GPU, the quiet
//! ones get turns in which to catch up with it. Nothing tells whether it waits for them or only for
//! its own long queue, and in that case a turn just makes more work. So the first turns are short,
//! and come only after a wait that a queue would explain.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use mps_shim_protocol::{Departure, Escrow, Order};

use crate::client::{Client, Step};
use crate::event::{Action, ClientId};
use crate::turn::Turn;

/// Clients whose work ends together report it within this time of each other.
const SETTLING: Duration = Duration::from_millis(4);
/// The first turn is long enough for a few launches. Each further turn is twice as long, to get
/// past a pause on the host.
const FIRST_TURN: Duration = Duration::from_micros(20);
const LONGEST_TURN: Duration = Duration::from_millis(20);
/// Rounds repeat in cycles. In the first `PATIENT_ROUNDS` of a cycle, turns begin only after a wait
/// as long as the longest drain. Independent clients need three rounds at most, while ranks that
/// keep overtaking each other need many quick ones.
const ROUNDS_IN_A_CYCLE: u32 = 8;
const PATIENT_ROUNDS: u32 = 3;
/// A client that is in a turn at the deadline counts as stuck. So it gets no turn this close to the
/// deadline, or closer than its longest wait for the GPU.
const LAST_TURN_MARGIN: Duration = Duration::from_millis(250);
/// If a running peer is going to launch a kernel that waits for the quiet clients, it should have
/// done so within this time.
const PEER_DELAY: Duration = Duration::from_millis(250);
/// How long a client's report that it is idle stays valid, and how often it is asked again.
const IDLE_FOR: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Together {
    /// The clients that are waiting for the GPU now.
    waits: BTreeMap<ClientId, Wait>,
    longest_waits: BTreeMap<ClientId, Duration>,
    /// A round ends when a client becomes quiet after others were given turns for its sake.
    rounds: u32,
    round_began: Option<Instant>,
    /// How many turns each client has had in this round.
    turns_taken: BTreeMap<ClientId, u32>,
    asked_if_idle_at: BTreeMap<ClientId, Instant>,
    pub next_turn_at: Option<Instant>,
}

struct Wait {
    began: Instant,
    has_caused_turns: bool,
}

type Member<'a> = (ClientId, &'a mut Client);

impl Together {
    pub fn advance<'a>(
        &mut self,
        clients: impl Iterator<Item = Member<'a>>,
        deadline: Instant,
        turn: &mut Turn,
    ) {
        let members: Vec<_> = clients.filter(|(_, client)| may_have_work(client)).collect();
        self.follow_waits(&members, turn.now);
        self.next_turn_at = None;
        let (quiet, others): (Vec<_>, Vec<_>) =
            members.into_iter().partition(|(_, client)| client.quiet_since().is_some());
        let Some(still_since) = quiet.iter().filter_map(|(_, it)| it.quiet_since()).max() else {
            return;
        };
        let is_over = self.waits.is_empty() && self.are_idle(&others, still_since, turn);
        for (id, client) in quiet {
            let margin = self.longest_waits.get(&id).copied().unwrap_or_default();
            // A poisoned client keeps its GPU down, and might save a bad checkpoint in a turn.
            if is_over || client.is_poisoned() {
                client.dismiss(id, turn);
            } else if turn.now + margin.max(LAST_TURN_MARGIN) < deadline {
                self.offer_turn(id, client, turn);
            }
        }
    }

    fn follow_waits(&mut self, members: &[Member<'_>], now: Instant) {
        let mut earlier = std::mem::take(&mut self.waits);
        let mut is_round_over = false;
        for (id, client) in members {
            let wait = earlier.remove(id);
            if client.is_draining() || (client.runs_on() && client.work_seen_since.is_some()) {
                self.waits
                    .insert(*id, wait.unwrap_or(Wait { began: now, has_caused_turns: false }));
            } else if let Some(wait) = wait.filter(|_| client.quiet_since().is_some()) {
                let longest = self.longest_waits.entry(*id).or_default();
                *longest = (now - wait.began).max(*longest);
                is_round_over |= wait.has_caused_turns;
            }
        }
        if is_round_over {
            (self.rounds, self.round_began) = (self.rounds + 1, Some(now));
            self.turns_taken.clear();
            self.waits.values_mut().for_each(|wait| wait.has_caused_turns = false);
        }
    }

    fn offer_turn(&mut self, id: ClientId, client: &mut Client, turn: &mut Turn) {
        let Step::Quiet { since, is_frozen: false } = client.step else { return };
        let is_patient = self.rounds % ROUNDS_IN_A_CYCLE < PATIENT_ROUNDS;
        let longest_wait = self.longest_waits.values().copied().max().unwrap_or_default();
        let patience = if is_patient { longest_wait.mul_f32(1.1) } else { Duration::ZERO };
        let round_began = self.round_began;
        let overdue_at = |wait: &Wait| match wait.has_caused_turns {
            true => wait.began,
            false => round_began.map_or(wait.began, |it| it.max(wait.began)) + patience + SETTLING,
        };
        let Some(due) = self.waits.values().map(overdue_at).min() else { return };
        let due = due.max(since + SETTLING);
        if turn.now < due {
            self.next_turn_at = Some(self.next_turn_at.map_or(due, |other| other.min(due)));
            return;
        }
        for wait in self.waits.values_mut() {
            wait.has_caused_turns = overdue_at(wait) <= turn.now;
        }
        let taken = self.turns_taken.entry(id).or_default();
        let length = FIRST_TURN.saturating_mul(2u32.saturating_pow(*taken)).min(LONGEST_TURN);
        *taken += 1;
        client.give_turn(id, length, turn);
        self.waits.insert(id, Wait { began: turn.now, has_caused_turns: false });
    }

    /// A client that has not begun to drain may be waiting for a quiet one to die, as a parent does.
    /// It cannot be parked to find out, so it counts as quiet while it has no work on the GPU.
    fn are_idle(&mut self, others: &[Member<'_>], still_since: Instant, turn: &mut Turn) -> bool {
        let mut are_idle = true;
        for (id, client) in others {
            let delay = if client.state.gpus.is_empty() { Duration::ZERO } else { PEER_DELAY };
            let (earliest, now) = (still_since + delay, turn.now);
            let is_recent = |time: Instant| time >= earliest && now < time + IDLE_FOR;
            are_idle &= client.runs_on() && client.idle_at.is_some_and(is_recent);
            let was_asked = self.asked_if_idle_at.get(id).is_some_and(|&time| is_recent(time));
            if client.runs_on() && now >= earliest && !was_asked {
                self.asked_if_idle_at.insert(*id, now);
                turn.act(Action::Tell { client: *id, order: Order::ReportIfIdle });
            }
        }
        are_idle
    }
}

/// Whether the other clients' drains must take this one into account. A quiet client counts, since
/// it may launch more work in a turn.
fn may_have_work(client: &Client) -> bool {
    match client.step {
        Step::Dismissed | Step::Killed => false,
        Step::Quiet { .. } => true,
        _ if client.is_wholly_poisoned() || client.fate == Some(Departure::Exited) => false,
        _ => client.state.escrow != Escrow::Pending || !client.runs_on(),
    }
}
