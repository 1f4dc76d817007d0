use mps_shim_mps::log::Entry;
use mps_shim_protocol::host::{Admission, Directive, Notice};
use mps_shim_protocol::{Code, Departure};
use prometheus_client::registry::Registry;

use super::world::World;
use super::{KILLED, SUCCESS, gpu, identity};
use crate::machine::{Event, Identity, Place};

/// For how many milliseconds client 1 is held after it has ended and `then` has happened.
fn hold(world: &mut World, status: i32, then: impl FnOnce(&mut World)) -> u128 {
    world.wait(1000);
    let death = world.now;
    world.end(1, status);
    then(world);
    world.wait(5000);
    (world.released[&1] - death).as_millis()
}

fn with_a_client() -> World {
    let mut world = World::new("");
    world.attach(1);
    world
}

#[test]
fn only_a_client_that_left_by_itself_makes_way_for_the_next_job() {
    let next_job = |world: &mut World| world.attach(2);
    assert_eq!(hold(&mut with_a_client(), SUCCESS, |_| {}), 3000);
    assert_eq!(hold(&mut with_a_client(), SUCCESS, next_job), 20);
    assert_eq!(hold(&mut with_a_client(), KILLED, next_job), 3000);
}

#[test]
fn a_fault_ends_every_hold_on_its_server() {
    let mut world = with_a_client();
    world.attach(2);
    assert_eq!(hold(&mut world, KILLED, |world| world.fault(2)), 0);
}

#[test]
fn a_fault_ends_no_hold_on_the_other_gpu_of_a_group() {
    for (named, held) in [(2, 3000), (3, 0)] {
        let mut world = World::new("");
        (1..=3).for_each(|pid| world.attach_at(pid, &Place::common(1)));
        assert_eq!(hold(&mut world, KILLED, |world| world.fault(named)), held);
        assert_eq!(world.machine.history().faults[0].gpu, gpu(1 + named as u32 % 2).0);
    }
}

#[test]
fn a_client_that_outlived_a_fault_is_held_again() {
    let mut world = World::new("");
    let shim = world.ask(1, "survivor");
    world.attach(1);
    world.tell([Event::Introduced { shim, number: 7, identity: identity(1) }]);
    world.tell([Event::Told { shim, notice: Notice::Faulted { client: 7, code: Code(710) } }]);
    world.log(world.current(), &[Entry::ContextClosed(1), Entry::ContextOpened(1)]);
    assert_eq!(hold(&mut world, KILLED, |_| {}), 3000);
}

#[test]
fn the_pid_of_a_dead_client_that_is_still_listed_is_never_followed_again() {
    let mut world = with_a_client();
    world.wait(3000);
    // Its forked child keeps the connection, and in this world the pid then has a new owner.
    let client = *world.followed.keys().next().unwrap();
    world.tell([Event::Ended(client)]);
    world.wait(60_000);
    assert!(world.followed.is_empty());
    world.end(1, KILLED);
    world.wait(10_000);
    assert!(world.machine.tenants.known_pids().is_empty());
}

#[test]
fn a_shim_s_word_counts_for_its_own_clients_alone() {
    for (speaker, container, held) in [(1, None, 0), (2, None, 3000), (2, Some("other"), 3000)] {
        let mut world = World::new("");
        world.ask(1, "owner");
        world.attach(1);
        let shim = world.ask(speaker, "speaker");
        let identity = Identity { container: container.map(Into::into), ..identity(1) };
        world.tell([Event::Introduced { shim, number: 7, identity }]);
        let notice = Notice::Departed { client: 7, how: Departure::Drained };
        assert_eq!(
            hold(&mut world, KILLED, |world| world.tell([Event::Told { shim, notice }])),
            held
        );
    }
}

#[test]
fn those_just_admitted_count_against_the_room() {
    let mut world = World::new("");
    let has_room = |pid| {
        let shim = world.ask(pid, "one of many");
        let told = world.last_told(shim);
        matches!(told, Some(Directive::Admission(Admission::Granted { has_room: true, .. })))
    };
    assert_eq!((1..=60).map(has_room).filter(|&has_room| has_room).count(), 47);
}

#[test]
fn a_wedge_ends_running_clients_only_by_choice() {
    for (on_wedge, is_replaced, is_ended) in
        [("when-idle", true, false), ("replace", true, true), ("report", false, false)]
    {
        let mut world = World::new(&format!("--on-wedge {on_wedge}"));
        let first = world.current();
        world.attach(1);
        world.servers.entry(first).and_modify(|server| server.is_wedged = true);
        world.wait(12_000);
        let found = (world.current() != first, !world.servers.contains_key(&first));
        assert_eq!(found, (is_replaced, is_ended), "{on_wedge}");
    }
}

#[test]
fn a_lingering_client_keeps_newcomers_out_for_under_two_seconds() {
    let mut world = with_a_client();
    let first = world.current();
    world.fault(1);
    world.wait(1999);
    assert!(world.current() != first && world.servers.contains_key(&first));
}

#[test]
fn clients_that_cannot_be_seen_keep_their_server_until_the_log_says_otherwise() {
    let mut world = World::new("--stop-timeout 1h");
    let server = world.current();
    world.log(server, &[Entry::Attached(0), Entry::Attached(0)]);
    world.tell([Event::Stop]);
    for has_exited in [false, true] {
        world.log(server, &[Entry::Detached(0)]);
        world.wait(10_000);
        assert_eq!(world.has_exited, has_exited);
    }
}

#[test]
fn a_cell_s_directory_is_the_same_in_every_release() {
    let place = Place { group: 0, cell: Some("batch".into()) };
    assert_eq!(place.directory().as_deref(), Some("c242945ad3"));
}

#[test]
fn labels_and_records_are_bounded_however_many_names_there_are() {
    let mut world = World::new("");
    for pid in 1..=300 {
        world.attach(pid);
        world.fault(pid);
        world.end(pid, SUCCESS);
        world.wait(4000);
    }
    (1001..=1100).for_each(|pid| _ = world.ask(pid, &format!("tenant{pid}")));
    let (mut registry, mut text) = (Registry::default(), String::new());
    crate::metrics::register(&world.machine, world.now, &mut registry);
    prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
    let series = ["tenant_clients{", "tenant_faults_total{"].map(|name| text.matches(name).count());
    let history = world.machine.history();
    assert_eq!((series, history.faults.len(), history.departures.len()), ([65, 256], 100, 200));
}

#[test]
fn repeated_quits_do_not_make_newcomers_wait_longer() {
    let mut world = World::new("");
    for _ in 0..10 {
        let old = world.current();
        world.log(old, &[Entry::Quitting]);
        world.wait(1000);
        assert_ne!(world.current(), old);
    }
}
