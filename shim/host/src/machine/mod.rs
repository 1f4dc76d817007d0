//! Every decision of the daemon. It reads no clock and does no I/O, apart from writing to the log.
//!
//! A step records what has happened, and then compares how things are with how they should be.

mod admission;
mod blame;
mod clients;
mod event;
mod holds;
mod listing;
mod memory;
mod orders;
mod room;
mod server;
mod stages;
mod stored;
mod succession;
#[cfg(test)]
mod tests;
mod watchdog;

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::path::PathBuf;
use std::time::Duration;

use mps_shim_mps::gpus::Card;
use mps_shim_protocol::status::host::Departed;

use self::admission::Shim;
pub use self::admission::tenant_name;
use self::blame::Inquiry;
use self::clients::Client;
pub use self::event::{Action, Attach, ClientId, Event, Identity, Place, ServerId, ShimId, Time};
use self::memory::Memory;
use self::server::Server;
use self::stored::Ledger;
pub use self::stored::{Adopted, Stored};
use self::succession::Cell;
use crate::options::Rules;

/// One GPU, or several that share each server.
pub struct Group {
    pub cards: Vec<Card>,
    pub directory: PathBuf,
    counts: Counts,
    memory: Memory,
    /// Whom a server's log named for the last fault.
    blamed_pid: Option<i32>,
    has_served: bool,
}

#[derive(Default)]
struct Counts {
    faults: u64,
    evictions: u64,
    replacements: BTreeMap<String, u64>,
    departures: BTreeMap<&'static str, u64>,
}

impl Group {
    pub fn new(cards: Vec<Card>, directory: PathBuf) -> Self {
        let (counts, memory) = Default::default();
        Self { cards, directory, counts, memory, blamed_pid: None, has_served: false }
    }

    /// That of its first GPU, which names it.
    pub fn uuid(&self) -> &str {
        &self.cards[0].uuid.0
    }

    fn slots(&self) -> usize {
        self.cards.iter().map(Card::client_slots).sum()
    }
}

pub struct Machine {
    rules: Rules,
    groups: Vec<Group>,
    cells: BTreeMap<Place, Cell>,
    servers: BTreeMap<ServerId, Server>,
    shims: BTreeMap<ShimId, Shim>,
    clients: BTreeMap<ClientId, Client>,
    inquiries: Vec<Inquiry>,
    ledger: Ledger,
    departures: VecDeque<Departed>,
    stop_deadline: Option<Time>,
    is_announced: bool,
    /// None while `nvidia-smi` runs.
    sample_at: Option<Time>,
    next_server: u32,
    next_client: u64,
    now: Time,
    wake_at: Option<Time>,
    actions: Vec<Action>,
}

impl Machine {
    pub fn new(rules: Rules, groups: Vec<Group>, first_server: u32, now: Time) -> Self {
        Self {
            rules,
            groups,
            cells: BTreeMap::new(),
            servers: BTreeMap::new(),
            shims: BTreeMap::new(),
            clients: BTreeMap::new(),
            inquiries: Vec::new(),
            ledger: Ledger::default(),
            departures: VecDeque::new(),
            stop_deadline: None,
            is_announced: false,
            sample_at: Some(now),
            next_server: first_server,
            next_client: 0,
            now,
            wake_at: Some(now),
            actions: Vec::new(),
        }
    }

    /// Give it all that is known at once, since it may end a server that looks empty.
    pub fn step(&mut self, events: impl IntoIterator<Item = Event>, now: Time) -> Vec<Action> {
        (self.now, self.wake_at) = (now, None);
        events.into_iter().for_each(|event| self.record(event));
        self.settle_inquiries();
        self.settle_holds();
        self.settle_servers();
        self.settle_checks();
        self.settle_shims();
        self.settle_memory();
        self.settle_life();
        mem::take(&mut self.actions)
    }

    /// When time alone calls for the next step.
    pub fn wake_at(&self) -> Option<Time> {
        self.wake_at
    }

    pub fn group(&self, index: usize) -> &Group {
        &self.groups[index]
    }

    fn record(&mut self, event: Event) {
        match event {
            Event::Spawned { server, pid } => self.spawned(server, pid),
            Event::Started(server) => self.started(server),
            Event::Linked(server) => self.linked(server),
            Event::Failed { server, why } => self.failed(server, why),
            Event::Logged { server, entry } => self.logged(server, entry),
            Event::Checked { server, answer } => self.checked(server, answer),
            Event::Tried { server, attach } => self.tried(server, attach),
            Event::ServerDied { server, pid } => self.server_died(server, pid),
            Event::Displaced(server) => self.displaced(server),
            Event::Gone(server) => drop(self.servers.remove(&server)),
            Event::Identified { client, identity } => self.identified(client, identity),
            Event::Covered { client, result } => self.covered(client, result),
            Event::Exiting { client, status } => self.exiting(client, status),
            Event::Ended(client) => self.ended(client),
            Event::Evicted(client) => self.evicted(client),
            Event::Registered { shim, group, identity, hello } => {
                self.registered(shim, group, identity, hello)
            }
            Event::Introduced { shim, number, identity } => self.introduced(shim, number, identity),
            Event::Told { shim, notice } => self.told(shim, notice),
            Event::Unregistered(shim) => self.unregistered(shim),
            Event::Sampled(usage) => self.sampled(usage),
            Event::Watched => self.sample_within(Duration::ZERO),
            Event::Ordered(order) => self.obey(order),
            Event::Stop => self.stop(),
        }
    }

    /// Whether this time has come. If not, there will be a step when it has.
    fn has_come(&mut self, time: Time) -> bool {
        if time > self.now {
            self.wake_at = Some(self.wake_at.map_or(time, |earlier| earlier.min(time)));
        }
        time <= self.now
    }

    fn since(&self, time: Time) -> Duration {
        self.now.saturating_sub(time)
    }
}
