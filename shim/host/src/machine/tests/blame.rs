use mps_shim_mps::log::Entry;
use mps_shim_protocol::host::{Admission, Blame, Directive};
use mps_shim_protocol::operator::Order;

use super::world::World;
use super::{FAILURE, KILLED, SUCCESS, identity};
use crate::machine::Event;

fn three_clients(options: &str) -> World {
    let mut world = World::new(options);
    (1..=3).for_each(|pid| world.attach(pid));
    world.wait(1000);
    world
}

fn verdict(world: &mut World) -> Option<String> {
    world.wait(300);
    world.machine.history().faults.pop().expect("a fault was recorded").culprit
}

#[test]
fn the_log_is_believed_after_a_bad_kernel_even_beside_a_death_that_is_held() {
    let mut world = three_clients("");
    world.end(3, KILLED);
    world.wait(100);
    world.fault(2);
    world.end(1, KILLED);
    assert_eq!(verdict(&mut world).as_deref(), Some("job2"));
    assert_eq!(world.machine.history().faults[0].victims, ["job1"]);
}

#[test]
fn a_death_whose_memory_has_just_gone_is_suspected_and_nobody_is_blamed() {
    for (options, delay) in [("", 3050), ("--hold 0", 50)] {
        let mut world = three_clients(options);
        world.end(3, KILLED);
        world.wait(delay);
        world.fault(1);
        assert_eq!(verdict(&mut world), None, "{options}");
        assert_eq!(world.machine.history().faults[0].suspects, ["job3"]);
    }
}

#[test]
fn an_uncovered_death_may_show_only_after_its_fault() {
    for status in [KILLED, FAILURE] {
        let mut world = three_clients("--hold 0");
        world.fault(1);
        world.wait(30);
        world.end(3, status);
        assert_eq!(verdict(&mut world), None);
    }
}

#[test]
fn a_daemon_that_was_stopped_does_not_take_an_old_fault_for_a_new_one() {
    let mut world = three_clients("");
    world.end(3, KILLED);
    world.wait(3000);
    world.now += std::time::Duration::from_secs(60);
    world.fault(1);
    assert_eq!(verdict(&mut world), None);
}

#[test]
fn nobody_is_blamed_on_a_guess() {
    for deaths in [&[(2, KILLED), (3, KILLED)][..], &[(3, SUCCESS)]] {
        let mut world = three_clients("--hold 0");
        deaths.iter().for_each(|&(pid, status)| world.end(pid, status));
        world.wait(50);
        world.fault(1);
        assert_eq!(verdict(&mut world), None, "{deaths:?}");
    }
}

#[test]
fn a_hold_that_ended_with_the_last_daemon_puts_no_blame_on_a_bystander() {
    for delay in [0, 100] {
        let mut world = three_clients("");
        world.end(3, KILLED);
        world.restart();
        world.wait(delay);
        world.fault(1);
        assert_eq!(verdict(&mut world), None, "{delay}");
    }
}

#[test]
fn nor_does_a_client_that_ended_before_it_was_identified() {
    let (opened, probed) = (Entry::ContextOpened(4), Entry::Served);
    for (entry, culprit) in [(opened, None), (probed, Some("job1"))] {
        let mut world = three_clients("");
        world.log(world.current(), &[Entry::Attached(4), entry, Entry::Detached(4)]);
        world.fault(1);
        assert_eq!(verdict(&mut world).as_deref(), culprit);
    }
}

#[test]
fn each_shim_hears_whose_fault_it_was() {
    let mut world = World::new("");
    let shims = [(1, "culprit"), (2, "victim")].map(|(pid, name)| world.ask(pid, name));
    (1..=2).for_each(|pid| world.attach(pid));
    world.fault(1);
    world.wait(10);
    let blames = [Blame::You, Blame::Tenant("culprit".into())].map(Directive::Blame);
    assert_eq!(shims.map(|shim| world.last_told(shim).cloned().unwrap()), blames);
}

/// What the tenant is told at its start after two faults that lie this far apart.
fn third_start(world: &mut World, apart_millis: u64) -> Admission {
    for pid in 1..=2 {
        let shim = world.ask(pid, "looper");
        world.attach(pid);
        world.fault(pid);
        world.end(pid, FAILURE);
        world.tell([Event::Unregistered(shim)]);
        world.wait(apart_millis);
    }
    start(world)
}

fn start(world: &mut World) -> Admission {
    let shim = world.ask(3, "looper");
    world.wait(1000);
    let Some(Directive::Admission(admission)) = world.last_told(shim) else { panic!() };
    admission.clone()
}

#[test]
fn only_two_faults_in_ten_minutes_make_a_culprit() {
    for (options, apart, is_isolated) in [
        ("--on-culprit isolate", 590_000, true),
        ("--on-culprit isolate", 610_000, false),
        ("", 1000, false),
    ] {
        let Admission::Granted { directory, .. } = third_start(&mut World::new(options), apart)
        else {
            panic!()
        };
        assert_eq!(directory.is_some(), is_isolated, "{options} {apart}");
    }
}

#[test]
fn a_refusal_outlives_the_daemon_and_ends_with_a_release() {
    let mut world = World::new("--on-culprit refuse");
    let refusal = third_start(&mut world, 1000);
    assert!(
        matches!(&refusal, Admission::Refused { reason, .. } if reason.contains("tenant release looper"))
    );
    world.restart();
    assert_eq!(start(&mut world), refusal);
    world.tell([Event::Ordered(Order::Release("looper".into()))]);
    assert!(matches!(start(&mut world), Admission::Granted { directory: None, .. }));
}

#[test]
fn a_culprit_keeps_its_name_when_its_shim_introduces_it_before_it_is_identified() {
    let mut world = three_clients("");
    let (shim, server) = (world.ask(4, "trainer"), world.current());
    world.servers.get_mut(&server).unwrap().clients.insert(4, 0);
    world.tell([
        Event::Logged { server, entry: Entry::Attached(4) },
        Event::Introduced { shim, number: 7, identity: identity(4) },
    ]);
    world.fault(4);
    assert_eq!(verdict(&mut world).as_deref(), Some("trainer"));
}
