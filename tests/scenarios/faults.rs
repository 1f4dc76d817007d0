//! A poisoned tenant is noticed and leaves, and the GPU recovers.

use mps_shim_tests::{Gpu, Neighbours, Process, Signal, Spawn, eventually, needs_simulator};

use crate::departures::await_escrow;
use crate::watch::status_when;

/// The tenant prints `cue` once it has a context.
pub fn tenant(gpu: &Gpu, words: &str, cue: &str) -> Process {
    let shim = gpu.shim(&format!("run --mps require {words}")).start();
    shim.expect_stdout(cue);
    shim
}

pub fn fault(gpu: &Gpu) {
    gpu.tenant("illegal _exit=0").start().expect("faulted");
}

fn health(gpu: &Gpu, shim: &Process) -> i32 {
    gpu.shim(&format!("health --shim {}", shim.pid())).finish().status
}

fn await_beat(gpu: &Gpu, shim: &Process) {
    status_when(gpu, shim, |status| {
        let clients = status["clients"].as_array().unwrap();
        clients.iter().any(|client| client["last_beat_seconds_ago"].is_number())
    });
}

#[test]
fn an_idle_tenant_leaves_without_running_its_handler() {
    let gpu = Gpu::start();
    let shim = tenant(&gpu, "-- tenant handle=TERM open idle", "idle");
    fault(&gpu);
    assert_eq!(shim.wait(), 75);
    assert!(!shim.stdout().contains("handled"));
    assert!(shim.stderr().contains(r#"how="poisoned""#));
    eventually("a new client runs", || gpu.tenant("queue=1x1 sync").finish().status == 0);
}

#[test]
fn the_status_is_75_whatever_the_workload_returns() {
    let gpu = Gpu::start();
    assert_eq!(gpu.shim("run -- tenant open illegal exit=0").finish().status, 75);
}

#[test]
fn a_device_side_assert_ends_that_tenant_alone() {
    let gpu = Gpu::start();
    let neighbours = gpu.neighbours(1);
    let bystander = tenant(&gpu, "-- tenant open idle", "idle");
    let culprit = gpu.shim("run -- tenant assert idle").finish();
    assert_eq!(culprit.status, 75);
    assert!(culprit.stderr.contains("code=710"), "{}", culprit.stderr);
    neighbours.assert_unhurt();
    assert_eq!(health(&gpu, &bystander), 0);
}

#[test]
fn a_healthy_client_of_a_faulted_tenant_is_drained() {
    let gpu = Gpu::start();
    let neighbours = gpu.neighbours(1);
    let mut shim = gpu.shim("run --drain-timeout 9s -- sh -c");
    let shim = shim.arg("tenant stand=4x100 & tenant wait assert idle; sleep 600").start();
    shim.expect("standing");
    shim.send("go");
    assert_eq!(shim.wait(), 75);
    assert!(shim.stderr().contains(r#"how="drained""#));
    neighbours.assert_unhurt();
}

#[test]
fn a_fault_on_one_gpu_does_not_spread_to_a_clients_other() {
    needs_simulator!();
    let gpu = Gpu::setup().gpus(2).start();
    let neighbours = Neighbours(vec![gpu.tenant("open=1 neighbour").start()]);
    neighbours.0[0].expect("progress");
    let shim =
        tenant(&gpu, "--drain-timeout 9s -- tenant open=all sleep=300 queue=2x2000 idle", "idle");
    fault(&gpu);
    assert_eq!(shim.wait(), 75);
    neighbours.assert_unhurt();
}

#[test]
fn the_fault_signal_is_sent_in_place_of_the_stop_signal() {
    let gpu = Gpu::start();
    let shim = tenant(
        &gpu,
        "--fault-signal usr1 --fault-grace 50s -- tenant handle=USR1,0 open idle",
        "idle",
    );
    fault(&gpu);
    shim.expect_stdout("handled USR1");
    assert_eq!(shim.wait(), 75);
}

#[test]
fn report_leaves_the_tenant_running_and_unhealthy() {
    let gpu = Gpu::start();
    let shim =
        tenant(&gpu, "--on-fault report --fault-grace 0 -- tenant open wait say=alive", "waiting");
    fault(&gpu);
    shim.expect("keeps the GPU down");
    assert_eq!(health(&gpu, &shim), 1);
    assert_eq!(gpu.server_status(), "FAULT");
    shim.send("go");
    shim.expect_stdout("alive");
    assert_eq!(shim.wait(), 75);
}

#[test]
fn the_heartbeat_notices_a_lost_server() {
    let gpu = Gpu::start();
    let shim = tenant(&gpu, "--heartbeat-interval 100ms -- tenant open idle", "idle");
    gpu.kill_daemon();
    assert_eq!(shim.wait(), 75);
}

#[test]
fn a_fault_that_only_a_stream_shows_is_seen_between_beats() {
    needs_simulator!();
    let gpu = Gpu::start();
    let mut shim = gpu.shim("run --heartbeat-interval 30m --stall-timeout 40m -- tenant open idle");
    let outage = gpu.outage(&mut shim, "cuStreamQuery=700");
    let shim = shim.start();
    shim.expect_stdout("idle");
    await_beat(&gpu, &shim);
    outage.begin();
    assert_eq!(shim.wait(), 75);
}

#[test]
fn the_resident_probe_sees_a_fault_that_the_agent_cannot() {
    let gpu = Gpu::start();
    let shim = tenant(&gpu, "--resident-probe -- tenant create-context idle", "idle");
    await_beat(&gpu, &shim);
    fault(&gpu);
    assert_eq!(shim.wait(), 75);
}

#[test]
fn the_resident_probe_leaves_with_the_workload() {
    let gpu = Gpu::start();
    let run = gpu.shim("run --resident-probe --stop-timeout 5m -- tenant open exit=3").finish();
    assert_eq!(run.status, 3);
    eventually("no client is left", || gpu.clients().is_empty());
}

#[test]
fn restart_starts_the_workload_again_until_the_limit() {
    let gpu = Gpu::start();
    let shim = tenant(
        &gpu,
        "--on-fault restart --max-restarts 1 --fault-grace 0 -- tenant open idle",
        "idle",
    );
    fault(&gpu);
    shim.expect_stdout("idle");
    assert_eq!(health(&gpu, &shim), 0);
    fault(&gpu);
    assert_eq!(shim.wait(), 75);
    assert!(shim.stderr().contains("--max-restarts"));
}

#[test]
fn a_stop_during_a_fault_cancels_the_restart() {
    let gpu = Gpu::start();
    let shim = tenant(
        &gpu,
        "--on-fault restart --fault-grace 5m --stop-timeout 600ms -- tenant open idle",
        "idle",
    );
    fault(&gpu);
    shim.expect("the GPU faulted");
    shim.signal(Signal::SIGTERM);
    assert_eq!(shim.wait(), 75);
}

#[test]
fn a_client_that_slips_past_mps_ends_a_tenant_that_requires_it() {
    let gpu = Gpu::start();
    let run = gpu
        .shim("run --mps require -- env CUDA_MPS_PIPE_DIRECTORY=/nonexistent tenant init idle")
        .finish();
    assert_eq!(run.status, 69);
    assert!(run.stderr.contains("outside MPS"), "{}", run.stderr);
}

#[test]
fn a_stalled_heartbeat_is_not_ready_and_nothing_more() {
    needs_simulator!();
    let gpu = Gpu::start();
    let mut shim = gpu.shim("run --heartbeat-interval 50ms --stall-timeout 1s -- tenant open idle");
    let outage = gpu.outage(&mut shim, "cuStreamQuery=600");
    let shim = shim.start();
    await_escrow(&gpu, &shim);
    outage.begin();
    eventually("the tenant is not ready", || health(&gpu, &shim) == 1);
    outage.end();
    shim.expect("the heartbeat is back");
    eventually("the tenant is ready", || health(&gpu, &shim) == 0);
}

#[test]
fn a_job_that_has_ended_is_not_restarted_for_a_helper_s_fault() {
    let gpu = Gpu::start();
    let job = "echo started; tenant ignore=TERM open idle & read line; exit 7";
    let shim = crate::init::script(&gpu, "--on-fault restart --stop-timeout 50s", job).start();
    shim.expect_stdout("idle");
    shim.send("go");
    status_when(&gpu, &shim, |status| status["state"] == "stopping");
    fault(&gpu);
    assert_eq!((shim.wait(), shim.stdout().matches("started").count()), (7, 1));
}

#[test]
fn each_kind_of_fault_is_given_its_own_cause() {
    needs_simulator!();
    let gpu = Gpu::start();
    let causes = [(700, "any tenant"), (710, "client's own"), (806, "daemon"), (810, "terminate")];
    for (code, cause) in causes {
        let mut shim = gpu.shim("run --on-fault report -- tenant open wait");
        let outage = gpu.outage(&mut shim, &format!("cuStreamQuery={code}"));
        let shim = shim.start();
        shim.expect_stdout("waiting");
        outage.begin();
        assert!(shim.expect_stderr(&format!("code={code}")).contains(cause), "{code}");
        let log = shim.finish().stderr;
        outage.end();
        for words in ["any tenant", "GPU faulted", "GPU down"] {
            assert_eq!(log.contains(words), code == 700, "{log}");
        }
    }
}
