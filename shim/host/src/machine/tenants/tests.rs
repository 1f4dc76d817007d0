use std::collections::BTreeSet;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use mps_shim_protocol::Departure;

use super::*;
use crate::machine::Action;
use crate::machine::facts::Sighting;
use crate::machine::tests::{Clock, KILLED, gpu, identity, shim_pid};

const SERVER: ServerId = 1;

struct Bench {
    tenants: Tenants,
    clock: Clock,
}

impl Bench {
    fn new() -> Self {
        Self { tenants: Tenants::default(), clock: Clock::new("") }
    }

    fn see(&mut self, server: ServerId, sighting: Sighting) -> Vec<Action> {
        self.clock.turn(|turn| self.tenants.sighted(server, 0, sighting, turn))
    }

    /// A client whose descriptors we have, with a context on each of these GPUs.
    fn attach(&mut self, identity: Identity, gpus: &[u32]) -> ClientId {
        let pid = identity.pid;
        let [Action::Follow { client, .. }] = self.see(SERVER, Sighting::Attached(pid))[..] else {
            panic!("a new client is followed");
        };
        self.clock.turn(|turn| self.tenants.identified(client, identity, turn));
        self.clock.turn(|turn| self.tenants.descriptors_copied(client, Ok(()), turn));
        for &index in gpus {
            self.see(SERVER, Sighting::ContextOpened(pid));
            self.see(SERVER, Sighting::ContextLocated(pid, gpu(index)));
        }
        client
    }

    fn register(&mut self, client: i32, group: usize, crash_hold_millis: Option<u64>) -> ShimId {
        let (shim, name) = (ShimId(group as u64), Some("web".into()));
        let process = Identity { pid: shim_pid(client), ..Identity::default() };
        let hello = Hello { name, crash_hold_millis, ..Hello::default() };
        self.tenants.register(shim, group, process, hello);
        shim
    }

    fn kill(&mut self, client: ClientId) {
        self.see(SERVER, Sighting::Detached(self.tenants.clients[&client].identity.pid));
        self.tenants.exiting(client, ExitStatus::from_raw(KILLED));
        self.clock.turn(|turn| self.tenants.ended(client, turn));
    }

    /// Whether a client is released once this much more time has passed.
    fn releases_after(&mut self, millis: u64) -> bool {
        let actions = self.clock.advance(millis).turn(|turn| self.tenants.settle(turn));
        actions.iter().any(|action| matches!(action, Action::Release(_)))
    }

    /// For how many more seconds the newest client's memory may go from under its work.
    fn exposed_for(&self) -> Option<u64> {
        let exposure = self.tenants.involved(SERVER)[0].exposure.clone()?;
        Some(exposure.end().saturating_sub(self.clock.now).as_secs())
    }

    fn names(&self) -> Vec<(String, Option<String>, usize)> {
        let rows = self.tenants.rows(0, None, |_| None).into_iter().map(|row| row.tenant);
        rows.map(|it| (it.name, it.project, it.clients.len())).collect()
    }
}

#[test]
fn a_container_is_one_tenant_and_projects_are_told_apart() {
    let mut bench = Bench::new();
    for (pid, project) in [(1, "alpha"), (2, "alpha"), (3, "beta")] {
        let (container, container_name) = (Some(project.into()), Some("worker".into()));
        let project = Some(project.into());
        bench.attach(Identity { container, container_name, project, ..identity(pid) }, &[0]);
    }
    let row = |project: &str, clients| ("worker".into(), Some(project.into()), clients);
    assert_eq!(bench.names(), [row("alpha", 2), row("beta", 1)]);
}

#[test]
fn a_shim_that_registers_late_gets_its_clients_and_a_tenant_goes_with_the_last_of_both() {
    let mut bench = Bench::new();
    let client = bench.attach(identity(1), &[0]);
    let shim = bench.register(1, 0, Some(0));
    assert_eq!(bench.names(), [("web".into(), None, 1)]);
    bench.clock.turn(|turn| bench.tenants.unregister(shim, turn));
    bench.kill(client);
    assert!(bench.releases_after(3000));
    assert_eq!(bench.tenants.departures()[0].tenant, "web");
    bench.clock.advance(3000).turn(|turn| bench.tenants.forget_departed_clients(turn));
    assert!(bench.tenants.tenants.is_empty() && bench.tenants.clients.is_empty());
}

#[test]
fn the_next_daemon_learns_of_a_client_that_is_still_dying() {
    let mut bench = Bench::new();
    let client = bench.attach(Identity { started: Some(7), ..identity(1) }, &[0]);
    bench.see(SERVER, Sighting::Detached(1));
    bench.tenants.exiting(client, ExitStatus::from_raw(KILLED));
    assert_eq!(Vec::from_iter(bench.tenants.processes_to_remember()), [(SERVER, (1, Some(7)))]);
}

#[test]
fn a_client_on_another_gpu_than_its_shim_is_reported() {
    let mut bench = Bench::new();
    let shim = bench.register(1, 1, None);
    bench.attach(identity(1), &[]);
    assert_eq!(bench.tenants.take_news(), [News::Joined { shim, server: SERVER }]);
}

#[test]
fn a_fault_ends_a_hold_only_if_it_has_cancelled_all_of_the_client_s_work() {
    for (gpus, has_gap, is_released) in [
        (&[1][..], false, true),
        (&[2], false, false),
        (&[1, 2], false, false),
        (&[1], true, false),
    ] {
        let mut bench = Bench::new();
        let client = bench.attach(identity(1), gpus);
        has_gap.then(|| bench.see(SERVER, Sighting::Gap));
        bench.kill(client);
        let faulted = BTreeSet::from([gpu(1)]);
        bench.clock.turn(|turn| bench.tenants.poison(SERVER, Some(&faulted), turn.now, turn));
        assert_eq!(bench.releases_after(0), is_released, "{gpus:?} {has_gap}");
    }
}

#[test]
fn a_client_on_two_servers_keeps_its_hold_when_one_is_lost() {
    let mut bench = Bench::new();
    let client = bench.attach(identity(1), &[0]);
    bench.see(2, Sighting::ContextOpened(1));
    bench.clock.turn(|turn| bench.tenants.lose_server(2, "it died", turn));
    bench.kill(client);
    assert_eq!([2999, 1].map(|millis| bench.releases_after(millis)), [false, true]);
}

#[test]
fn a_client_whose_exit_status_was_missed_does_not_make_way_for_the_next_job() {
    let mut bench = Bench::new();
    let client = bench.attach(identity(1), &[0]);
    bench.clock.turn(|turn| bench.tenants.ended(client, turn));
    bench.attach(identity(2), &[0]);
    assert_eq!([2999, 1].map(|millis| bench.releases_after(millis)), [false, true]);
}

#[test]
fn memory_is_not_gone_while_a_shim_may_hold_it() {
    for (crash_hold, seconds) in [(Some(300), 0), (Some(5000), 2), (None, 57)] {
        let mut bench = Bench::new();
        let shim = bench.register(1, 0, crash_hold);
        let client = bench.attach(identity(1), &[0]);
        bench.kill(client);
        assert_eq!(bench.exposed_for(), None);
        assert!(bench.releases_after(3000));
        assert_eq!(bench.exposed_for(), Some(seconds));
        bench.clock.turn(|turn| bench.tenants.unregister(shim, turn));
        assert_eq!(bench.exposed_for(), Some(0));
    }
}

#[test]
fn nor_while_a_forked_child_keeps_its_connection() {
    let mut bench = Bench::new();
    let client = bench.attach(identity(1), &[0]);
    bench.clock.turn(|turn| bench.tenants.ended(client, turn));
    assert!(bench.releases_after(3000));
    bench.clock.advance(3_600_000).turn(|turn| bench.tenants.forget_departed_clients(turn));
    assert!(bench.exposed_for() > Some(3600));
    bench.see(SERVER, Sighting::Detached(1));
    assert_eq!(bench.exposed_for(), Some(0));
}

#[test]
fn a_client_that_never_had_a_context_had_no_work() {
    let mut bench = Bench::new();
    let client = bench.attach(identity(1), &[]);
    bench.kill(client);
    assert!(bench.releases_after(3000));
    assert_eq!(bench.exposed_for(), None);
}

#[test]
fn a_shim_that_is_late_holds_the_memory_until_it_says_otherwise() {
    let mut bench = Bench::new();
    let shim = bench.register(1, 0, Some(2000));
    let client = bench.attach(identity(1), &[0]);
    let process = Identity { pid: 1, ..Identity::default() };
    bench.clock.turn(|turn| bench.tenants.introduced(shim, 1, process, None, turn));
    bench.kill(client);
    bench.clock.turn(|turn| bench.tenants.departed(shim, 1, Departure::Abrupt, turn));
    assert!(bench.releases_after(3000));
    bench.clock.advance(60_000).turn(|turn| bench.tenants.forget_departed_clients(turn));
    assert!(bench.exposed_for() > Some(0));
    bench.clock.turn(|turn| bench.tenants.released_by_shim(shim, 1, turn));
    assert_eq!(*bench.tenants.involved(SERVER)[0].exposure.clone().unwrap().end(), bench.clock.now);
}

#[test]
fn a_dying_client_is_held_and_suspected_on_each_server_that_it_leaves() {
    let mut bench = Bench::new();
    let client = bench.attach(identity(1), &[0]);
    bench.see(2, Sighting::ContextOpened(1));
    bench.see(2, Sighting::Detached(1));
    assert!(bench.tenants.involved(2).is_empty());
    bench.kill(client);
    assert!(bench.tenants.occupancy()[&2].has_hold && bench.tenants.involved(2).len() == 1);
}

#[test]
fn slots_are_counted_for_each_gpu_of_a_group() {
    let mut bench = Bench::new();
    for (pid, gpus) in [(1, &[1, 2][..]), (2, &[1, 2]), (3, &[2])] {
        bench.attach(identity(pid), gpus);
    }
    assert_eq!(bench.tenants.contexts_on_fullest_gpu(SERVER), 3);
    bench.see(SERVER, Sighting::Gap);
    assert_eq!(bench.tenants.contexts_on_fullest_gpu(SERVER), 5);
}

#[test]
fn a_client_that_came_before_its_shim_registered_is_reported_once_the_shim_runs() {
    let mut bench = Bench::new();
    bench.attach(identity(1), &[]);
    for (group, is_reported) in [(1, false), (0, true)] {
        let shim = bench.register(1, group, None);
        bench.tenants.announce_clients_of(shim);
        let news = Vec::from_iter(is_reported.then_some(News::Joined { shim, server: SERVER }));
        assert_eq!(bench.tenants.take_news(), news);
    }
}
