//! A new server in front of an old one, and cells beside it.

use std::fs;

use mps_shim_tests::{Gpu, Signal, Spawn, eventually, is_alive, needs_simulator, signal};

use super::operator::{list, pid};
use super::{Host, OFTEN, assert_computes, bare, daemon, root};

#[test]
fn gpu_replace_ends_no_tenant_and_shows_the_split() {
    let host = Host::start(Gpu::setup(), "--gpu 0 --listen 127.0.0.1:0 --memory-limit 2G");
    let (old, first) = (host.computing("--name old"), host.control_pid());
    let later = host.attach("0", host.gpu.tenant("open cue=create-context"));
    later.expect("waiting");
    host.order("gpu replace 0");
    assert!(fs::read_link(root(&host.gpu).join("0/control")).unwrap().is_relative());
    assert!(host.card()["split_seconds"].is_null());
    later.send("");
    assert_eq!(later.wait(), 0);

    let new = host.run("--name new", "memory neighbour");
    assert!(new.expect_number("free=") <= 2048);
    host.card_once("it is split", |card| card["split_seconds"].is_number());
    let split = format!("mps_shim_daemon_split_seconds{{gpu=\"{}\"}} ", host.gpu.uuids()[0]);
    assert!(
        host.order("ps").contains("split for")
            && !host.get("/metrics").contains(&format!("{split}0\n"))
    );
    assert_computes(&old);

    old.signal(Signal::SIGTERM);
    assert_eq!(host.await_servers(1)[0]["current"], true);
    assert!(!is_alive(first) && host.get("/metrics").contains(&format!("{split}0\n")));
    assert_computes(&new);
}

#[test]
fn a_tenant_that_waits_on_a_wedged_daemon_gets_in_beside_those_that_run() {
    let host = Host::start(Gpu::setup(), &format!("--gpu 0 {OFTEN} --check-timeout 1s --misses 2"));
    let (worker, first) = (host.worker("0"), host.control_pid());
    signal(first, Signal::SIGSTOP);
    let waiting = host.computing("--start-timeout 10m");
    assert_eq!(host.replaces(first)["replacements"]["wedged"], 1);
    assert_eq!(host.ask("health").status, 0);
    assert_computes(&worker);
    drop(worker);
    eventually("the old one has gone with its last client", || !is_alive(first));
    assert_computes(&waiting);
}

#[test]
fn a_poisoned_client_that_lingers_keeps_nobody_out() {
    let host = Host::start(Gpu::setup(), "--gpu 0");
    let (lingerer, first) = (host.attach("0", host.gpu.tenant("illegal idle")), host.control_pid());
    lingerer.expect("idle");
    let newcomer = host.computing("");
    assert_eq!(host.replaces(first)["replacements"]["faulted"], 1);
    assert!(lingerer.is_running());
    drop(lingerer);
    host.await_servers(1);
    assert_computes(&newcomer);
}

#[test]
fn where_no_second_server_can_start_it_says_why_and_falls_back() {
    needs_simulator!();
    for (condition, value, cause) in
        [("compute-mode", "Exclusive_Process", "exclusive"), ("taken-mib", "81300", "memory free")]
    {
        let host =
            Host::start(Gpu::setup(), &format!("{OFTEN} --check-timeout 1s --misses 2 --hold 0"));
        let (worker, first) = (host.worker("0"), host.control_pid());
        host.set(condition, value);
        eventually("the replacement is refused for that cause", || {
            let refused = host.operate("gpu replace 0");
            assert_eq!(refused.status, 1, "{refused:?}");
            refused.stdout.contains(cause)
        });
        let alone = host.run("--cell alone", "open").finish();
        assert!(
            alone.status == 69 && alone.stderr.contains(cause) && alone.stdout.is_empty(),
            "{alone:?}"
        );

        signal(first, Signal::SIGSTOP);
        let detail = host.reaches("wedged")["detail"].to_string();
        assert!(
            detail.contains(cause) && detail.contains("until its clients have left"),
            "{detail}"
        );
        assert_computes(&worker);
        drop(worker);
        host.replaces(first);
        host.worker("0");
    }
}

#[test]
fn servers_and_cells_are_bounded() {
    let host = Host::start(Gpu::setup(), "--gpu 0");
    let idle = |options: &str| {
        let tenant = host.run(options, "open idle");
        tenant.expect_stdout("idle");
        tenant
    };
    let mut tenants: Vec<_> = (0..5).map(|cell| idle(&format!("--cell {cell}"))).collect();
    let refused = host.run("--cell sixth", "open").finish();
    assert!(refused.status == 69 && refused.stderr.contains("5 cells"), "{refused:?}");
    for status in [0, 0, 1] {
        tenants.push(idle(""));
        let done = host.operate("gpu replace 0");
        assert!(
            done.status == status && done.stdout.contains("8 servers") == (status == 1),
            "{done:?}"
        );
    }
}

#[test]
fn a_fault_stays_in_its_cell_which_goes_once_it_is_empty() {
    needs_simulator!();
    let host = Host::start(Gpu::setup(), "--memory-limit 2G --cell-timeout 1s");
    let outside = [host.computing(""), host.computing("--name other --cell other")];
    let mate = host.run("--name mate --cell Batch", "memory neighbour");
    assert!(mate.expect_number("free=") <= 2048);
    host.tenant_once("mate", |it| it["cell"] == "batch");
    host.run("--name culprit --cell batch", "illegal idle").wait();
    assert_ne!(mate.wait(), 0);
    assert_eq!(host.faults(1)[0]["cell"], "batch");
    assert!(host.await_servers(2).iter().all(|server| server["cell"] != "batch"));
    outside.iter().for_each(assert_computes);
}

#[test]
fn a_cell_s_dead_control_daemon_is_replaced_alone() {
    let host = Host::start(Gpu::setup(), "--gpu 0");
    host.order("tenant isolate web");
    let (outside, tenant) =
        (host.worker("0"), host.run("--name web --on-fault restart", "open pid idle"));
    host.await_cover(tenant.expect_number("pid "));
    let servers = host.await_servers(2);
    let cell = servers.iter().find(|server| server["cell"] == "isolated:web").unwrap();
    signal(pid(&cell["control_pid"]), Signal::SIGKILL);
    host.await_cover(tenant.expect_number("pid "));
    host.tenant_once("web", |it| it["cell"] == "isolated:web");
    assert!(list(&host.json("history")["faults"]).is_empty());
    assert_computes(&outside);
}

#[test]
fn the_longest_directory_has_room_for_successors_and_cells() {
    let gpu = bare(Gpu::setup());
    let mut long = gpu.directory().join("d").into_os_string().into_string().unwrap();
    long += &"d".repeat(47 - long.len());
    let daemon = daemon(&gpu, &format!("--gpu 0 --directory {long}")).start();
    daemon.expect("the control daemon is ready");
    let mut run = gpu.shim(&format!("run --cell {} -- tenant init", "c".repeat(63)));
    let said = run.env("CUDA_MPS_PIPE_DIRECTORY", format!("{long}/{}", gpu.uuids()[0])).finish();
    assert!(said.stdout.contains("mps=true"), "{said:?}");
    assert_eq!(gpu.shim(&format!("gpu replace 0 --directory {long}")).finish().status, 0);
}
