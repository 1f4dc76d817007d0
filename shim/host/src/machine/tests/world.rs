//! The servers, links, cards and processes of two groups. It asserts what must hold at each of the
//! machine's actions.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use mps_shim_mps::control::{self, Answer};
use mps_shim_mps::log::{DeviceUuid, Entry, LogTrouble};
use mps_shim_mps::usage::{ReadError, Usage, User};
use mps_shim_protocol::Gpu;
use mps_shim_protocol::host::{Admission, Directive, Hello, Notice};

use super::{EPOCH, GROUPS, empty_card, gpu, groups, identity, rules, shim_pid};
use crate::machine::servers::MOST_SERVERS;
use crate::machine::*;
use crate::options::{OnWedge, Rules};

const START: Duration = Duration::from_millis(300);

pub struct Server {
    pub place: Place,
    /// Each client's pid, with the position of its GPU in the group.
    pub clients: BTreeMap<i32, usize>,
    pub poisoned: BTreeSet<i32>,
    pub is_wedged: bool,
    pub is_dead: bool,
    /// What it logs is lost.
    pub is_log_silent: bool,
    has_limits_at: Time,
}

pub struct World {
    pub machine: Machine,
    pub now: Time,
    pub servers: BTreeMap<ServerId, Server>,
    pub links: BTreeMap<Place, ServerId>,
    pub told: Vec<(ShimId, Directive)>,
    /// When each pid's descriptors were closed.
    pub released: BTreeMap<i32, Time>,
    pub followed: BTreeMap<ClientId, i32>,
    /// The pids whose descriptors a keeper has. Here it goes by its client's pid.
    pub kept: BTreeMap<i32, Vec<ServerId>>,
    /// What each pid has allocated. That stays taken until it has been released.
    pub memory: BTreeMap<i32, u64>,
    pub is_exclusive: bool,
    pub lost_cards: BTreeSet<Gpu>,
    pub unreadable_cards: BTreeSet<Gpu>,
    pub open_cards: BTreeSet<Gpu>,
    pub has_exited: bool,
    rules: Rules,
    coming: Vec<(Time, Event)>,
    restarts: u32,
}

fn machine(rules: Rules, ledger: Ledger, first_server: ServerId, now: Time) -> Machine {
    let mut machine = Machine::new(rules, ledger, Default::default(), first_server, now);
    groups().into_iter().for_each(|group| machine.add_group(group));
    machine
}

impl World {
    pub fn new(options: &str) -> Self {
        let (servers, links, told, released, followed, lost_cards, open_cards, coming) =
            Default::default();
        let mut world = Self {
            machine: machine(rules(options), Ledger::default(), 1, EPOCH),
            now: EPOCH,
            servers,
            links,
            told,
            released,
            followed,
            kept: BTreeMap::new(),
            memory: BTreeMap::new(),
            is_exclusive: false,
            lost_cards,
            unreadable_cards: BTreeSet::new(),
            open_cards,
            has_exited: false,
            rules: rules(options),
            coming,
            restarts: 0,
        };
        world.wait(1000);
        world
    }

    /// That of GPU 0.
    pub fn current(&self) -> ServerId {
        self.links[&Place::common(0)]
    }

    pub fn tell(&mut self, events: impl IntoIterator<Item = Event>) {
        let mut events: Vec<_> = events.into_iter().collect();
        for _ in 0..100 {
            let actions = self.machine.step(mem::take(&mut events), self.now);
            actions.into_iter().for_each(|action| events.extend(self.carry_out(action)));
            for group in 0..GROUPS.len() {
                let here = self.servers.values().filter(|server| server.place.group == group);
                assert!(here.count() <= MOST_SERVERS);
            }
            if events.is_empty() {
                return;
            }
        }
        panic!("it never comes to rest");
    }

    pub fn wait(&mut self, millis: u64) {
        let end = self.now + Duration::from_millis(millis);
        while let Some(next) = (self.coming.iter().map(|it| it.0).chain(self.machine.wake_at()))
            .min()
            .filter(|&next| next <= end && !self.has_exited)
        {
            self.now = next;
            let due = self.coming.extract_if(.., |it| it.0 <= next).map(|it| it.1);
            let due: Vec<_> = due.collect();
            self.tell(due);
        }
        self.now = end;
        // A keeper that no daemon knows of ends by itself, after its servers.
        self.kept.retain(|pid, servers| {
            self.followed.values().any(|it| it == pid)
                || servers.iter().any(|it| self.servers.contains_key(it))
        });
    }

    fn later(&mut self, delay: Duration, event: Event) -> Option<Event> {
        self.coming.push((self.now + delay, event));
        None
    }

    fn carry_out(&mut self, action: Action) -> Option<Event> {
        match action {
            Action::Start { server: id, place } => {
                let (clients, poisoned, is_wedged, is_dead, is_log_silent) = Default::default();
                let has_limits_at = self.now + START;
                let server = Server {
                    place,
                    clients,
                    poisoned,
                    is_wedged,
                    is_dead,
                    is_log_silent,
                    has_limits_at,
                };
                self.servers.insert(id, server);
                self.later(START, Event::Started(id))
            }
            Action::Link { server, place } => {
                assert!(self.now >= self.servers[&server].has_limits_at, "linked with no limits");
                self.links.insert(place, server);
                Some(Event::Linked(server))
            }
            Action::Unlink(place) => self.links.remove(&place).and(None),
            Action::Check(server) => self.answer(server),
            Action::Try { server, .. } => {
                let group = self.servers[&server].place.group;
                let first = self.servers.iter().find(|(_, it)| it.place.group == group);
                let works = !self.is_exclusive || first.is_some_and(|(&id, _)| id == server);
                let attach = if works { Attach::Attached } else { Attach::Failed("805".into()) };
                self.later(START, Event::Tried { server, attach: Some(attach) })
            }
            Action::End(id) => self.end_server(id),
            Action::Follow { client, pid, .. } if self.server_of(pid).is_none() => {
                Some(Event::Ended(client))
            }
            Action::Follow { client, pid, .. } => {
                self.followed.insert(client, pid);
                Some(Event::Identified { client, identity: identity(pid) })
            }
            Action::CopyUvmDescriptors(client) => Some(Event::Copied { client, result: Ok(()) }),
            Action::StartKeeper { client, servers } => {
                let keeper = Keeper { pid: self.followed[&client], started: Some(1) };
                self.kept.insert(keeper.pid, servers);
                Some(Event::KeeperStarted { client, keeper })
            }
            Action::FollowKeeper { client, keeper } if self.kept.contains_key(&keeper.pid) => {
                self.followed.insert(client, keeper.pid).and(None)
            }
            Action::FollowKeeper { client, .. } => Some(Event::KeeperEnded(client)),
            Action::Release(client) => {
                self.kept.remove(self.followed.get(&client)?);
                self.released.insert(self.followed.remove(&client)?, self.now).and(None)
            }
            Action::Tell(shim, directive) => {
                if let Directive::Admission(Admission::Granted { .. }) = &directive {
                    let place = self.machine.admission.place_of(shim).unwrap();
                    assert!(self.links.contains_key(&place), "admitted to no server");
                }
                self.told.push((shim, directive));
                None
            }
            Action::ReadCard(gpu) => {
                self.open_cards.insert(gpu.clone());
                let usage = match self.lost_cards.contains(&gpu) {
                    true => Err(ReadError::Lost("off the bus".into())),
                    false if self.unreadable_cards.contains(&gpu) => {
                        Err(ReadError::Unreadable("it hangs".into()))
                    }
                    false => Ok(self.usage(&gpu)),
                };
                self.later(START, Event::CardRead { gpu, usage })
            }
            Action::CloseCard(gpu) => {
                self.open_cards.remove(&gpu);
                Some(Event::CardClosed { gpu, is_closed: true })
            }
            Action::Exit(Ok(())) => mem::replace(&mut self.has_exited, true).then_some(None)?,
            // A daemon that can serve nothing is started again.
            Action::Exit(Err(_))
            | Action::SetLimits(_)
            | Action::Watch { .. }
            | Action::FollowShim { .. }
            | Action::Examine(_)
            | Action::Evict(_)
            | Action::AnnounceReady => None,
        }
    }

    fn usage(&self, of: &Gpu) -> Usage {
        let mut users = Vec::new();
        for Server { place, clients, .. } in self.servers.values() {
            let here = clients.iter().filter(|(_, at)| gpu(GROUPS[place.group][**at]) == *of);
            users.extend(here.map(|(&pid, _)| User {
                pid,
                program: String::new(),
                bytes: self.memory.get(&pid).copied(),
                is_server: false,
            }));
        }
        let used_bytes = Some(if *of == gpu(0) { self.used_bytes() } else { 0 });
        Usage { is_exclusive: self.is_exclusive, used_bytes, users, ..empty_card(of) }
    }

    /// Of GPU 0, the only one on which tests allocate.
    pub fn used_bytes(&self) -> u64 {
        let is_mapped = |pid: &i32| {
            self.server_of(*pid).is_some() || self.followed.values().any(|it| it == pid)
        };
        self.memory.iter().filter(|(pid, _)| is_mapped(pid)).map(|(_, bytes)| bytes).sum()
    }

    fn end_server(&mut self, id: ServerId) -> Option<Event> {
        let server = self.servers.remove(&id).expect("a server is ended once");
        let is_forced = self.rules.on_wedge == OnWedge::Replace && server.is_wedged;
        let is_overdue = self.machine.stop_deadline().is_some_and(|time| self.now >= time);
        let may_end = server.clients.is_empty() || server.is_dead || is_forced || is_overdue;
        assert!(may_end, "a server was ended under its clients");
        assert!(self.links.values().all(|&linked| linked != id), "a link leads nowhere");
        self.later(START, Event::Gone(id))
    }

    fn answer(&mut self, id: ServerId) -> Option<Event> {
        let server = &self.servers[&id];
        let state = if server.poisoned.is_empty() { "ACTIVE" } else { "FAULT" }.into();
        let clients = server.clients.keys().copied().collect();
        let listed = vec![control::Server { pid: 1, state, clients }];
        let (delay, answer) = match server.is_wedged {
            true => (self.rules.check_timeout, Answer::Missed("silent".into())),
            false => (Duration::from_millis(20), Answer::Servers(listed)),
        };
        let log_trouble = (server.is_log_silent && !server.is_wedged).then_some(LogTrouble::Silent);
        self.later(delay, Event::Checked { server: id, answer, log_trouble })
    }

    pub fn server_of(&self, pid: i32) -> Option<ServerId> {
        self.servers.iter().find(|(_, it)| it.clients.contains_key(&pid)).map(|(&id, _)| id)
    }

    pub fn log(&mut self, server: ServerId, entries: &[Entry]) {
        if !self.servers[&server].is_log_silent {
            self.tell(entries.iter().map(|&entry| Event::Logged { server, entry }));
        }
    }

    /// To the common server of GPU 0.
    pub fn attach(&mut self, pid: i32) {
        self.attach_at(pid, &Place::common(0));
    }

    /// In a group, odd and even pids use different GPUs. Nothing happens if newcomers can't get in.
    pub fn attach_at(&mut self, pid: i32, place: &Place) {
        let Some(&id) = self.links.get(place) else { return };
        let server = self.servers.get_mut(&id).filter(|it| !it.is_wedged && it.poisoned.is_empty());
        let Some(server) = server else { return };
        let position = pid as usize % GROUPS[place.group].len();
        server.clients.insert(pid, position);
        let device = DeviceUuid::parse(&gpu(GROUPS[place.group][position]).0).unwrap();
        let located = Entry::ContextLocated { pid, device };
        self.log(id, &[Entry::Served, Entry::Attached(pid), Entry::ContextOpened(pid), located]);
    }

    pub fn end(&mut self, pid: i32, status: i32) {
        let mut events = Vec::new();
        for (&id, server) in &mut self.servers {
            server.poisoned.remove(&pid);
            if server.clients.remove(&pid).is_some() && !server.is_wedged && !server.is_log_silent {
                events.push(Event::Logged { server: id, entry: Entry::Detached(pid) });
            }
        }
        for (&client, _) in self.followed.iter().filter(|(_, followed)| **followed == pid) {
            events.push(Event::Exiting { client, status: ExitStatus::from_raw(status) });
            events.push(Event::Ended(client));
        }
        self.tell(events);
    }

    /// The GPU of this client faults, and the log names it.
    pub fn fault(&mut self, named: i32) {
        let Some(id) = self.server_of(named) else { return };
        let server = self.servers.get_mut(&id).unwrap();
        let position = server.clients[&named];
        let victims = server.clients.iter().filter(|(_, at)| **at == position);
        server.poisoned.extend(victims.map(|(&pid, _)| pid));
        self.log(id, &[Entry::Named(named), Entry::Fault, Entry::DeviceReset(position)]);
    }

    /// The shim of the client with this pid asks to start on GPU 0.
    pub fn ask(&mut self, pid: i32, name: &str) -> ShimId {
        self.register(pid, name, &Place::common(0), Notice::Starting)
    }

    pub fn register(&mut self, pid: i32, name: &str, wanted: &Place, notice: Notice) -> ShimId {
        let (shim, identity) =
            (ShimId(pid as u64), Identity { pid: shim_pid(pid), ..identity(pid) });
        let (name, cell) = (Some(name.into()), wanted.cell.clone());
        let hello = Hello { name, cell, crash_hold_millis: Some(300), ..Hello::default() };
        let registered = Event::Registered { shim, group: wanted.group, identity, hello };
        self.tell([registered, Event::Told { shim, notice }]);
        shim
    }

    /// The shim of the client with this pid says that it is stuck.
    pub fn stuck_notices(pid: i32) -> [Event; 2] {
        let (shim, client) = (ShimId(pid as u64), pid as u64);
        let notice = Notice::Stuck { client, is_stuck: true };
        [
            Event::Introduced { shim, number: client, identity: identity(pid) },
            Event::Told { shim, notice },
        ]
    }

    pub fn last_told(&self, shim: ShimId) -> Option<&Directive> {
        self.told.iter().rev().find(|(to, _)| *to == shim).map(|(_, directive)| directive)
    }

    /// The daemon is killed, and another adopts its servers.
    pub fn restart(&mut self) {
        let stored = serde_json::to_string(&self.machine.stored()).unwrap();
        let Stored { ledger, mut servers, claims } = serde_json::from_str(&stored).unwrap();
        let adopt = |(&id, server): (&ServerId, &Server)| {
            Event::Adopted(Adopted {
                id,
                place: server.place.clone(),
                gpus: GROUPS[server.place.group].iter().copied().map(gpu).collect(),
                control_pid: 1,
                is_current: self.links.values().any(|&linked| linked == id),
                stored: servers.remove(&id),
            })
        };
        let adopted: Vec<_> = self.servers.iter().map(adopt).collect();
        self.restarts += 1;
        self.machine = machine(self.rules, ledger, self.restarts * 10_000, self.now);
        (self.coming, self.followed, self.open_cards) = Default::default();
        self.tell(adopted.into_iter().chain([Event::Inherited(claims)]));
    }
}
