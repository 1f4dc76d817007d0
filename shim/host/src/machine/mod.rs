//! Every decision of the daemon. It reads no clock and does no I/O, apart from writing to the log.
//!
//! Five modules each own a part of the state, and none of them knows another. This file routes each
//! event to its owner, passes on what one module has learned to those that need it, and then lets
//! each compare how things are with how they should be. A journal listens in, for `history`.

mod admission;
mod blame;
mod capacity;
mod conditions;
mod event;
mod facts;
mod journal;
mod life;
mod limit_in_force;
mod listing;
mod orders;
mod servers;
mod stored;
mod tenants;
#[cfg(test)]
mod tests;
mod turn;

use std::rc::Rc;
use std::time::Duration;

use mps_shim_protocol::host::Notice;

use self::admission::Admissions;
use self::blame::Blame;
use self::capacity::Capacity;
use self::conditions::{OtherModules, slots_in_use};
pub use self::event::{Action, Adopted, Attach, Event};
pub use self::facts::{ClientId, Group, Identity, Place, ServerId, ShimId, Time, tenant_name};
use self::journal::Journal;
use self::life::Life;
use self::servers::Servers;
pub use self::stored::{Keeper, Ledger, Stored, StoredHistory, StoredServer};
use self::tenants::Tenants;
use self::turn::Turn;
use crate::options::Rules;

/// How long after a new context the card is read. By then its memory shows, as does that of
/// contexts made just after it.
const READ_AFTER_ARRIVAL: Duration = Duration::from_secs(1);
/// How long after a release the card is read, so that the driver has freed the memory.
const READ_AFTER_RELEASE: Duration = Duration::from_millis(300);

pub struct Machine {
    rules: Rules,
    groups: Rc<Vec<Group>>,
    tenants: Tenants,
    servers: Servers,
    capacity: Capacity,
    admission: Admissions,
    blame: Blame,
    journal: Journal,
    life: Life,
    last_step: Time,
    wake_at: Option<Time>,
}

impl Machine {
    pub fn new(
        rules: Rules,
        ledger: Ledger,
        history: StoredHistory,
        first_server: ServerId,
        now: Time,
    ) -> Self {
        Self {
            rules,
            groups: Rc::default(),
            tenants: Tenants::new(history.departures),
            servers: Servers::new(first_server),
            capacity: Capacity::default(),
            admission: Admissions::new(ledger.maintenance, ledger.cordon_notes),
            blame: Blame::new(ledger.tenants, ledger.faults),
            journal: Journal::new(history.runs),
            life: Life::default(),
            last_step: now,
            wake_at: Some(now),
        }
    }

    /// The group gets the next index. The next step must tell of the servers that it already has.
    pub fn add_group(&mut self, group: Group) {
        self.capacity.open_accounts(self.groups.len(), &group);
        Rc::make_mut(&mut self.groups).push(group);
    }

    /// Pass all known events in one call, since a step may end a server that looks empty.
    pub fn step(&mut self, events: impl IntoIterator<Item = Event>, now: Time) -> Vec<Action> {
        let mut turn = Turn::new(self.last_step, now, self.rules, self.groups.clone());
        for event in events {
            self.route(event, &mut turn);
            self.pass_on_news(&mut turn);
        }
        self.settle(&mut turn);
        let actions;
        (actions, self.wake_at) = turn.finish();
        self.last_step = now;
        for action in &actions {
            if let Action::Tell(shim, directive) = action {
                self.journal.said(*shim, directive, now);
            }
        }
        actions
    }

    /// Records a heartbeat wait without a step. No decision depends on it, and hundreds of shims
    /// may report one.
    pub fn note_wait(&mut self, shim: ShimId, micros: u64) {
        self.tenants.note_wait(shim, micros);
    }

    /// When the next step is due if no event comes first.
    pub fn wake_at(&self) -> Option<Time> {
        self.wake_at
    }

    fn route(&mut self, event: Event, turn: &mut Turn) {
        let Self { tenants, servers, capacity, admission, journal, .. } = self;
        if let Event::Told { shim, notice } = &event {
            journal.heard(*shim, notice, turn.now);
        }
        match event {
            Event::Adopted(adopted) => servers.adopt(adopted, turn),
            Event::Spawned { server, pid } => servers.spawned(server, pid),
            Event::Started(server) => servers.started(server, turn),
            Event::Linked(server) => servers.linked(server, turn),
            Event::Failed { server, why } => servers.failed(server, why, turn),
            Event::Logged { server, entry } => servers.logged(server, entry, turn),
            Event::LogTruncated(server) => servers.log_truncated(server, turn),
            Event::LogUnwatched { server, cause } => servers.log_unwatched(server, cause, turn),
            Event::LimitsChanged { server, change } => servers.limits_changed(server, change, turn),
            Event::Checked { server, answer, log_trouble } => {
                servers.checked(server, answer, log_trouble, &|pid| tenants.command_of(pid), turn)
            }
            Event::Tried { server, attach } => servers.tried(server, attach, turn),
            Event::ServerDied { server, pid } => {
                servers.mps_server_died(server, pid, tenants.uses(server), turn)
            }
            Event::Displaced(server) => servers.displaced(server, turn),
            Event::Gone(server) => {
                servers.gone(server);
                tenants.server_ended(server, turn);
            }

            Event::Identified { client, identity } => tenants.identified(client, identity, turn),
            Event::Copied { client, result } => tenants.descriptors_copied(client, result, turn),
            Event::Exiting { client, status } => tenants.exiting(client, status),
            Event::Ended(client) => tenants.ended(client, turn),
            Event::Evicted(client) => tenants.evicted(client, turn),
            Event::KeeperStarted { client, keeper } => tenants.keeper_started(client, keeper),
            Event::KeeperEnded(client) => tenants.keeper_ended(client, turn),

            Event::Registered { shim, group, identity, hello } => {
                let born = identity.born;
                let applicant = tenants.register(shim, group, identity, hello);
                journal.register(shim, &applicant, turn.gpu(group), born);
                admission.register(shim, group, applicant, turn);
                self.blame.remember_containers(tenants.containers());
            }
            Event::Introduced { shim, number, identity } => {
                let server = admission.place_of(shim).and_then(|place| servers.current(&place));
                tenants.introduced(shim, number, identity, server, turn);
            }
            Event::Told { shim, notice } => match notice {
                Notice::Starting => admission.ask(shim, turn),
                Notice::Running { directory } => {
                    admission.runs(shim, directory, turn);
                    tenants.announce_clients_of(shim);
                }
                Notice::Faulted { client, .. } => {
                    tenants.servers_of(shim, client).for_each(|server| servers.check_soon(server))
                }
                Notice::Stuck { client, is_stuck } => tenants.set_stuck(shim, client, is_stuck),
                Notice::Departed { client, how } => tenants.departed(shim, client, how, turn),
                Notice::Released { client } => tenants.released_by_shim(shim, client, turn),
                Notice::Limited { client, limit } => tenants.note_limit(shim, client, limit),
                Notice::Withdrawn | Notice::Stopping { .. } | Notice::Ended { .. } => {}
                Notice::Waited { .. } | Notice::Hello(_) | Notice::Attached { .. } => {}
            },
            Event::Unregistered(shim) => {
                tenants.unregister(shim, turn);
                admission.unregister(shim);
                journal.unregister(shim, turn.now);
            }
            Event::Inherited(claims) => admission.inherit(claims, turn),
            Event::ShimEnded { pid } => admission.shim_ended(pid),

            Event::CardRead { gpu, usage } => {
                for (shim, bytes) in usage.iter().flat_map(|usage| tenants.note_memory(usage)) {
                    journal.note_memory(shim, bytes);
                }
                capacity.card_read(&gpu, usage, turn);
                let (admission, others) = self.admission_and_others();
                admission.check_budgets(&gpu, &others, turn);
            }
            Event::CardClosed { gpu, is_closed } => capacity.card_closed(&gpu, is_closed),
            Event::CardsUnlisted(cards) => capacity.note_unlisted(cards),
            Event::FiguresWanted => capacity.read_all_soon(turn),
            Event::Ordered(order) => self.obey(order, turn),
            Event::Stop => self.life.stop(turn),
        }
    }

    fn pass_on_news(&mut self, turn: &mut Turn) {
        let Self { tenants, servers, capacity, blame, .. } = self;
        for news in servers.take_news() {
            match news {
                servers::News::Seen { server, group, sighting } => {
                    tenants.sighted(server, group, sighting, turn)
                }
                servers::News::Faulted(fault) => {
                    capacity.read_within(fault.place.group, Duration::ZERO, turn);
                    blame.open_inquiry(&tenants.involved(fault.server), fault, turn);
                }
                servers::News::WorkCancelled { server, gpus, arrived_by } => {
                    blame.locate_fault(server, gpus.as_ref());
                    tenants.poison(server, gpus.as_ref(), arrived_by, turn);
                }
                servers::News::Died { server, place } => {
                    blame.record_server_death(&place, &tenants.involved(server), turn);
                    tenants.server_ended(server, turn);
                }
                servers::News::Lost { server, reason } => {
                    tenants.lose_server(server, &reason, turn)
                }
                servers::News::Full(server) => {
                    capacity.note_slot_limit(server, slots_in_use(server, tenants, servers))
                }
                servers::News::Overstayed(pids) => tenants.evict(&pids, turn),
            }
        }
        for news in self.tenants.take_news() {
            match news {
                tenants::News::Joined { shim, server } => {
                    let Some(place) = self.servers.place_of(server) else { continue };
                    let (admission, others) = self.admission_and_others();
                    admission.check_arrival(shim, &place, &others, turn);
                }
                tenants::News::ContextOpened { group } => {
                    self.capacity.read_within(group, READ_AFTER_ARRIVAL, turn)
                }
                tenants::News::Released { group } => {
                    self.capacity.read_within(group, READ_AFTER_RELEASE, turn)
                }
            }
        }
    }

    /// The order matters. A verdict may restrict a tenant that is about to be admitted, and a server
    /// may end only once the holds on it have.
    fn settle(&mut self, turn: &mut Turn) {
        if self.blame.settle(|server| self.tenants.involved(server), turn) {
            self.blame.remember_containers(self.tenants.containers());
        }
        self.tenants.settle(turn);
        let demand = self.demand();
        self.servers.settle(&demand, turn);
        self.pass_on_news(turn);
        // A server that was ended just now has taken its clients with it.
        self.tenants.settle(turn);
        self.pass_on_news(turn);
        if !self.blame.has_inquiries() {
            self.tenants.forget_departed_clients(turn);
        }
        self.capacity.review_slot_limits(|it| slots_in_use(it, &self.tenants, &self.servers));
        let (admission, others) = self.admission_and_others();
        admission.settle(&others, turn);
        for (group, interval) in admission.read_intervals(&others, turn) {
            self.capacity.read_every(group, interval);
        }
        self.capacity.settle(&self.vacated_groups(), turn);
        self.life.settle(&self.progress(), turn);
    }

    fn admission_and_others(&mut self) -> (&mut Admissions, OtherModules<'_>) {
        let Self { rules, groups, tenants, servers, capacity, admission, blame, life, .. } = self;
        (admission, OtherModules { rules, groups, tenants, servers, capacity, blame, life })
    }
}
