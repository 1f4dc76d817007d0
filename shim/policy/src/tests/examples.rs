//! Timelines that no property pins down, such as the hold, the order of orphans and the back-off.

use std::time::Duration;

use libc::SIGTERM;
use mps_shim_console::exit::Exit;

use super::ms;
use super::script::{Deed, Step, Temper};
use super::world::World;
use crate::{Action, Event, Note, OnFault, OnUnprotected, Rules};

pub fn rules() -> Rules {
    Rules {
        stop_timeout: ms(9000),
        drain_timeout: ms(3000),
        max_stop_timeout: ms(9000),
        crash_hold: ms(3000),
        stop_on: vec![SIGTERM],
        stop_signal: None,
        on_fault: OnFault::Exit,
        max_restarts: None,
        fault_signal: None,
        fault_grace: ms(500),
        stall_timeout: None,
        on_unprotected: OnUnprotected::Warn,
        evacuated_status: None,
    }
}

fn obeying_after(delay: u64) -> Temper {
    Temper { obeys_after: Some(ms(delay)), answers_after: Some(ms(0)), ..Temper::default() }
}

fn tenant(rules: Rules, main: Temper, deeds: &[(usize, Deed)]) -> World {
    let mut world = World::new(rules);
    world.start(main, false);
    for &(who, deed) in deeds {
        world.take(Step::Process(who, deed));
        world.wait(ms(0));
    }
    world
}

/// How long from now until the first link is released, and until the shim exits.
fn release_and_exit(mut world: World) -> [Option<Duration>; 2] {
    let began = world.now;
    world.wait(ms(60_000));
    let release = world.trace.when(|action| matches!(action, Action::Release(_)));
    [release, world.trace.ending().map(|(at, _)| at)].map(|at| Some(at? - began))
}

#[test]
fn a_crash_is_held_and_a_clean_exit_is_not() {
    let ending = |deed| tenant(rules(), Temper::default(), &[(0, Deed::Attach), (0, deed)]);
    assert_eq!(release_and_exit(ending(Deed::Crash)), [Some(ms(3000)); 2]);
    assert_eq!(release_and_exit(ending(Deed::Exit)), [Some(ms(0)); 2]);
}

#[test]
fn a_hold_ends_at_the_deadline() {
    let rules = Rules { crash_hold: ms(30_000), ..rules() };
    let world = tenant(rules, Temper::default(), &[(0, Deed::Attach), (0, Deed::Crash)]);
    assert_eq!(release_and_exit(world), [Some(ms(9000)); 2]);
}

#[test]
fn a_successful_job_waits_briefly_unless_a_worker_left_a_queue() {
    for (dying_takes, held_for) in [(0, 1100), (1000, 3000)] {
        let worker = Temper { dying_takes: ms(dying_takes), ..Temper::default() };
        let deeds = [(0, Deed::Fork(worker)), (1, Deed::Attach), (1, Deed::Crash)];
        let mut world = tenant(rules(), Temper::default(), &deeds);
        world.wait(ms(dying_takes));
        world.take(Step::Process(0, Deed::Exit));
        assert_eq!(release_and_exit(world), [Some(ms(held_for)); 2]);
    }
}

/// As in `sh -c 'server | tee log'`.
#[test]
fn the_shell_is_asked_then_the_client_then_tee() {
    let (server, tee) = (obeying_after(1000), obeying_after(0));
    let deeds = [(0, Deed::Fork(tee)), (0, Deed::Fork(server)), (2, Deed::Attach)];
    let mut world = tenant(rules(), obeying_after(100), &deeds);
    let began = world.now;
    world.take(Step::Signal(SIGTERM));
    world.wait(ms(60_000));

    let asked = world.trace.actions().filter_map(|(at, action)| match action {
        Action::Signal { pid, signal: SIGTERM } => Some((pid.as_raw(), (at - began).as_millis())),
        _ => None,
    });
    // In the order of their births: 100 is the shell, 101 is tee and 102 is the server.
    assert_eq!(asked.collect::<Vec<_>>(), [(100, 0), (102, 100), (101, 1300)]);
}

#[test]
fn a_stop_request_cuts_a_long_fault_grace_short() {
    let rules = Rules { fault_grace: ms(30_000), ..rules() };
    let mut world = tenant(rules, Temper::default(), &[(0, Deed::Attach), (0, Deed::Fault)]);
    world.take(Step::Signal(SIGTERM));
    assert_eq!(world.trace.last_deadline(), Some(world.now + ms(9000)));
}

/// Runs the workload for `time`, faults it, and tells how the machine goes on.
fn fault_after(world: &mut World, time: Duration) -> Action {
    world.start(Temper::default(), false);
    world.take(Step::Process(0, Deed::Attach));
    world.wait(time);
    world.take(Step::Process(0, Deed::Fault));
    world.wait(ms(60_000));
    world.trace.ending().unwrap().1.clone()
}

#[test]
fn the_back_off_doubles_up_to_a_limit_and_a_long_run_resets_it() {
    let mut world = World::new(Rules { on_fault: OnFault::Restart, ..rules() });
    for after in [100, 200, 400, 800, 1600, 3200, 6400, 10_000, 10_000].map(ms) {
        assert_eq!(fault_after(&mut world, ms(1000)), Action::Restart { after });
    }
    assert_eq!(fault_after(&mut world, ms(11_000)), Action::Restart { after: ms(100) });
}

#[test]
fn the_last_restart_is_followed_by_the_fault_status() {
    let rules = Rules { on_fault: OnFault::Restart, max_restarts: Some(1), ..rules() };
    let mut world = World::new(rules);
    assert_eq!(fault_after(&mut world, ms(0)), Action::Restart { after: ms(100) });
    assert_eq!(fault_after(&mut world, ms(0)), Action::Exit(Exit::GpuFault));
}

#[test]
fn a_tenant_that_is_known_to_be_innocent_does_not_back_off() {
    let mut world = World::new(Rules { on_fault: OnFault::Restart, ..rules() });
    for after in [100, 200, 400].map(ms) {
        assert_eq!(fault_after(&mut world, ms(0)), Action::Restart { after });
    }
    // The word comes during the back-off, and the next time during the stop.
    assert_eq!(world.handle(Event::Innocent), [Action::Restart { after: ms(0) }]);
    assert_eq!(world.handle(Event::Innocent), []);
    world.start(Temper::default(), false);
    for step in [Step::Process(0, Deed::Attach), Step::Process(0, Deed::Fault), Step::Innocent] {
        world.take(step);
    }
    world.wait(ms(60_000));
    assert_eq!(world.trace.ending().unwrap().1, &Action::Restart { after: ms(0) });
    assert_eq!(fault_after(&mut world, ms(0)), Action::Restart { after: ms(100) });
}

#[test]
fn a_poisoned_client_can_be_ended_alone_after_its_grace() {
    let rules = Rules { on_fault: OnFault::Clients, ..rules() };
    let deeds = [(0, Deed::Fork(Temper::default())), (1, Deed::Attach), (0, Deed::Fault)];
    let mut world = tenant(rules, Temper::default(), &deeds);
    let began = world.now;
    world.wait(ms(60_000));
    let killed = world.trace.when(|action| matches!(action, Action::Signal { .. }));
    assert_eq!((killed, world.trace.stop_began()), (Some(began + ms(500)), None));
    assert!(world.trace.when(|action| *action == Action::Log(Note::Recovered)).is_some());
}
