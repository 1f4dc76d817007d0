//! Clients that attach without waiting for admission: they have no agent, or their shim has stalled.

use mps_shim_tests::{Gpu, Process, Signal, Spawn, eventually, is_stopped, needs_simulator};

use super::scripts::{PIPES, scripted};
use super::{PATIENT, pause_daemon};
use crate::daemon::absence::kill_daemon;
use crate::daemon::operator::{clients, list};
use crate::daemon::{Host, assert_computes};

const NO_AGENT: &str = "env -u CUDA_INJECTION64_PATH tenant";

#[track_caller]
fn assert_stopped_for(tenant: &Process, reason: &str) {
    assert_eq!(tenant.wait(), 69);
    assert!(tenant.expect("without waiting for admission").contains(reason));
}

/// Gives a tenant whose client computes on GPU 1, having given up on a shim that was stopped.
fn stalled(host: &Host, options: &str) -> Process {
    let script = format!("echo started; read go; {PIPES}=$0/1 exec tenant ignore=TERM neighbour");
    // With no MPS at first, the shim starts without asking the daemon.
    let tenant = scripted(host, options, &script).env(PIPES, "/dev/null").start();
    tenant.expect_stdout("started");
    tenant.signal(Signal::SIGSTOP);
    eventually("the shim has stopped", || is_stopped(tenant.pid()));
    tenant.send("");
    assert_computes(&tenant);
    tenant.signal(Signal::SIGCONT);
    tenant
}

#[test]
fn one_with_no_agent_is_stopped_by_another_gpu_s_orders_with_or_without_a_daemon() {
    needs_simulator!();
    let (_kept, host) = Host::keeping(Gpu::setup().gpus(2), "");
    host.order("gpu cordon 1");
    // The client is found only after `cuInit`'s handshake. It opens no context, since a stop in a
    // context's handshake would close the server to the second client.
    let script = format!("cd $0; {PIPES}=1 exec {NO_AGENT} init idle");
    // The daemon or the shim may be the first to see it, and the status tells which.
    let stopped = scripted(&host, "", &script).finish();
    assert!([143, 69].contains(&stopped.status) && stopped.stderr.contains("GPU 1 is cordoned"));
    kill_daemon(&host);
    assert_stopped_for(&scripted(&host, "", &script).start(), "GPU 1 is cordoned");
}

#[test]
fn one_with_no_agent_is_stopped_by_a_cordon_after_the_gate_was_skipped() {
    needs_simulator!();
    let host = Host::start(Gpu::setup(), "--gpu 0");
    host.order("gpu cordon 0");
    // With no probe the shim knows no file of the simulator's to watch. It scans as the helper ends.
    let script =
        format!("env -u CUDA_VISIBLE_DEVICES {NO_AGENT} open idle & read go; tenant init; wait");
    let tenant = scripted(&host, "", &script).env("CUDA_VISIBLE_DEVICES", "").start();
    tenant.expect_stdout("idle");
    tenant.send("");
    assert_stopped_for(&tenant, "GPU 0 is cordoned");
}

#[test]
fn one_with_no_agent_counts_on_the_gpu_that_it_named_where_a_later_cordon_lets_it_run() {
    needs_simulator!();
    let host = Host::start(Gpu::setup().gpus(2), "");
    let client = format!("{NO_AGENT} open pid idle");
    let script = format!("export {PIPES}=$0/1; {client} & read go; exec {client}");
    let tenant = scripted(&host, "--name mover", &script).start();
    let await_client = || {
        let pid = tenant.expect_number("pid ");
        eventually("GPU 1 has the client, under its shim", || {
            let card = &host.json("ps")["gpus"][1];
            list(&card["tenants"]).iter().all(|it| it["name"] == "mover" && it["shim"] == true)
                && clients(card).any(|it| it["pid"] == pid)
        });
        tenant.expect("it has no agent");
    };
    await_client();
    host.order("gpu cordon 1");
    tenant.send("");
    await_client();
    host.order("gpu evacuate 1");
    assert_eq!(tenant.wait(), 143);
}

#[test]
fn one_that_gave_up_on_its_shim_is_stopped_by_a_cordon() {
    needs_simulator!();
    let host = Host::start(Gpu::setup().gpus(2), "");
    host.order("gpu cordon 1");
    assert_stopped_for(&stalled(&host, "--stop-timeout 2s"), "GPU 1 is cordoned");
}

#[test]
fn one_that_gave_up_on_its_shim_is_not_ended_early_as_if_it_were_queued() {
    needs_simulator!();
    let host = Host::start(Gpu::setup().gpus(2), "");
    pause_daemon(&host);
    let tenant = stalled(&host, &format!("{PATIENT} --stop-timeout 4s --drain-timeout 1s"));
    tenant.expect("does not answer");
    tenant.signal(Signal::SIGTERM);
    assert_eq!(tenant.wait(), 137);
    host.daemon.signal(Signal::SIGCONT);
}
