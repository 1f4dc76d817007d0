//! The time between a daemon that was killed and the next, on the servers that it has left.

use mps_shim_tests::{Gpu, Signal, children, eventually, is_alive, needs_simulator};

use super::{Host, assert_computes};

pub(super) fn kill_daemon(host: &Host) {
    host.daemon.signal(Signal::SIGKILL);
    host.daemon.wait();
}

#[test]
fn a_tenant_that_starts_meanwhile_registers_with_the_next_daemon() {
    let (_kept, mut host) = Host::keeping(Gpu::setup(), "--gpu 0");
    kill_daemon(&host);
    let tenant = host.computing("--name early");
    host.start_again("--gpu 0");
    host.tenant_once("early", |it| it["shim"] == true);
    host.order("gpu evacuate 0");
    assert_eq!(tenant.wait(), 143);
}

#[test]
fn so_does_one_that_has_no_client_yet() {
    let (_kept, mut host) = Host::keeping(Gpu::setup(), "--gpu 0");
    kill_daemon(&host);
    let tenant = host.run("--name early", "idle");
    tenant.expect_stdout("idle");
    host.start_again("--gpu 0");
    host.tenant_once("early", |it| it["shim"] == true);
    host.order("gpu evacuate 0");
    assert_eq!(tenant.wait(), 143);
}

#[test]
fn an_isolated_tenant_that_restarts_meanwhile_stays_in_its_cell() {
    needs_simulator!();
    let (_kept, host) = Host::keeping(Gpu::setup(), "");
    host.order("tenant isolate looper");
    let bystander = host.worker("0");
    let looper = host.run("--name looper --on-fault restart", "open cue=illegal idle");
    looper.expect_stdout("waiting");
    kill_daemon(&host);
    for _ in 0..2 {
        looper.send("");
        looper.expect_stdout("faulted");
        assert_computes(&bystander);
        looper.expect_stdout("waiting");
    }
}

#[test]
fn a_fault_that_no_daemon_saw_is_not_blamed_on_the_bystander_in_the_log() {
    needs_simulator!();
    let (_kept, mut host) = Host::keeping(Gpu::setup(), "");
    let bystander = host.attach("0", host.gpu.tenant("swallow"));
    bystander.expect("swallowing");
    let doomed = host.attach("0", host.gpu.tenant("stand=2x1000"));
    doomed.expect("standing");
    host.await_cover(bystander.pid());
    kill_daemon(&host);
    doomed.signal(Signal::SIGKILL);
    bystander.expect("swallowed");
    host.start_again("");
    let fault = &host.faults(1)[0];
    assert!(fault["culprit"].is_null(), "{fault}");
}

#[test]
fn its_trial_client_finishes_its_handshake_and_the_server_stays_open() {
    needs_simulator!();
    let setup = Gpu::setup().env("MPS_SIM_SERVER_START_MS", "2000");
    let (_kept, host) = Host::keeping(setup, "--log-level debug");
    eventually("the first trial waits for the server to start", || {
        host.daemon.stderr().contains("Starting new server")
    });
    let control = host.control_pid();
    let trials: Vec<_> =
        children(host.daemon.pid()).into_iter().filter(|&it| it != control).collect();
    kill_daemon(&host);
    host.worker("0");
    eventually("the trial has left", || !trials.iter().any(|&pid| is_alive(pid)));
}
