//! One GPU's servers, links and processes. It asserts what must hold at each of the machine's actions.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use mps_shim_mps::control::{self, Answer};
use mps_shim_mps::gpus::Card;
use mps_shim_mps::log::Entry;
use mps_shim_mps::usage::Usage;
use mps_shim_protocol::Gpu;
use mps_shim_protocol::host::{Admission, Directive, Hello, Notice};

use crate::machine::room::MOST_SERVERS;
use crate::machine::*;
use crate::options::{OnWedge, Rules};

pub const GPU: &str = "GPU-a";
pub const KILLED: i32 = 9;
pub const SUCCESS: i32 = 0;
pub const FAILURE: i32 = 3 << 8;
const START: Duration = Duration::from_millis(300);

#[derive(Default)]
pub struct Server {
    pub clients: BTreeSet<i32>,
    pub poisoned: BTreeSet<i32>,
    pub is_wedged: bool,
    pub is_dead: bool,
    has_limits_at: Time,
}

pub struct World {
    pub machine: Machine,
    pub now: Time,
    pub servers: BTreeMap<ServerId, Server>,
    pub links: BTreeMap<Option<String>, ServerId>,
    pub told: Vec<(ShimId, Directive)>,
    /// When each pid's descriptors were closed.
    pub released: BTreeMap<i32, Time>,
    pub is_exclusive: bool,
    pub has_exited: bool,
    pub followed: BTreeMap<ClientId, i32>,
    rules: Rules,
    coming: Vec<(Time, Event)>,
}

fn machine(rules: Rules, first_server: u32, now: Time) -> Machine {
    let card = Card {
        index: 0,
        uuid: Gpu(GPU.into()),
        name: String::new(),
        driver: "580".into(),
        mig: None,
    };
    Machine::new(rules, vec![Group::new(vec![card], "/pipes".into())], first_server, now)
}

impl World {
    pub fn new(options: &str) -> Self {
        let (rules, now) = (super::rules(options), Duration::from_secs(1_800_000_000));
        let (servers, links, told, released, followed, coming) = Default::default();
        let (machine, is_exclusive, has_exited) = (machine(rules, 1, now), false, false);
        let mut world = Self {
            machine,
            now,
            servers,
            links,
            told,
            released,
            is_exclusive,
            has_exited,
            followed,
            rules,
            coming,
        };
        world.wait(1000);
        world
    }

    pub fn current(&self) -> ServerId {
        self.links[&None]
    }

    pub fn tell(&mut self, events: impl IntoIterator<Item = Event>) {
        let mut events: Vec<_> = events.into_iter().collect();
        for _ in 0..100 {
            let actions = self.machine.step(mem::take(&mut events), self.now);
            actions.into_iter().for_each(|action| events.extend(self.carry_out(action)));
            assert!(self.servers.len() <= MOST_SERVERS);
            if events.is_empty() {
                return assert!(self.machine.wake_at().is_none_or(|time| time > self.now));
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
            let due: Vec<_> =
                self.coming.extract_if(.., |it| it.0 <= next).map(|it| it.1).collect();
            self.tell(due);
        }
        self.now = end;
    }

    fn later(&mut self, delay: Duration, event: Event) -> Option<Event> {
        self.coming.push((self.now + delay, event));
        None
    }

    fn carry_out(&mut self, action: Action) -> Option<Event> {
        match action {
            Action::Start { server, .. } => {
                self.servers.insert(
                    server,
                    Server { has_limits_at: self.now + START, ..Server::default() },
                );
                self.later(START, Event::Started(server))
            }
            Action::Link { server, place } => {
                assert!(
                    self.now >= self.servers[&server].has_limits_at,
                    "linked before its limits"
                );
                self.links.insert(place.directory(), server);
                Some(Event::Linked(server))
            }
            Action::Unlink(place) => self.links.remove(&place.directory()).and(None),
            Action::Check(server) => self.answer(server),
            Action::Try { server, .. } => {
                let works = !self.is_exclusive || self.servers.keys().next() == Some(&server);
                let attach =
                    Some(if works { Attach::Attached } else { Attach::Failed("805".into()) });
                self.later(START, Event::Tried { server, attach })
            }
            Action::End(id) => {
                let server = self.servers.remove(&id).expect("a server is ended once");
                let is_forced = self.rules.on_wedge == OnWedge::Replace && server.is_wedged;
                let is_overdue = self.machine.stop_deadline().is_some_and(|time| self.now >= time);
                let may_end =
                    server.clients.is_empty() || server.is_dead || is_forced || is_overdue;
                assert!(may_end, "a server was ended under its clients");
                assert!(self.links.values().all(|&linked| linked != id), "a link leads nowhere");
                self.later(START, Event::Gone(id))
            }
            Action::Follow { client, pid, .. } if self.server_of(pid).is_none() => {
                Some(Event::Ended(client))
            }
            Action::Follow { client, pid, .. } => {
                self.followed.insert(client, pid);
                Some(Event::Identified { client, identity: identity(pid) })
            }
            Action::Cover(client) => Some(Event::Covered { client, result: Ok(()) }),
            Action::Release(client) => {
                self.released.insert(self.followed.remove(&client)?, self.now).and(None)
            }
            Action::Tell(shim, directive) => {
                if let Directive::Admission(Admission::Granted { directory, .. }) = &directive {
                    assert!(self.links.contains_key(directory), "admitted to no server");
                }
                self.told.push((shim, directive));
                None
            }
            Action::Sample(_) => {
                let (gpu, is_exclusive) = (Gpu(GPU.into()), self.is_exclusive);
                let (used_bytes, total_bytes) = (Some(0), Some(80 << 30));
                let usage = Usage {
                    gpu,
                    used_bytes,
                    total_bytes,
                    is_exclusive,
                    users: Vec::new(),
                    recovery_action: None,
                };
                self.later(START, Event::Sampled(vec![usage]))
            }
            // A daemon that can serve nothing is started again.
            Action::Exit(Err(_)) => None,
            Action::Exit(Ok(())) => mem::replace(&mut self.has_exited, true).then_some(None)?,
            Action::Watch { .. }
            | Action::Examine(_)
            | Action::Evict(_)
            | Action::AnnounceReady => None,
        }
    }

    fn answer(&mut self, id: ServerId) -> Option<Event> {
        let server = &self.servers[&id];
        let state = if server.poisoned.is_empty() { "ACTIVE" } else { "FAULT" }.into();
        let listed =
            control::Server { pid: 1, state, clients: server.clients.iter().copied().collect() };
        let (delay, answer) = match server.is_wedged {
            true => (self.rules.check_timeout, Answer::Missed("silent".into())),
            false => (Duration::from_millis(20), Answer::Servers(vec![listed])),
        };
        self.later(delay, Event::Checked { server: id, answer })
    }

    pub fn server_of(&self, pid: i32) -> Option<ServerId> {
        self.servers.iter().find(|(_, server)| server.clients.contains(&pid)).map(|(&id, _)| id)
    }

    pub fn log(&mut self, server: ServerId, entries: &[Entry]) {
        self.tell(entries.iter().map(|&entry| Event::Logged { server, entry }));
    }

    /// Nothing happens if newcomers cannot get in there.
    pub fn attach(&mut self, pid: i32, directory: Option<String>) {
        let Some(&id) = self.links.get(&directory) else { return };
        if let Some(server) =
            self.servers.get_mut(&id).filter(|it| !it.is_wedged && it.poisoned.is_empty())
        {
            server.clients.insert(pid);
            self.log(id, &[Entry::Served, Entry::Attached(pid), Entry::ContextOpened(pid)]);
        }
    }

    pub fn end(&mut self, pid: i32, status: i32) {
        let mut events = Vec::new();
        for (&id, server) in &mut self.servers {
            server.poisoned.remove(&pid);
            if server.clients.remove(&pid) && !server.is_wedged {
                events.push(Event::Logged { server: id, entry: Entry::Detached(pid) });
            }
        }
        for (&client, _) in self.followed.iter().filter(|(_, followed)| **followed == pid) {
            events.push(Event::Exiting { client, status: ExitStatus::from_raw(status) });
            events.push(Event::Ended(client));
        }
        self.tell(events);
    }

    pub fn fault(&mut self, named: i32) {
        let Some(id) = self.server_of(named) else { return };
        self.servers.entry(id).and_modify(|server| server.poisoned = server.clients.clone());
        self.log(id, &[Entry::Named(named), Entry::Fault]);
    }

    /// The shim of the client with this pid asks to start.
    pub fn ask(&mut self, pid: i32, name: &str, cell: Option<&str>) -> ShimId {
        let (shim, identity) =
            (ShimId(pid as u64), Identity { pid: pid + 100_000, ..identity(pid) });
        let hello =
            Hello { name: Some(name.into()), cell: cell.map(Into::into), ..Hello::default() };
        let registered = Event::Registered { shim, group: 0, identity, hello };
        self.tell([registered, Event::Told { shim, notice: Notice::Starting }]);
        shim
    }

    pub fn last_told(&self, shim: ShimId) -> Option<&Directive> {
        self.told.iter().rev().find(|(to, _)| *to == shim).map(|(_, directive)| directive)
    }

    /// The daemon is killed, and another adopts its servers.
    pub fn restart(&mut self) {
        let stored = serde_json::to_string(&self.machine.stored()).unwrap();
        let adopt = |(&id, _): (&ServerId, _)| Adopted {
            id,
            place: self.machine.servers[&id].place.clone(),
            control_pid: 1,
            is_current: self.links.values().any(|&linked| linked == id),
        };
        let adopted = self.servers.iter().map(adopt).collect();
        self.machine = machine(self.rules, self.machine.next_server, self.now);
        (self.coming, self.followed) = Default::default();
        self.machine.restore(serde_json::from_str(&stored).unwrap(), adopted);
        self.tell([]);
    }
}

pub fn identity(pid: i32) -> Identity {
    let (command, ancestors) = (format!("job{pid}"), vec![pid + 100_000]);
    Identity { pid, uid: Some(0), command, ancestors, ..Identity::default() }
}
