//! What the shim cannot see, it does not take for absent.

use std::fs;
use std::process::Command;

use mps_shim_tests::{Gpu, Signal, Spawn, eventually, is_alive, needs_simulator, signal, wrapped};

use crate::departures::{await_escrow, beside_neighbours, ends_by_itself};
use crate::faults::fault;
use crate::init::script;
use crate::watch::status_when;

#[test]
fn an_exit_with_no_free_descriptor_and_a_hidden_context_is_held() {
    let steps = "create-context use-up-fds queue=30x100 pop-context exit=0";
    let (status, log) = ends_by_itself("--crash-hold 4s", steps);
    assert_eq!(status, 0);
    assert!(log.contains(r#"how="abrupt""#) && log.contains("cannot be listed"), "{log}");
}

#[test]
fn a_child_forked_with_no_free_descriptor_still_drops_the_driver_s() {
    // Under the lower limits, the numbers that the agent frees are of no use to it.
    for limit in [512, 16, 4] {
        let gpu = Gpu::start();
        let steps = format!("open wait use-up-fds={limit} fork idle");
        let shim = gpu.shim(&format!("run -- tenant {steps}")).start();
        await_escrow(&gpu, &shim);
        shim.send("go");
        shim.expect_stdout("child running");
        let open = fs::read_dir(format!("/proc/{}/fd", shim.expect_number("forked "))).unwrap();
        for target in open.map(|it| fs::read_link(it.unwrap().path()).unwrap()) {
            assert!(!target.to_string_lossy().contains("dev/nvidia"), "{limit}: {target:?}");
        }
    }
}

#[test]
fn a_thread_that_looks_like_the_driver_s_is_parked() {
    for disguise in ["lookalike", "as-driver-thread"] {
        let gpu = Gpu::start();
        let steps = format!("open {disguise}=stand=4x200 idle");
        let shim = gpu.shim(&format!("run --stop-timeout 50s --crash-hold 0 -- tenant {steps}"));
        let (status, log) = beside_neighbours(&gpu, shim, |shim| {
            shim.expect_stdout("standing");
            await_escrow(&gpu, shim);
            shim.signal(Signal::SIGTERM);
        });
        assert_eq!(status, 143);
        assert!(log.contains(r#"how="drained""#), "{disguise}: {log}");
    }
}

#[test]
fn a_doctor_inside_a_tenant_is_not_taken_for_an_unprotected_client() {
    needs_simulator!();
    let gpu = Gpu::start();
    // On a GPU the doctor's probe lives for long enough to be seen.
    let doctor = "MPS_SIM_FAIL=cuLaunchKernel=hang mps-shim doctor --patience 3s; echo done";
    let shim = script(&gpu, "--on-unprotected exit", doctor).finish();
    assert!(shim.status == 0 && !shim.stderr.contains("unprotected"), "{shim:?}");
    assert!(shim.stdout.ends_with("done\n"), "{shim:?}");
}

#[test]
fn a_poisoned_client_leaves_by_itself_once_its_supervisor_has_been_killed() {
    let gpu = Gpu::start();
    let shim = gpu.shim("run -- tenant pid open idle").start();
    let client = shim.expect_number("pid ");
    shim.expect_stdout("idle");
    await_escrow(&gpu, &shim);
    shim.signal(Signal::SIGKILL);
    shim.wait();
    fault(&gpu);
    eventually("the client has gone", || !is_alive(client));
    shim.expect_stderr("it has no supervisor");
    gpu.await_recovery();
}

#[test]
fn the_exit_of_a_cloned_child_does_not_speak_for_its_parent() {
    let gpu = Gpu::start();
    let shim = gpu
        .shim("run --stop-timeout 5m --drain-timeout 4m -- tenant open wait clone=0 idle")
        .start();

    await_escrow(&gpu, &shim);
    shim.send("go");
    let child = shim.expect_number("cloned ");
    eventually("the child has gone", || !is_alive(child));
}

#[test]
fn a_client_has_left_once_its_process_has_even_if_a_cloned_child_lives_on() {
    let gpu = Gpu::start();
    let neighbours = gpu.neighbours(1);
    let entrypoint = "tenant pid open wait clone stand=40x10; exec tenant idle";
    let shim = script(&gpu, "--on-unprotected exit", entrypoint).start();
    let client = shim.expect_number("pid ");
    await_escrow(&gpu, &shim);
    shim.send("go");
    shim.expect_stdout("standing");
    signal(client, Signal::SIGKILL);
    shim.expect("client left");
    status_when(&gpu, &shim, |status| status["clients"] == serde_json::json!([]));
    shim.signal(Signal::SIGTERM);
    assert_eq!(shim.wait(), 143);
    assert!(!shim.stderr().contains("frozen"), "{}", shim.stderr());
    neighbours.assert_unhurt();
}

fn thirteen_clients(gpu: &Gpu, limits: &str) -> Command {
    let entrypoint =
        "ulimit -n; for i in $(seq 13); do tenant open wait stand=40x10 <&3 & done 3<&0; wait";
    let shim =
        script(gpu, "--on-unprotected exit --stop-timeout 20s --drain-timeout 4s", entrypoint);
    wrapped(&["prlimit", &format!("--nofile={limits}")], &shim)
}

#[test]
fn a_low_soft_limit_on_descriptors_binds_the_workload_and_not_the_shim() {
    let gpu = Gpu::start();
    let (status, log) = beside_neighbours(&gpu, thirteen_clients(&gpu, "40:1024"), |shim| {
        assert_eq!(shim.expect_stdout("40"), "40");
        status_when(&gpu, shim, |status| {
            let clients = status["clients"].as_array().unwrap();
            clients.iter().filter(|client| client["in_escrow"] == true).count() == 13
        });
        for _ in 0..13 {
            shim.send("go");
            shim.expect_stdout("standing");
        }
        shim.signal(Signal::SIGTERM);
    });
    assert_eq!((status, log.matches(r#"how="drained""#).count()), (143, 13), "{log}");
}

#[test]
fn a_client_beyond_the_hard_limit_on_descriptors_is_called_unprotected() {
    let gpu = Gpu::start();
    let (status, log) = beside_neighbours(&gpu, thirteen_clients(&gpu, "40:40"), |_| {});
    assert_eq!(status, 78);
    assert!(log.contains("out of descriptors"), "{log}");
}
