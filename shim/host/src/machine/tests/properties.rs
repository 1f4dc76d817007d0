//! Whatever happens in whatever order, the world's assertions hold, and so do these.

use std::collections::BTreeMap;
use std::time::Duration;

use mps_shim_protocol::host::{Admission, Directive};
use mps_shim_protocol::operator::Order;
use proptest::prelude::*;

use super::world::{GPU, KILLED, SUCCESS, World};
use crate::machine::{Event, Place, ShimId, Time};

#[derive(Clone, Debug)]
enum Happening {
    Wait(u64),
    Bare,
    Tenant { cell: Option<u8> },
    Leave { which: usize, status: i32 },
    Fault(usize),
    Wedge(usize),
    Recover(usize),
    ControlDies(usize),
    Order(Order),
    Exclusive(bool),
    Restart,
}

fn happenings() -> impl Strategy<Value = Vec<Happening>> {
    let orders = [
        Order::Cordon,
        Order::Uncordon,
        Order::Uncordon,
        Order::Evacuate,
        Order::Replace,
        Order::Replace,
    ];
    let orders = orders.map(|order| Happening::Order(order(GPU.into()))).to_vec();
    let one = prop_oneof![
        6 => prop_oneof![0..400u64, 0..12_000u64].prop_map(Happening::Wait),
        4 => Just(Happening::Bare),
        4 => prop::option::of(0..7u8).prop_map(|cell| Happening::Tenant { cell }),
        3 => (0..9usize, prop::sample::select(vec![KILLED, SUCCESS]))
            .prop_map(|(which, status)| Happening::Leave { which, status }),
        1 => (0..9usize).prop_map(Happening::Fault),
        1 => (0..9usize).prop_map(Happening::Wedge),
        1 => (0..9usize).prop_map(Happening::Recover),
        1 => (0..9usize).prop_map(Happening::ControlDies),
        3 => prop::sample::select(orders),
        1 => any::<bool>().prop_map(Happening::Exclusive),
        1 => Just(Happening::Restart),
    ];
    prop::collection::vec(one, 0..60)
}

struct Play {
    world: World,
    /// Each living pid, with the cell that it asked for.
    living: BTreeMap<i32, Option<String>>,
    /// Those that were killed and not poisoned, and whose hold nothing has cut short since.
    killed: BTreeMap<i32, Time>,
    is_cordoned: bool,
}

impl Play {
    fn of(options: &str, happenings: Vec<Happening>) -> Self {
        let (world, living, killed) = (World::new(options), BTreeMap::new(), BTreeMap::new());
        let mut play = Self { world, living, killed, is_cordoned: false };
        for (pid, happening) in (10..).zip(happenings) {
            play.enact(pid, happening);
            play.admit();
            for (pid, death) in &play.killed {
                let end = *death + Duration::from_secs(3);
                assert!(
                    play.world.released.get(pid).is_none_or(|&time| time >= end),
                    "a hold was cut short"
                );
            }
        }
        play
    }

    fn enact(&mut self, pid: i32, happening: Happening) {
        let world = &mut self.world;
        let client = |which: usize| self.living.keys().cycle().nth(which).copied().unwrap_or(0);
        let server = |world: &World, which: usize| world.servers.keys().cycle().nth(which).copied();
        match happening {
            Happening::Wait(millis) => world.wait(millis),
            Happening::Bare => {
                world.attach(pid, None);
                self.living.insert(pid, None);
            }
            Happening::Tenant { cell } => {
                let cell = cell.map(|number| number.to_string());
                world.ask(pid, &format!("tenant{pid}"), cell.as_deref());
                self.living.insert(pid, cell);
            }
            Happening::Leave { which, status } => self.leave(client(which), status),
            Happening::Fault(which) => {
                self.killed.clear();
                world.fault(client(which));
            }
            Happening::Wedge(which) | Happening::Recover(which) => {
                let is_wedged = matches!(happening, Happening::Wedge(_));
                let found = server(world, which).and_then(|id| world.servers.get_mut(&id));
                found.into_iter().for_each(|server| server.is_wedged = is_wedged);
            }
            Happening::ControlDies(which) => {
                let Some(server) = server(world, which) else { return };
                self.killed.clear();
                world.servers.entry(server).and_modify(|server| server.is_dead = true);
                world.tell([Event::Failed { server, why: "killed".into() }]);
            }
            Happening::Order(order) => {
                if !matches!(order, Order::Replace(_)) {
                    self.is_cordoned = !matches!(order, Order::Uncordon(_));
                }
                world.tell([Event::Ordered(order)]);
            }
            Happening::Exclusive(is_exclusive) => world.is_exclusive = is_exclusive,
            Happening::Restart => world.restart(),
        }
    }

    fn leave(&mut self, pid: i32, status: i32) {
        let server = self.world.server_of(pid).map(|id| &self.world.servers[&id]);
        let is_sound = self.world.machine.clients.values().all(|client| client.poisoned.is_none());
        if status == KILLED && is_sound && server.is_some_and(|it| it.poisoned.is_empty()) {
            self.killed.insert(pid, self.world.now);
        }
        self.living.remove(&pid);
        self.world.end(pid, status);
        self.world.tell([Event::Unregistered(ShimId(pid as u64))]);
    }

    /// Shims do as they have been told.
    fn admit(&mut self) {
        while !self.world.told.is_empty() {
            let (ShimId(pid), directive) = self.world.told.remove(0);
            match (directive, self.living.get(&(pid as i32)).cloned()) {
                (Directive::Admission(Admission::Granted { directory, .. }), Some(cell)) => {
                    assert!(!self.is_cordoned, "admitted past a cordon");
                    assert_eq!(directory, Place { group: 0, cell }.directory());
                    self.world.attach(pid as i32, directory);
                }
                (Directive::Stop { .. }, _) => self.leave(pid as i32, SUCCESS),
                _ => {}
            }
        }
    }

    fn everyone_leaves(&mut self) {
        self.living.clone().into_keys().for_each(|pid| self.leave(pid, KILLED));
    }
}

proptest! {
    #[test]
    fn in_the_end_there_is_one_working_server_and_nothing_else(happenings in happenings()) {
        let mut play = Play::of("", happenings);
        play.everyone_leaves();
        let world = &mut play.world;
        world.tell([Event::Ordered(Order::Uncordon(GPU.into()))]);
        world.wait(90_000);
        prop_assert_eq!((world.servers.len(), world.links.len()), (1, 1));
        prop_assert!(!world.servers[&world.current()].is_wedged);
        let machine = &world.machine;
        prop_assert!(world.followed.is_empty() && machine.clients.is_empty() && machine.inquiries.is_empty());
        prop_assert_eq!((machine.servers.len(), machine.cells.len()), (1, 1));
    }

    #[test]
    fn an_evacuation_leaves_nothing(happenings in happenings()) {
        let mut play = Play::of("", happenings);
        play.enact(0, Happening::Order(Order::Evacuate(GPU.into())));
        play.everyone_leaves();
        play.world.wait(20_000);
        prop_assert!(play.world.servers.is_empty() && play.world.links.is_empty());
        prop_assert!(play.world.machine.is_evacuated(0));
    }

    #[test]
    fn a_stop_ends_in_time_and_keeps_servers_only_if_asked(happenings in happenings(), keeps: bool) {
        let Play { mut world, .. } = Play::of(if keeps { "--keep-servers" } else { "" }, happenings);
        let links = world.links.clone();
        world.tell([Event::Stop]);
        world.wait(8000);
        prop_assert!(world.has_exited);
        prop_assert_eq!(world.links, if keeps { links } else { BTreeMap::new() });
        prop_assert!(keeps || world.servers.is_empty());
    }
}
