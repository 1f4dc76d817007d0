//! The four steps of a stop, with CUDA clients.

use std::process::Command;

use mps_shim_tests::{Gpu, Signal, Spawn, eventually, is_stopped, needs_simulator, signal};

use crate::departures::{await_escrow, beside_neighbours};
use crate::init::script;

/// Step 1 is short, and the drain has all the time that a loaded machine needs.
const PROMPT_DRAIN: &str = "--stop-timeout 40100ms --drain-timeout 40s";

/// Sends SIGTERM once the tenant has printed `cue`.
fn stop(gpu: &Gpu, tenant: Command, cue: &str) -> (i32, String) {
    beside_neighbours(gpu, tenant, |shim| {
        shim.expect_stdout(cue);
        await_escrow(gpu, shim);
        shim.signal(Signal::SIGTERM);
    })
}

fn assert_drains_and_dies(steps: &str, cue: &str) {
    let gpu = Gpu::start();
    let (status, log) =
        stop(&gpu, gpu.shim(&format!("run --stop-timeout 50s -- tenant {steps}")), cue);
    assert_eq!(status, 143, "{log}");
    assert!(log.contains(r#"how="drained""#), "{log}");
}

fn assert_frozen(steps: &str, reason: &str) {
    let gpu = Gpu::start();
    let tenant = gpu.shim(&format!(
        "run --stop-timeout 2100ms --drain-timeout 2s -- tenant ignore=TERM {steps}"
    ));
    let (status, log) = stop(&gpu, tenant, "standing");
    assert_eq!(status, 137);
    assert!(log.contains("client frozen") && log.contains("the stop was unsafe"), "{log}");
    // A loaded machine may freeze it before its agent has given the reason.
    assert!(!log.contains("cannot be drained") || log.contains(reason), "{log}");
}

#[test]
fn a_client_with_no_handler_drains_and_dies_of_the_signal() {
    assert_drains_and_dies("stand=4x100", "standing");
}

#[test]
fn a_launch_bound_client_is_drained() {
    assert_drains_and_dies("launch-loop", "launching");
}

#[test]
fn a_client_that_waits_on_a_full_queue_is_drained() {
    assert_drains_and_dies("queue=1x1 say=flooding stand=4000x1", "flooding");
}

#[test]
fn a_client_whose_callback_needs_a_lock_of_a_parked_thread_is_drained() {
    assert_drains_and_dies("callback sync block-callback idle", "callback blocked");
}

#[test]
fn a_client_with_host_callbacks_is_drained() {
    assert_drains_and_dies("thread:stand-with-callbacks=40x5 idle", "standing");
}

#[test]
fn a_client_in_mid_capture_is_drained() {
    assert_drains_and_dies("open sleep=200 queue=4x200 mid-capture idle", "capturing");
}

#[test]
fn a_context_that_is_not_primary_is_drained() {
    assert_drains_and_dies("create-context stand=4x100", "standing");
}

#[test]
fn a_client_in_a_reset_loop_is_drained() {
    assert_drains_and_dies("reset-loop", "reset 2");
}

#[test]
fn a_sleeping_thread_that_blocks_signals_does_not_prevent_a_drain() {
    assert_drains_and_dies("masked:idle stand=4x100", "standing");
}

#[test]
fn every_gpu_of_a_client_is_drained() {
    needs_simulator!();
    let gpu = Gpu::setup().gpus(2).start();
    let (status, log) =
        stop(&gpu, gpu.shim("run --crash-hold 0 -- tenant open=all stand=4x200"), "standing");
    assert_eq!(status, 143, "{log}");
}

#[test]
fn a_driver_without_context_events_says_so_and_drains() {
    needs_simulator!();
    let gpu = Gpu::start();
    let mut tenant = gpu.shim("run --crash-hold 0 -- tenant open queue=4x500 idle");
    tenant.env("LD_LIBRARY_PATH", gpu.reduced_driver(|call| call != "cuCtxRecordEvent"));
    let (status, log) = stop(&gpu, tenant, "idle");
    assert_eq!(status, 143);
    assert!(log.contains("no cuCtxRecordEvent") && log.contains(r#"how="drained""#), "{log}");
}

#[test]
fn a_client_that_ignores_the_signal_is_drained_and_killed() {
    let gpu = Gpu::start();
    let (status, log) = stop(
        &gpu,
        gpu.shim(&format!("run {PROMPT_DRAIN} -- tenant ignore=TERM stand=4x100")),
        "standing",
    );
    assert_eq!(status, 137);
    assert!(log.contains(r#"how="drained""#), "{log}");
}

#[test]
fn a_drain_that_began_with_the_signal_runs_on_into_step_2() {
    let gpu = Gpu::start();
    let tenant = gpu.shim(
        "run --stop-timeout 5s --drain-timeout 4s --heartbeat-interval off -- tenant queue=36x100 idle",
    );
    assert_eq!(stop(&gpu, tenant, "idle").0, 143);
}

#[test]
fn a_drain_does_not_crash_a_process_that_is_exiting_from_a_second_thread() {
    let gpu = Gpu::start();
    let tenant = gpu.shim(&format!(
        "run {PROMPT_DRAIN} -- tenant handle=TERM,7 open sleep=300 queue=8x100 idle"
    ));
    let (status, log) = stop(&gpu, tenant, "idle");
    assert!([7, 137].contains(&status), "{status}: {log}");
}

#[test]
fn a_handler_keeps_its_signal_and_its_status() {
    let gpu = Gpu::start();
    assert_eq!(stop(&gpu, gpu.shim("run -- tenant handle=TERM,5 stand=40x5"), "standing").0, 5);
}

#[test]
fn a_handler_that_only_raises_the_signal_again_does_not_prevent_a_drain() {
    assert_drains_and_dies("reraise=TERM stand=4x100", "standing");
}

#[test]
fn a_handler_beneath_one_that_raises_the_signal_again_keeps_its_signal() {
    let gpu = Gpu::start();
    let tenant = gpu.shim("run -- tenant handle=TERM,5 reraise=TERM stand=40x5");
    assert_eq!(stop(&gpu, tenant, "standing").0, 5);
}

#[test]
fn a_handler_that_calls_the_agent_s_keeps_its_signal() {
    let gpu = Gpu::start();
    // The other client's departure arms this one before it has a handler.
    let both = "tenant open wait <&3 & exec tenant pid open cue=chain=TERM neighbour";
    let shim = script(&gpu, "", &format!("exec 3</dev/null; {both}")).start();
    let client = shim.expect_number("pid ");
    shim.expect("client left");
    shim.send("");
    shim.expect_stdout("progress");
    signal(client, Signal::SIGTERM);
    shim.expect_stdout("chained");
    shim.skip_output();
    shim.expect_stdout("progress");
}

#[test]
fn clients_below_a_shell_that_does_not_forward_are_asked_and_tee_gets_their_last_words() {
    let gpu = Gpu::start();
    let mut tenant = gpu.shim("run --stop-timeout 50s -- sh -c");
    let shim = tenant
        .arg("tenant open handle=TERM say=ready await-signal sleep=400 say=saved | tee; true")
        .start();
    shim.expect_stdout("ready");
    await_escrow(&gpu, &shim);
    shim.signal(Signal::SIGTERM);
    shim.expect_stdout("saved");
    assert_eq!(shim.wait(), 143);
}

#[test]
fn a_thread_that_cannot_be_parked_is_frozen() {
    assert_frozen("masked:stand=40x5 idle", "blocks all signals");
}

#[test]
fn a_context_out_of_reach_is_frozen() {
    assert_frozen(
        "create-context queue=40x5 pop-context say=standing idle",
        "current in no thread",
    );
}

#[test]
fn a_client_with_no_agent_is_frozen() {
    let gpu = Gpu::start();
    let tenant = gpu.shim("run --stop-timeout 1500ms --drain-timeout 1400ms -- env -u CUDA_INJECTION64_PATH tenant ignore=TERM stand=40x5");
    let (status, log) = beside_neighbours(&gpu, tenant, |shim| {
        shim.expect("standing");
        shim.signal(Signal::SIGTERM);
    });
    assert_eq!(status, 137);
    assert!(log.contains("client frozen"), "{log}");
}

#[test]
fn a_queue_that_outlasts_the_stop_is_cut_off_and_called_unsafe() {
    let gpu = Gpu::start();
    let shim = gpu.shim("run --stop-timeout 300ms --heartbeat-interval off -- tenant open wait queue=60x25 idle").start();
    await_escrow(&gpu, &shim);
    shim.send("go");
    shim.expect_stdout("idle");
    shim.signal(Signal::SIGTERM);
    shim.expect("the stop was unsafe");
    assert_eq!(shim.wait(), 137);
}

#[test]
fn a_stop_does_not_wait_for_a_client_that_hangs_in_cu_init() {
    let gpu = Gpu::start();
    gpu.daemon().signal(Signal::SIGSTOP);
    let shim = gpu.shim("run --mps off --stop-timeout 5m -- tenant say=starting init").start();
    shim.expect_stdout("starting");
    shim.signal(Signal::SIGTERM);
    assert_eq!(shim.wait(), 143);
}

#[test]
fn a_workload_that_was_stopped_is_continued_so_that_it_can_handle_the_signal_or_drain() {
    for (steps, expected) in [("handle=TERM,5 ", 5), ("", 143)] {
        let gpu = Gpu::start();
        let tenant = gpu.shim(&format!("run --stop-timeout 50s -- tenant pid {steps}stand=40x5"));
        let (status, log) = beside_neighbours(&gpu, tenant, |shim| {
            let pid = shim.expect_number("pid ");
            shim.expect_stdout("standing");
            await_escrow(&gpu, shim);
            signal(pid, Signal::SIGSTOP);
            eventually("it has stopped", || is_stopped(pid));
            shim.signal(Signal::SIGTERM);
        });
        assert_eq!(status, expected, "{log}");
    }
}
