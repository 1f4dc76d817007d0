//! The witness as scenarios use it, and what keeps the other scenarios off a real GPU.

use std::env;

use mps_shim_tests::{
    Gpu, Queue, Spawn, Way, departures, harmless, needs_simulator, publish, setting, stage,
};

use crate::drill::path_with_dmesg;

#[test]
fn it_tells_bare_victims_from_protected_ones_that_die_together() {
    harmless();
    let gpu = Gpu::start();
    let (neighbours, witness) = (gpu.neighbours(2), gpu.witness());
    let wrappers = ["", "run --crash-hold 1200ms -- mps-shim"];
    let victims = [Way::Kill, Way::Abort, Way::ExitAtOnce].into_iter().flat_map(|way| {
        let start = |wrapper| {
            witness.victim(way, Queue(50, 20), |words| gpu.shim(&format!("{wrapper} {words}")))
        };
        wrappers.map(start)
    });
    let victims: Vec<_> = victims.collect();
    victims.iter().for_each(|victim| assert!(victim.pid() > 0));
    victims.iter().for_each(|victim| victim.work());
    victims.iter().for_each(|victim| victim.strike());
    for (pair, status) in departures(&victims).chunks(2).zip([137, 134, 1]) {
        assert!(pair[0].is_exposed() && !pair[1].is_exposed(), "{pair:?}");
        assert!(pair.iter().all(|one| one.status == status && one.work_ms > 0.0), "{pair:?}");
    }
    neighbours.assert_unhurt();
}

#[test]
fn a_victim_whose_observer_is_lost_is_held_for_its_whole_queue() {
    needs_simulator!();
    let gpu = Gpu::start();
    let mut shim = gpu.shim("");
    let outage = gpu.outage(&mut shim, "cuMemcpyDtoH_v2=1");
    let (neighbours, witness) = (gpu.neighbours(2), mps_shim_tests::Witness::start(shim));
    let victim = witness.victim(Way::Kill, Queue(50, 20), |words| gpu.shim(words));
    victim.work();
    outage.begin();
    victim.strike();
    assert!(mps_shim_tests::attempt(|| victim.departure()).is_none());
    neighbours.assert_unhurt();
}

#[test]
fn a_harmless_scenario_drops_busy_clients_without_harm() {
    harmless();
    needs_simulator!();
    let gpu = Gpu::start();
    let (neighbours, witness) = (gpu.neighbours(2), gpu.witness());
    let victim = witness.victim(Way::Kill, Queue(40, 50), |words| gpu.shim(words));
    let bare = gpu.tenant("stand=40x25").start();
    victim.work();
    bare.expect("standing");
    drop(bare);
    drop(victim);
    drop(witness);
    neighbours.assert_unhurt();
}

/// Runs scenarios of this very program as on a real GPU, which is the simulated one.
#[test]
fn on_a_real_gpu_only_harmless_scenarios_run_and_any_xid_ends_them() {
    needs_simulator!();
    let gpu = Gpu::start();
    let run = |scenario: &str, dmesg: &str, may_fault: &str| {
        let mut scenarios = gpu.command(env::current_exe().unwrap());
        scenarios.args(["--exact", scenario]).env("PATH", path_with_dmesg(&gpu, dmesg));
        scenarios.env("MPS_SHIM_TEST_GPU", "real").env("MPS_SHIM_TEST_STAGE", stage().root());
        scenarios.env("MPS_SHIM_TEST_MAY_FAULT", may_fault).finish()
    };
    let (faulting, harmless) = (
        "drill::fault::it_warns_that_the_gpu_may_need_a_reset",
        "drill::refusals::bad_options_are_refused",
    );
    for (scenario, may_fault, is_skipped) in
        [(faulting, "", true), (faulting, "0", true), (faulting, "1", false), (harmless, "", false)]
    {
        let done = run(scenario, "true", may_fault);
        assert!(done.status == 0 && done.stdout.contains("1 passed"), "{done:?}");
        assert_eq!(done.stderr.contains("skipped"), is_skipped, "{done:?}");
    }
    let xid = "[ -e $0.read ] && echo '[2.0] NVRM: Xid (PCI:0000:53:00): 31, pid=9'; touch $0.read";
    let done = run("drill::refusals::it_refuses_a_gpu_in_use", xid, "");
    assert!(done.status != 0 && done.stdout.contains("nothing more is run"), "{done:?}");
}

#[test]
#[ignore = "a measurement"]
fn a_stop_and_an_exit_with_four_seconds_queued() {
    harmless();
    let gpu = Gpu::start();
    let (neighbours, witness) = (gpu.neighbours(2), gpu.witness());
    let run = "run --mps off --stop-timeout 40s --drain-timeout 20s --crash-hold 5s -- mps-shim";
    for _ in 0..setting("ROUNDS", 2) {
        for (way, status, how) in [(Way::Stop, 143, "drained"), (Way::Exit, 0, "exited")] {
            // One kernel more, since the first has begun.
            let victim =
                witness.victim(way, Queue(41, 100), |words| gpu.shim(&format!("{run} {words}")));
            victim.work();
            victim.strike();
            let (departure, log) = (victim.departure(), victim.process.stderr());
            publish(format_args!("with 4 s queued, {departure}"));
            assert!(!departure.is_exposed() && departure.work_ms > 3900.0, "{departure}");
            assert!(departure.status == status && log.contains(&format!("how=\"{how}\"")), "{log}");
            neighbours.assert_unhurt();
        }
    }
}
