//! The machine's promises to clients that wait for each other, and to those that only seem to.

mod job;
mod tenant;

use std::time::Duration;

use mps_shim_protocol::Departure;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use self::job::{Life, Program};
use self::tenant::{Tenant, Way};
use super::examples::rules;
use super::ms;

const LONG: Duration = Duration::from_secs(60);

fn micros(most: u64) -> impl Strategy<Value = Duration> {
    (0..=most).prop_map(Duration::from_micros)
}

fn way() -> impl Strategy<Value = Way> {
    let launcher = prop_oneof![micros(500), micros(400_000)].prop_map(Way::Launcher);
    prop_oneof![Just(Way::ParentDies), Just(Way::ParentIsARank), launcher, Just(Way::Deadline)]
}

prop_compose! {
    fn job(synchronizes: bool)(kernel in 1..10u64, burst in 1..8u64, pauses in vec(micros(20_000), 2..=8)) -> Program {
        Program { kernel: ms(kernel), burst, synchronizes, pauses }
    }
}

prop_compose! {
    /// A client that waits for nobody, with up to 800 ms queued in a few kernels or in many.
    fn loner()(queue in 0..800u64, burst in prop_oneof![1..4u64, 1..200u64], pause in micros(300_000)) -> Program {
        Program { kernel: ms(queue) / burst as u32, burst, synchronizes: true, pauses: vec![pause] }
    }
}

fn running(way: Way, programs: &[Program], age: Duration) -> Tenant {
    let mut tenant = Tenant::start(rules(), way, programs);
    tenant.wait(ms(1) + age);
    tenant
}

/// Gives how long the stop took, from the moment when the last client was due to begin its drain.
fn stop(tenant: &mut Tenant, way: Way) -> Duration {
    let delay = match way {
        Way::Launcher(pause) => pause * (tenant.clients().len() as u32 - 1),
        Way::Deadline => rules().stop_timeout - rules().drain_timeout,
        Way::ParentDies | Way::ParentIsARank => Duration::ZERO,
    };
    let began = tenant.now + delay;
    tenant.stop();
    tenant.wait(LONG);
    assert!(tenant.is_over && tenant.departures.len() == tenant.clients().len());
    tenant.now.saturating_duration_since(began)
}

fn are_all_drained(tenant: &Tenant) -> bool {
    tenant.departures.values().all(|&how| how == Departure::Drained)
}

fn assert_stuck_is_told(tenant: &Tenant, crashed: Option<usize>) {
    for client in tenant.clients().filter(|&it| Some(it) != crashed && tenant.is_ahead(it)) {
        assert_eq!(tenant.departures[&client], Departure::Stuck, "client {client}");
        assert!(tenant.called_stuck.contains(&client), "client {client} died first");
    }
}

proptest! {
    #[test]
    fn ranks_are_ended_only_when_all_are_quiet(way in way(), job in job(true), age in micros(300_000)) {
        let mut tenant = running(way, &[job], age);
        let took = stop(&mut tenant, way);
        prop_assert!(are_all_drained(&tenant) && took < ms(1000), "{:?} after {took:?}", tenant.departures);
        prop_assert!(tenant.endings.iter().all(|&(_, was_any_at_work)| !was_any_at_work));
        prop_assert!(tenant.clients().all(|client| !tenant.is_ahead(client)));
    }

    #[test]
    fn turns_do_not_keep_independent_clients_from_coming_to_rest(
        way in way().prop_filter("all drain at once", |way| !matches!(way, Way::Launcher(_))),
        loners in vec(loner(), 2..6),
        age in micros(900_000),
    ) {
        let mut tenant = running(way, &loners, age);
        let took = stop(&mut tenant, way);
        let longest = loners.iter().map(|it| it.kernel * it.burst as u32).max().unwrap();
        prop_assert!(are_all_drained(&tenant), "{:?}", tenant.departures);
        prop_assert!(took <= 4 * longest + ms(100), "{took:?}");
    }

    #[test]
    fn a_client_that_is_alone_leaves_as_soon_as_it_is_quiet(way in way(), loner in loner(), age in micros(900_000)) {
        let queue = loner.kernel * loner.burst as u32;
        let mut tenant = running(way, &[loner], age);
        let took = stop(&mut tenant, way);
        // An orphan is found by the next scan.
        let search = if way == Way::ParentDies { ms(20) } else { ms(0) };
        prop_assert!(took <= search + queue + ms(2) && tenant.turns_given == 0, "{took:?}");
    }

    #[test]
    fn the_peers_of_a_crashed_rank_are_stuck(
        way in way(),
        job in any::<bool>().prop_flat_map(job),
        (age, delay) in (micros(300_000), micros(300_000)),
        has_launcher_noticed: bool,
    ) {
        let mut tenant = running(way, &[job], age);
        tenant.crash(1);
        tenant.wait(ms(1) + delay);
        if has_launcher_noticed {
            tenant.clients().for_each(|client| tenant.terminate(client));
            tenant.wait(ms(4000));
        }
        stop(&mut tenant, way);
        assert_stuck_is_told(&tenant, Some(1));
    }

    #[test]
    fn a_signal_to_one_worker_ends_it_and_no_other(loners in vec(loner(), 3..6), age in micros(900_000)) {
        let mut tenant = running(Way::ParentDies, &loners, age);
        // The first dies at once. Its death arms the second, which then drains by itself.
        for (worker, loner) in loners.iter().enumerate().take(2) {
            tenant.terminate(worker);
            tenant.wait(loner.kernel * loner.burst as u32 + ms(2));
            prop_assert!(tenant.life(worker) == Life::Dead);
        }
        prop_assert!(tenant.clients().skip(2).all(|client| tenant.life(client) == Life::Running));
    }
}

/// Nothing makes such ranks stop at the same launch, so they come level only by chance, which is
/// less with each further rank.
#[test]
fn a_few_ranks_that_never_synchronize_mostly_come_level_and_any_others_are_called_stuck() {
    let (mut runner, cases) = (TestRunner::deterministic(), (job(false), micros(300_000)));
    let (mut small_jobs, mut small_jobs_drained) = (0, 0);
    for _ in 0..200 {
        let (job, age) = cases.new_tree(&mut runner).unwrap().current();
        let mut tenant = running(Way::ParentDies, &[job], age);
        stop(&mut tenant, Way::ParentDies);
        assert_stuck_is_told(&tenant, None);
        if tenant.clients().len() <= 4 {
            small_jobs += 1;
            small_jobs_drained += usize::from(are_all_drained(&tenant));
        }
    }
    assert!(small_jobs_drained * 10 >= small_jobs * 8, "{small_jobs_drained} of {small_jobs}");
}

#[test]
fn a_client_that_runs_on_holds_a_quiet_one_back_only_while_it_has_work() {
    let loner =
        |kernel, synchronizes| Program { kernel, burst: 1, synchronizes, pauses: vec![ms(50)] };
    for (other, is_held_back) in [(loner(ms(0), true), false), (loner(ms(60), false), true)] {
        let way = Way::Launcher(ms(5000));
        let mut tenant = running(way, &[loner(ms(1), true), other], ms(100));
        tenant.stop();
        tenant.wait(ms(1000));
        assert_eq!(tenant.life(0) == Life::Quiet, is_held_back);
        assert!(tenant.life(1) == Life::Running);
    }
}

#[test]
fn a_client_gets_no_turn_that_its_last_one_shows_would_outlast_the_deadline() {
    let loner = |kernel| Program { kernel, burst: 1, synchronizes: true, pauses: vec![ms(0)] };
    // When the drain of 3 s begins, the first has 0.1 s of work left and the second 2.5 s.
    let mut tenant = running(Way::Deadline, &[loner(ms(2000)), loner(ms(2600))], ms(1900));
    stop(&mut tenant, Way::Deadline);
    assert!(are_all_drained(&tenant) && tenant.turns_given == 1, "{:?}", tenant.departures);
}
