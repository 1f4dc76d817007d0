//! Plays a list of happenings on the world, with shims that do as they are told, and checks the
//! daemon's promises after each.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use mps_shim_mps::log::Entry;
use mps_shim_protocol::host::{Admission, Directive, Notice};
use mps_shim_protocol::operator::Order;

use super::world::{Server, World};
use super::{GROUPS, KILLED, SUCCESS, gpu};
use crate::machine::facts::isolation_cell;
use crate::machine::{Event, Place, ServerId, ShimId, Time};

const HOLD: Duration = Duration::from_secs(3);
/// Few, so that orders meet tenants.
pub const NAMES: usize = 5;

/// A number picks among the clients or servers that there are.
#[derive(Clone, Debug)]
pub enum Happening {
    Wait(u64),
    Bare {
        group: usize,
    },
    Tenant {
        group: usize,
        cell: Option<u8>,
        name: usize,
    },
    Leave {
        which: usize,
        status: i32,
    },
    BadKernel(usize),
    /// A client is killed in a kernel that outlasts its hold. The log then names a bystander.
    DeathInALongKernel(usize),
    /// A client is ended with a kernel that never will.
    Stuck(usize),
    Wedge(usize, bool),
    /// The server's log stops, or goes on again.
    Silence(usize, bool),
    Truncate(usize),
    Quit(usize),
    ControlDies(usize),
    LoseCard(u32, bool),
    Order(Order),
    Exclusive(bool),
    Restart,
}

struct Shim {
    name: String,
    wanted: Place,
    /// What it would tell a new daemon.
    notice: Notice,
}

pub struct Play {
    pub world: World,
    living: BTreeMap<i32, Option<Shim>>,
    /// Killed clients whose work nothing has cancelled: when, on which server and on which GPU.
    killed: BTreeMap<i32, (Time, ServerId, usize)>,
    /// The same for stuck ones, whose holds outlast the daemon.
    stuck: BTreeMap<i32, (ServerId, usize)>,
    cordoned: BTreeSet<usize>,
    isolated: BTreeSet<String>,
    /// The names of all who have launched a bad kernel.
    guilty: BTreeSet<String>,
}

impl Play {
    pub fn of(options: &str, happenings: Vec<Happening>) -> Self {
        let (living, killed, stuck, cordoned, isolated, guilty) = Default::default();
        let mut play =
            Self { world: World::new(options), living, killed, stuck, cordoned, isolated, guilty };
        for (pid, happening) in (10..).zip(happenings) {
            play.enact(pid, happening);
        }
        play
    }

    pub fn enact(&mut self, pid: i32, happening: Happening) {
        self.cause(pid, happening);
        self.obey();
        for (pid, (death, ..)) in &self.killed {
            let released = self.world.released.get(pid);
            assert!(released.is_none_or(|&time| time >= *death + HOLD), "a hold was cut short");
        }
        for (pid, (server, _)) in &self.stuck {
            let still_spins = self.world.servers.contains_key(server);
            assert!(self.world.kept.contains_key(pid) || !still_spins, "a stuck client was let go");
        }
        for fault in self.world.machine.history().faults {
            let is_fair = fault.culprit.as_ref().is_none_or(|name| self.guilty.contains(name));
            assert!(is_fair, "an innocent tenant was named: {fault:?}");
        }
        for group in 0..GROUPS.len() {
            let orders = self.world.machine.standing_orders(group);
            assert_eq!(orders.cordon.is_some(), self.cordoned.contains(&group));
            assert!(orders.restricted.iter().map(|it| &it.name).eq(&self.isolated));
        }
    }

    fn cause(&mut self, pid: i32, happening: Happening) {
        match happening {
            Happening::Wait(millis) => self.world.wait(millis),
            Happening::Bare { group } => {
                self.attach(pid, &Place::common(group));
                self.living.insert(pid, None);
            }
            Happening::Tenant { group, cell, name } => {
                let wanted = Place { group, cell: cell.map(|number| number.to_string()) };
                let name = format!("tenant{name}");
                self.world.register(pid, &name, &wanted, Notice::Starting);
                self.living.insert(pid, Some(Shim { name, wanted, notice: Notice::Starting }));
            }
            Happening::Leave { which, status } => self.leave(self.client(which), status),
            Happening::BadKernel(which) => {
                let pid = self.client(which);
                self.guilty.insert(format!("job{pid}"));
                self.guilty
                    .extend(self.living.get(&pid).and_then(|it| Some(it.as_ref()?.name.clone())));
                self.fault(pid);
            }
            Happening::DeathInALongKernel(which) => self.die_in_a_long_kernel(self.client(which)),
            Happening::Stuck(which) => self.end_stuck(self.client(which)),
            Happening::Wedge(which, is_on) => {
                self.server(which).into_iter().for_each(|(_, it)| it.is_wedged = is_on)
            }
            Happening::Silence(which, is_on) => {
                let Some((id, server)) = self.server(which) else { return };
                server.is_log_silent = is_on;
                // Otherwise the daemon finds out at its next check, which is a stated limit.
                self.world.tell([Event::LogTruncated(id)]);
            }
            Happening::Truncate(which) => {
                let Some((id, _)) = self.server(which) else { return };
                self.world.tell([Event::LogTruncated(id)]);
            }
            Happening::Quit(which) => {
                let Some((id, _)) = self.server(which) else { return };
                self.world.log(id, &[Entry::Quitting]);
            }
            Happening::ControlDies(which) => {
                let Some((id, server)) = self.server(which) else { return };
                server.is_dead = true;
                self.killed.retain(|_, (_, server, _)| *server != id);
                self.world.tell([Event::Failed { server: id, why: "killed".into() }]);
            }
            Happening::LoseCard(index, true) => _ = self.world.lost_cards.insert(gpu(index)),
            Happening::LoseCard(index, false) => _ = self.world.lost_cards.remove(&gpu(index)),
            Happening::Order(order) => self.order(order),
            Happening::Exclusive(is_exclusive) => self.world.is_exclusive = is_exclusive,
            Happening::Restart => self.restart(),
        }
    }

    fn client(&self, which: usize) -> i32 {
        self.living.keys().cycle().nth(which).copied().unwrap_or(0)
    }

    fn server(&mut self, which: usize) -> Option<(ServerId, &mut Server)> {
        let id = self.world.servers.keys().cycle().nth(which).copied()?;
        Some((id, self.world.servers.get_mut(&id)?))
    }

    /// With no log, a client is unknown until the next check or read of the card, which is a stated
    /// limit. So a silent server's newcomers come after it has answered, and stay for a while.
    fn attach(&mut self, pid: i32, place: &Place) {
        let is_silent = |world: &World| {
            world.links.get(place).is_some_and(|id| world.servers[id].is_log_silent)
        };
        if is_silent(&self.world) {
            self.world.wait(4500);
        }
        self.world.attach_at(pid, place);
        if is_silent(&self.world) {
            self.world.wait(5500);
        }
    }

    fn position(&self, pid: i32) -> Option<(ServerId, usize)> {
        let id = self.world.server_of(pid)?;
        Some((id, self.world.servers[&id].clients[&pid]))
    }

    fn fault(&mut self, named: i32) {
        let position = self.position(named);
        self.killed.retain(|_, (_, server, at)| Some((*server, *at)) != position);
        self.stuck.retain(|_, at| Some(*at) != position);
        self.world.fault(named);
        // Its verdict waits for late deaths.
        self.world.wait(300);
    }

    fn die_in_a_long_kernel(&mut self, pid: i32) {
        let Some(position) = self.position(pid) else { return };
        let has_work = !self.world.servers[&position.0].poisoned.contains(&pid);
        self.leave(pid, KILLED);
        if has_work && self.killed.contains_key(&pid) {
            self.world.wait(HOLD.as_millis() as u64 + 40);
            let bystander =
                self.living.keys().find(|&&other| self.position(other) == Some(position));
            bystander.copied().into_iter().for_each(|bystander| self.fault(bystander));
        }
    }

    fn end_stuck(&mut self, pid: i32) {
        let Some(position) = self.position(pid).filter(|_| self.living[&pid].is_some()) else {
            return;
        };
        self.world.tell(World::stuck_notices(pid));
        self.leave(pid, KILLED);
        self.stuck.extend(self.killed.remove(&pid).map(|_| (pid, position)));
    }

    fn order(&mut self, order: Order) {
        let has = |group: &usize| GROUPS[*group].iter().any(|&it| Some(&*gpu(it).0) == order.gpu());
        match (&order, (0..GROUPS.len()).find(has)) {
            (Order::Cordon(_) | Order::Evacuate(_), Some(group)) => _ = self.cordoned.insert(group),
            (Order::Uncordon(_), Some(group)) => _ = self.cordoned.remove(&group),
            (Order::Isolate(name), _) => _ = self.isolated.insert(name.clone()),
            (Order::Release(name), _) => _ = self.isolated.remove(name),
            _ => {}
        }
        self.world.tell([Event::Ordered(order)]);
    }

    fn restart(&mut self) {
        // The holds end with the process.
        self.killed.clear();
        self.world.restart();
        for (&pid, shim) in self.living.iter().filter_map(|(pid, it)| Some((pid, it.as_ref()?))) {
            self.world.register(pid, &shim.name, &shim.wanted, shim.notice.clone());
        }
    }

    fn leave(&mut self, pid: i32, status: i32) {
        // A server that is in FAULT and silent does not say whose work it has cancelled.
        if let Some((id, position)) = self.position(pid)
            && status == KILLED
            && self.world.servers[&id].poisoned.is_empty()
            && self
                .world
                .machine
                .tenants
                .involved(id)
                .iter()
                .all(|it| it.pid != pid || it.poisoned.is_none())
        {
            self.killed.insert(pid, (self.world.now, id, position));
        }
        self.living.remove(&pid);
        self.world.end(pid, status);
        self.world.tell([Event::Unregistered(ShimId(pid as u64))]);
    }

    fn obey(&mut self) {
        while !self.world.told.is_empty() {
            let (id, directive) = self.world.told.remove(0);
            let pid = id.0 as i32;
            let Some(Some(shim)) = self.living.get_mut(&pid) else { continue };
            match directive {
                Directive::Admission(Admission::Granted { directory, isolation, .. }) => {
                    assert!(!self.cordoned.contains(&shim.wanted.group), "let past a cordon");
                    let own_cell = self.isolated.get(&shim.name).map(|name| isolation_cell(name));
                    assert_eq!(isolation.is_some(), own_cell.is_some());
                    let cell = own_cell.or(shim.wanted.cell.clone());
                    let place = Place { group: shim.wanted.group, cell };
                    assert_eq!(directory, place.directory(), "sent to the wrong server");
                    shim.notice = Notice::Running { directory };
                    self.world.tell([Event::Told { shim: id, notice: shim.notice.clone() }]);
                    self.attach(pid, &place);
                }
                Directive::Admission(Admission::Refused { .. }) | Directive::Stop { .. } => {
                    self.leave(pid, SUCCESS)
                }
                _ => {}
            }
        }
    }

    pub fn everyone_leaves(&mut self) {
        let pids: Vec<_> = self.living.keys().copied().collect();
        pids.into_iter().for_each(|pid| self.leave(pid, KILLED));
    }

    /// The tenants that still wait for an answer.
    pub fn waiting(&self) -> usize {
        self.living.values().flatten().filter(|shim| shim.notice == Notice::Starting).count()
    }

    /// Ends every order and every trouble that would last by itself.
    pub fn mend_everything(&mut self) {
        (self.world.is_exclusive, self.world.lost_cards) = Default::default();
        self.world.servers.values_mut().for_each(|server| server.is_log_silent = false);
        for indices in GROUPS {
            self.enact(0, Happening::Order(Order::Uncordon(gpu(indices[0]).0)));
        }
    }
}
