//! Budgets on GPU 0, which has 80 GiB: their reservation, their queue, and tenants that exceed them.

use std::collections::BTreeMap;

use mps_shim_protocol::Departure;
use mps_shim_protocol::host::{Admission, Directive, Hello, Notice};
use mps_shim_protocol::share::Share;
use proptest::prelude::*;

use super::world::World;
use super::{KILLED, SUCCESS, gpu, identity, shim_pid};
use crate::machine::{Event, Identity, ShimId};

const GIB: u64 = 1 << 30;
const CARD: u64 = 80 * GIB;

impl World {
    fn register_with_budget(&mut self, pid: i32, name: &str, bytes: u64, notice: Notice) {
        let (shim, identity) =
            (ShimId(pid as u64), Identity { pid: shim_pid(pid), ..identity(pid) });
        let share = Share { budget_bytes: Some(bytes), ..Share::default() };
        let (name, instance) = (Some(name.into()), Some(pid.to_string()));
        let hello = Hello { name, share, instance, ..Hello::default() };
        self.tell([Event::Registered { shim, group: 0, identity, hello }]);
        self.tell([Event::Told { shim, notice }]);
    }

    fn is_granted(&self, pid: i32) -> bool {
        let is_grant =
            |told: &Directive| matches!(told, Directive::Admission(Admission::Granted { .. }));
        self.told.iter().any(|(shim, told)| shim.0 == pid as u64 && is_grant(told))
    }

    /// A client of the shim that is numbered after `owner`.
    fn start_client(&mut self, owner: i32, pid: i32, bytes: u64) {
        let shim = ShimId(owner as u64);
        self.attach(pid);
        self.memory.insert(pid, bytes);
        let identity = Identity { ancestors: vec![shim_pid(owner)], ..identity(pid) };
        let running = Event::Told { shim, notice: Notice::Running { directory: None } };
        self.tell([running, Event::Introduced { shim, number: pid as u64, identity }]);
    }

    fn leave(&mut self, pid: i32, status: i32) {
        let (shim, how) = (
            ShimId(pid as u64),
            if status == SUCCESS { Departure::Exited } else { Departure::Abrupt },
        );
        self.end(pid, status);
        let departed = Event::Told { shim, notice: Notice::Departed { client: pid as u64, how } };
        self.tell([departed, Event::Unregistered(shim), Event::ShimEnded { pid: shim_pid(pid) }]);
    }

    /// A tenant whose budget is 8 GiB, with one process of 5 GiB.
    fn with_one_tenant(options: &str) -> Self {
        let mut world = Self::new(options);
        world.register_with_budget(10, "web", 8 * GIB, Notice::Starting);
        world.wait(1000);
        world.start_client(10, 10, 5 * GIB);
        world.wait(2000);
        world
    }

    /// How often a tenant has been warned, and how often told to end its overrun.
    fn rebukes(&self) -> (usize, usize) {
        let count =
            |is_it: fn(&Directive) -> bool| self.told.iter().filter(|it| is_it(&it.1)).count();
        (
            count(|it| matches!(it, Directive::OverBudget { .. })),
            count(|it| matches!(it, Directive::EndOverrun { .. })),
        )
    }
}

#[derive(Clone, Debug)]
enum Happening {
    Wait(u64),
    /// With a budget of so many GiB.
    Arrive(u64),
    /// One of those that have come, running or not.
    Leave(usize, i32),
    /// The daemon is killed. The shims come back to the next one in the reverse order.
    Restart,
}

#[derive(Default)]
struct Queue {
    /// The budgets of those that wait, by the order of arrival, and of those that run.
    waiting: BTreeMap<i32, u64>,
    running: BTreeMap<i32, u64>,
}

impl Queue {
    fn enact(&mut self, world: &mut World, pid: i32, happening: Happening) {
        match happening {
            Happening::Wait(millis) => world.wait(millis),
            Happening::Arrive(size) => {
                self.waiting.insert(pid, size * GIB);
                world.register_with_budget(
                    pid,
                    &format!("tenant{pid}"),
                    size * GIB,
                    Notice::Starting,
                );
            }
            Happening::Leave(which, status) => {
                let Some(&pid) = self.running.keys().chain(self.waiting.keys()).cycle().nth(which)
                else {
                    return;
                };
                self.running.remove(&pid).or(self.waiting.remove(&pid));
                world.leave(pid, status);
            }
            Happening::Restart => {
                world.restart();
                let running =
                    self.running.iter().map(|it| (it, Notice::Running { directory: None }));
                for ((&pid, &bytes), notice) in
                    running.chain(self.waiting.iter().map(|it| (it, Notice::Starting))).rev()
                {
                    world.register_with_budget(pid, &format!("tenant{pid}"), bytes, notice);
                    world.wait(if self.waiting.len() + self.running.len() < 12 { 600 } else { 0 });
                    self.assert_nothing_is_promised_twice(world);
                }
            }
        }
        self.assert_nothing_is_promised_twice(world);
        while let Some((&pid, &bytes)) =
            self.waiting.iter().find(|(pid, _)| world.is_granted(**pid))
        {
            assert_eq!(self.waiting.pop_first(), Some((pid, bytes)), "{pid} has overtaken");
            self.running.insert(pid, bytes);
            // Some take all of their budget, and some have yet to.
            world.start_client(pid, pid, if pid % 2 == 0 { bytes } else { GIB });
        }
        assert!(world.used_bytes() <= CARD, "a tenant was let in beside held memory");
    }

    fn assert_nothing_is_promised_twice(&self, world: &World) {
        let admitted =
            self.waiting.iter().filter(|(pid, _)| world.is_granted(**pid)).chain(&self.running);
        assert!(admitted.map(|(_, bytes)| bytes).sum::<u64>() <= CARD);
        assert!(world.machine.listing(world.now).gpus[0].memory_reserved_bytes <= CARD);
    }
}

proptest! {
    #[test]
    fn reservations_never_exceed_the_card_and_nobody_overtakes_and_everybody_starts_in_the_end(
        happenings in prop::collection::vec(
            prop_oneof![
                4 => prop_oneof![0..400u64, 0..4000u64].prop_map(Happening::Wait),
                5 => (1..=78u64).prop_map(Happening::Arrive),
                3 => (0..9usize, prop::sample::select(vec![SUCCESS, KILLED])).prop_map(|(which, status)| Happening::Leave(which, status)),
                1 => Just(Happening::Restart),
            ],
            0..50,
        ),
        bytes_with_no_budget in prop_oneof![Just(0), Just(GIB)],
    ) {
        let (mut world, mut queue) = (World::new(""), Queue::default());
        world.attach(5);
        world.memory.insert(5, bytes_with_no_budget);
        (10..).zip(happenings).for_each(|(pid, happening)| queue.enact(&mut world, pid, happening));
        while let Some(&first) = queue.waiting.keys().next() {
            std::mem::take(&mut queue.running).into_keys().for_each(|pid| world.leave(pid, KILLED));
            queue.enact(&mut world, 0, Happening::Wait(5000));
            prop_assert!(queue.running.contains_key(&first), "{:?}", world.last_told(ShimId(first as u64)));
        }
    }
}

#[test]
fn a_crash_loop_waits_for_its_own_hold_though_the_card_has_room() {
    let mut world = World::with_one_tenant("");
    world.leave(10, KILLED);
    world.register_with_budget(11, "web", 8 * GIB, Notice::Starting);
    world.wait(2900);
    assert!(!world.is_granted(11));
    assert_eq!(world.machine.listing(world.now).gpus[0].memory_reserved_bytes, 8 * GIB);
    world.wait(1000);
    assert!(world.is_granted(11));
}

#[test]
fn a_tenant_that_waits_for_its_own_stuck_client_lets_others_pass() {
    let mut world = World::with_one_tenant("");
    world.attach(5);
    world.tell(World::stuck_notices(10));
    world.end(10, KILLED);
    world.tell([Event::Unregistered(ShimId(10))]);
    world.register_with_budget(11, "web", 8 * GIB, Notice::Starting);
    world.register_with_budget(12, "other", 8 * GIB, Notice::Starting);
    world.wait(60_000);
    assert!(!world.is_granted(11) && world.is_granted(12));
}

#[test]
fn a_tenant_that_stays_over_is_warned_and_then_stopped_unless_the_daemon_only_reports() {
    for (options, stops) in [("", 1), ("--on-over-budget report", 0)] {
        let mut world = World::with_one_tenant(options);
        world.start_client(10, 11, 4 * GIB);
        world.wait(1500);
        assert_eq!(world.rebukes(), (1, 0));
        world.wait(1500);
        assert_eq!(world.rebukes(), (1, stops));
    }
}

#[test]
fn a_brief_overlap_and_a_killed_worker_s_hold_stop_nobody() {
    let mut world = World::with_one_tenant("--hold 10s");
    world.start_client(10, 11, 5 * GIB);
    world.wait(1500);
    world.end(10, KILLED);
    world.wait(20_000);
    assert_eq!(world.rebukes(), (1, 0));
}

#[test]
fn a_figure_that_is_not_followed_up_stops_nobody() {
    let mut world = World::with_one_tenant("");
    world.start_client(10, 11, 5 * GIB);
    world.wait(1000);
    world.lost_cards.insert(gpu(0));
    world.wait(20_000);
    world.lost_cards.clear();
    while world.rebukes().0 < 2 {
        world.wait(100);
    }
    assert_eq!(world.rebukes(), (2, 0));
}

#[test]
fn workers_that_die_faster_than_their_holds_end_count_against_a_running_tenant() {
    let mut world = World::with_one_tenant("--hold 60s");
    // The card is read, so that the first worker's memory is known.
    world.wait(5000);
    for pid in 11..14 {
        world.end(pid - 1, KILLED);
        world.start_client(10, pid, 5 * GIB);
        world.wait(1200);
    }
    world.wait(3000);
    assert_eq!(world.rebukes(), (1, 1));
}

#[test]
fn a_card_that_stops_answering_is_judged_by_its_last_figures() {
    let mut world = World::new("");
    world.attach(5);
    world.memory.insert(5, 50 * GIB);
    world.wait(6000);
    world.unreadable_cards.insert(gpu(0));
    world.wait(6000);
    world.register_with_budget(10, "small", 20 * GIB, Notice::Starting);
    world.register_with_budget(11, "large", 20 * GIB, Notice::Starting);
    world.wait(20_000);
    assert!(world.is_granted(10) && !world.is_granted(11));
}

#[test]
fn nothing_is_promised_of_a_card_that_has_never_answered() {
    let mut world = World::new("");
    world.unreadable_cards.insert(gpu(0));
    world.restart();
    world.register_with_budget(10, "web", GIB, Notice::Starting);
    world.wait(20_000);
    assert!(!world.is_granted(10));
    world.unreadable_cards.clear();
    world.wait(6000);
    assert!(world.is_granted(10));
}

#[test]
fn memory_that_a_client_freed_before_its_death_hides_nobody_else_s() {
    let mut world = World::new("--hold 60s");
    world.register_with_budget(10, "web", 40 * GIB, Notice::Starting);
    world.wait(1000);
    world.start_client(10, 10, 40 * GIB);
    world.wait(6000);
    world.memory.insert(10, GIB);
    world.leave(10, KILLED);
    world.attach(5);
    world.memory.insert(5, 30 * GIB);
    world.wait(6000);
    world.register_with_budget(11, "other", 20 * GIB, Notice::Starting);
    world.wait(6000);
    assert!(!world.is_granted(11));
}
