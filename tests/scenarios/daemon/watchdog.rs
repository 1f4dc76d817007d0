//! Daemons that are busy, full, dead, wedged or closed to newcomers.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use mps_shim_tests::{Gpu, Signal, Spawn, eventually, fill, is_alive, needs_simulator, signal};

use super::{Host, OFTEN, assert_computes, bare, daemon, path_with_prelude, root};

const HASTY: &str = "--check-interval 100ms --check-timeout 1s --misses 2";

#[test]
fn a_dead_daemon_is_replaced_in_the_same_directory_and_other_gpus_are_untouched() {
    needs_simulator!();
    // With checks an hour apart, only the death itself can bring the replacement.
    let host = Host::start(Gpu::setup().gpus(2), "--check-interval 1h");
    let inode = || fs::metadata(root(&host.gpu).join("0")).unwrap().ino();
    let (lost, bystander) = (host.worker("0"), host.worker("1"));
    let (first, other, directory) = (host.control_pid(), host.status(1)["pid"].clone(), inode());
    // An open directory keeps its inode number from being used again.
    let _mounted = fs::File::open(root(&host.gpu).join("0")).unwrap();

    signal(first, Signal::SIGKILL);
    assert_eq!(host.replaces(first)["replacements"]["dead"], 1);
    lost.expect("806");
    host.worker("0");
    assert_eq!((inode(), &host.status(1)["pid"]), (directory, &other));
    assert_computes(&bystander);
}

#[test]
fn a_replacement_that_fails_is_tried_again() {
    let gpu = bare(Gpu::setup());
    let broken = gpu.directory().join("broken");
    let prelude = format!("[ -e {} ] && echo out of sorts && exit 1", broken.display());
    let command = daemon(&gpu, "--gpu 0").env("PATH", path_with_prelude(&gpu, &prelude)).start();
    let host = Host::once_ready(command, gpu);
    let first = host.control_pid();
    fs::write(&broken, "").unwrap();
    signal(first, Signal::SIGKILL);
    host.daemon.expect("ended at its start");
    assert_eq!(host.ask("health").status, 1);
    fs::remove_file(broken).unwrap();
    host.replaces(first);
}

#[test]
fn under_replace_a_wedged_daemon_goes_and_its_tenants_come_back() {
    let host = Host::start(Gpu::setup(), &format!("--gpu 0 {HASTY} --on-wedge replace"));
    let run = host.gpu.shim("run --mps require --on-fault restart -- tenant init neighbour");
    let tenant = host.attach("0", run);
    tenant.expect("initialized");
    tenant.expect("progress");
    let first = host.control_pid();
    signal(first, Signal::SIGSTOP);
    assert_eq!(host.replaces(first)["replacements"]["wedged"], 1);
    assert!(!is_alive(first));
    assert!(tenant.expect("no tenant faulted the GPU").contains("wedged"));
    assert!(tenant.expect("initialized").contains("mps=true"));
    assert_computes(&tenant);
}

#[test]
fn under_report_a_wedged_daemon_is_left_to_recover() {
    let host = Host::start(Gpu::setup(), &format!("--gpu 0 {HASTY} --on-wedge report"));
    let first = host.control_pid();
    signal(first, Signal::SIGSTOP);
    host.reaches("wedged");
    signal(first, Signal::SIGCONT);
    assert_eq!(host.reaches("ready")["pid"], first);
}

#[test]
fn a_daemon_held_by_another_caller_is_busy() {
    let options = format!("--gpu 0 {OFTEN} --check-timeout 500ms --misses 1000 --on-wedge replace");
    let host = Host::start(Gpu::setup(), &options);
    let first = host.control_pid();
    let caller = host.attach("0", host.gpu.command("nvidia-cuda-mps-control"));
    caller.send("get_server_list");
    host.reaches("busy");
    assert_eq!(host.ask("health").status, 0);
    drop(caller);
    assert_eq!(host.reaches("ready")["pid"], first);
}

#[test]
fn trials_take_no_slot_and_a_full_server_is_healthy() {
    needs_simulator!();
    let options = format!("{OFTEN} --attach-interval 50ms --on-wedge replace --log-level debug");
    let host = Host::start(Gpu::setup().env("MPS_SIM_CLIENT_LIMIT", "2"), &options);
    let workers = [host.worker("0"), host.worker("0")];
    assert!(host.attach("0", host.gpu.tenant("open")).finish().stdout.contains("808"));
    host.daemon.expect("the control daemon is full");
    assert_eq!(host.ask("health").status, 0);
    host.daemon.skip_output();
    host.daemon.expect("Context ID: 0} connected");
    assert_eq!(host.daemon.stderr().matches("is associated").count(), workers.len());
    workers.iter().for_each(assert_computes);
}

#[test]
fn tenants_get_every_place_while_trials_run() {
    let options = format!("--gpu 0 {OFTEN} --attach-interval 50ms --on-wedge replace");
    let host = Host::start(Gpu::setup(), &options);
    let first = host.control_pid();
    let tenants = fill(|| host.attach("0", host.gpu.tenant("open idle")));
    assert_eq!(host.reaches("full")["pid"], first);
    assert_eq!(host.ask("health").status, 0);
    drop(tenants);
    assert_eq!(host.reaches("ready")["pid"], first);
}

#[test]
fn a_daemon_that_waits_on_a_stopped_server_is_replaced() {
    let host = Host::start(Gpu::setup(), &format!("--gpu 0 {HASTY} --on-wedge replace"));
    let (first, server) = (host.control_pid(), host.server_pid());
    signal(server, Signal::SIGSTOP);
    assert_eq!(host.replaces(first)["replacements"]["wedged"], 1);
    assert!(!is_alive(server));
    host.worker("0");
}

#[test]
fn a_server_stuck_on_a_dead_newcomer_is_named_and_gets_a_successor() {
    let options = "--check-interval 3s --check-timeout 1s --misses 2 --log-level debug";
    let host = Host::start(Gpu::setup(), &format!("--gpu 0 {options}"));
    let (worker, first, server) = (host.worker("0"), host.control_pid(), host.server_pid());
    // If a check comes first it holds the daemon, and the newcomer never reaches the server.
    eventually("a newcomer has died in its handshake", || {
        signal(server, Signal::SIGSTOP);
        let newcomer = host.attach("0", host.gpu.tenant("init"));
        newcomer.wait_at_most(Duration::from_millis(300));
        let announcement = format!("NEW CLIENT {} ", newcomer.pid());
        drop(newcomer);
        signal(server, Signal::SIGCONT);
        host.daemon.stderr().contains(&announcement)
    });
    assert!(host.daemon.expect("the control daemon is wedged").contains("died while it attached"));
    host.replaces(first);
    host.worker("0");
    assert_computes(&worker);
    drop(worker);
    eventually("the stuck server has gone", || !is_alive(server));
}

#[test]
fn a_daemon_that_answers_while_newcomers_hang_is_replaced() {
    needs_simulator!();
    let gpu = bare(Gpu::setup());
    let trials = "--attach-interval 50ms --attach-timeout 2s";
    let mut command = daemon(&gpu, &format!("{OFTEN} {trials} --misses 2 --on-wedge replace"));
    let outage = gpu.outage(&mut command, "cuInit=hang");
    let host = Host::once_ready(command.start(), gpu);
    let (first, server) = (host.control_pid(), host.server_pid());
    outage.begin();
    assert!(host.daemon.expect("is unattachable").contains("a new client hangs"));
    outage.end();
    assert_eq!(host.replaces(first)["replacements"]["unattachable"], 1);
    assert!(!is_alive(server));
    host.worker("0");
}

#[test]
fn a_trial_that_runs_out_of_time_does_not_wedge_a_server_that_is_starting() {
    needs_simulator!();
    let setup = Gpu::setup().env("MPS_SIM_SERVER_START_MS", "3000");
    let host = Host::start(setup, &format!("{OFTEN} --attach-timeout 200ms --on-wedge report"));
    host.server_pid();
    host.worker("0");
}

#[test]
fn newcomers_that_are_refused_make_it_unhealthy_and_end_no_tenant() {
    needs_simulator!();
    let gpu = bare(Gpu::setup());
    let mut command = daemon(&gpu, &format!("{OFTEN} --attach-interval 50ms"));
    let outage = gpu.outage(&mut command, "cuInit=805");
    let host = Host::once_ready(command.start(), gpu);
    let (worker, first) = (host.worker("0"), host.control_pid());
    outage.begin();
    assert!(host.reaches("unattachable")["detail"].as_str().unwrap().contains("805"));
    assert_eq!(host.ask("health").status, 1);
    host.daemon.expect("cannot start a server");
    assert_eq!(host.control_pid(), first);
    outage.end();
    host.reaches("ready");
    assert_computes(&worker);
}
