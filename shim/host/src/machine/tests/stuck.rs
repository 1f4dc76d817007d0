//! The holds on stuck clients, from their beginning to each of their ends.

use mps_shim_protocol::Departure;
use mps_shim_protocol::host::{Directive, Notice};
use mps_shim_protocol::operator::Order;

use super::world::World;
use super::{KILLED, SUCCESS, gpu, identity};
use crate::machine::{Event, Place, ShimId};

const TEN_MINUTES: u64 = 600_000;

/// Client 1 is stuck and its shim has gone. Client 2 runs on the same server.
fn with_a_stuck_client(options: &str, place: &Place) -> World {
    let mut world = World::new(&format!("--check-interval 1h --attach-interval 1h {options}"));
    let shim = world.register(1, "trainer", place, Notice::Starting);
    world.wait(1000);
    (1..=2).for_each(|pid| world.attach_at(pid, place));
    world.tell(World::stuck_notices(1));
    world.end(1, KILLED);
    world.tell([Event::Unregistered(shim)]);
    world
}

fn stuck_names(world: &World) -> Vec<String> {
    world.machine.listing(world.now).gpus[0].stuck.iter().map(|it| it.tenant.clone()).collect()
}

#[test]
fn the_hold_outlasts_neighbours_and_restarts_and_then_the_server() {
    let mut world = with_a_stuck_client("", &Place::common(0));
    let first = world.current();
    assert_eq!(world.machine.history().departures[0].how, Some(Departure::Stuck));
    for _ in 0..3 {
        world.wait(TEN_MINUTES);
        assert_eq!((stuck_names(&world), world.current()), (vec!["trainer".into()], first));
        world.restart();
    }
    world.end(2, SUCCESS);
    while world.servers.contains_key(&first) {
        world.wait(10);
    }
    assert!(world.kept.contains_key(&1), "it was let go before its server had gone");
    world.wait(1000);
    assert!(world.kept.is_empty() && stuck_names(&world).is_empty());
}

#[test]
fn a_limit_ends_the_hold_but_never_before_an_ordinary_one() {
    for (limit, held_ms) in [("1m", 60_000), ("1s", 3000)] {
        let mut world = with_a_stuck_client(&format!("--stuck-hold {limit}"), &Place::common(0));
        let (death, was_promised) = (
            world.now,
            world
                .told
                .iter()
                .any(|it| matches!(it, (ShimId(1), Directive::Covered { client: 1, .. }))),
        );
        world.wait(100_000);
        assert_eq!((world.released[&1] - death).as_millis(), held_ms);
        assert_eq!(was_promised, held_ms > 3000);
    }
}

#[test]
fn a_fault_or_the_loss_of_its_keeper_between_two_daemons_ends_the_hold() {
    let mut faulted = with_a_stuck_client("", &Place::common(0));
    faulted.fault(2);
    let mut unkept = with_a_stuck_client("", &Place::common(0));
    unkept.kept.clear();
    unkept.restart();
    for world in [faulted, unkept] {
        assert!(world.kept.is_empty() && stuck_names(&world).is_empty());
    }
}

#[test]
fn a_replacement_reaches_a_cell_that_has_a_stuck_client() {
    let cell = Place { group: 0, cell: Some("own".into()) };
    let mut world = with_a_stuck_client("", &cell);
    let first = world.links[&cell];
    world.tell([Event::Ordered(Order::Replace(gpu(0).0))]);
    world.wait(2000);
    assert!(world.links[&cell] != first && world.kept.contains_key(&1));
}

#[test]
fn a_client_that_comes_to_rest_after_a_long_wait_is_not_stuck() {
    let mut world = World::new("");
    let shim = world.ask(1, "trainer");
    world.attach(1);
    world.tell([Event::Introduced { shim, number: 1, identity: identity(1) }]);
    let notices = [true, false].map(|is_stuck| Notice::Stuck { client: 1, is_stuck });
    world.tell(notices.map(|notice| Event::Told { shim, notice }));
    world.end(1, KILLED);
    world.wait(3000);
    assert!(world.released.contains_key(&1));
}
