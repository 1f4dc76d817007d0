//! Starting and stopping, under systemd and as a container's first process.

use std::fs;
use std::os::unix::net::UnixDatagram;

use mps_shim_tests::{
    Gpu, Signal, Spawn, children, deadline, descendants, eventually, in_pid_namespace, is_alive,
    needs_root, signal, wrapped,
};

use super::{Host, OFTEN, assert_computes, bare, daemon, root};

#[test]
fn a_stop_waits_for_clients_and_leaves_an_empty_directory() {
    let host = Host::start(Gpu::setup(), "--gpu 0 --stop-timeout 10m");
    let worker = host.worker("0");
    let below = descendants(host.daemon.pid());
    assert!(
        !fs::read_to_string(format!("/proc/{}/maps", host.daemon.pid()))
            .unwrap()
            .contains("libcuda")
    );
    assert_eq!(host.ask("stop").status, 0);
    host.daemon.expect("stopping");
    assert_eq!(host.ask("health").status, 1);
    assert_computes(&worker);

    drop(worker);
    assert_eq!(host.daemon.wait(), 0);
    assert!(!below.into_iter().any(is_alive));
    assert_eq!(fs::read_dir(root(&host.gpu).join("0")).unwrap().count(), 0);
}

#[test]
fn a_stop_is_bounded_and_terminates_no_client_by_command() {
    let host = Host::start(Gpu::setup(), "--gpu 0 --stop-timeout 300ms --log-level debug");
    let worker = host.worker("0");
    host.daemon.signal(Signal::SIGTERM);
    assert_eq!(host.daemon.wait(), 0);
    host.daemon.expect("still attached at the stop timeout");
    worker.expect("error in");
    let log = host.daemon.stderr();
    assert!(log.contains("Cmd:get_server_list") && !log.contains("terminate_client"));
}

#[test]
fn a_wedged_daemon_does_not_hold_up_a_stop() {
    let host = Host::start(Gpu::setup(), "--gpu 0 --stop-timeout 300ms --on-wedge report");
    let control = host.control_pid();
    signal(control, Signal::SIGSTOP);
    host.daemon.signal(Signal::SIGINT);
    assert_eq!(host.daemon.wait(), 0);
    assert!(!is_alive(control));
}

#[test]
fn it_ignores_sighup_and_can_start_again_after_sigkill() {
    let host = Host::start(Gpu::setup(), "--gpu 0");
    host.daemon.signal(Signal::SIGHUP);
    host.worker("0");
    assert_eq!(host.ask("health").status, 0);
    let below = descendants(host.daemon.pid());
    host.daemon.signal(Signal::SIGKILL);
    eventually("its daemons have gone", || !below.iter().any(|&pid| is_alive(pid)));
    Host::once_ready(daemon(&host.gpu, "--gpu 0").start(), host.gpu).worker("0");
}

#[test]
fn systemd_hears_ready_once_tenants_can_attach() {
    let gpu = bare(Gpu::setup());
    let path = gpu.directory().join("notify");
    let manager = UnixDatagram::bind(&path).unwrap();
    manager.set_read_timeout(Some(deadline())).unwrap();
    let heard = || {
        let mut message = [0; 64];
        let length = manager.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..length]).into_owned()
    };
    let host = Host { daemon: daemon(&gpu, "--gpu 0").env("NOTIFY_SOCKET", path).start(), gpu };
    assert_eq!(heard(), "READY=1");
    host.worker("0");
    host.daemon.signal(Signal::SIGTERM);
    assert_eq!(heard(), "STOPPING=1");
}

#[test]
fn as_pid_1_it_reaps_orphans_and_survives_clients_that_it_cannot_see() {
    needs_root!();
    let gpu = bare(Gpu::setup());
    let options = format!("--gpu 0 {OFTEN} --evict-faulted-after 0");
    let host = Host { daemon: in_pid_namespace(&daemon(&gpu, &options)).start(), gpu };
    host.daemon.expect("the control daemon is ready");
    let init = host.daemon.child();
    let inside = ["nsenter", "--pid", "--mount", "--target", &init.to_string()];
    assert_eq!(wrapped(&inside, &host.gpu.shim("health")).finish().status, 0);

    let mut parent = host.gpu.command("sh");
    parent.args(["-c", "sleep 600 >/dev/null 2>&1 &"]);
    // Dropping it would kill the orphan too.
    let parent = wrapped(&inside, &parent).start();
    parent.wait();
    let is_sleep = |pid: &i32| {
        fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "sleep\n")
    };
    eventually("the orphan is adopted", || children(init).iter().any(is_sleep));
    signal(children(init).into_iter().find(is_sleep).unwrap(), Signal::SIGKILL);
    eventually("the orphan is reaped", || !children(init).iter().any(is_sleep));

    let holder = host.attach("0", host.gpu.tenant("illegal idle"));
    host.daemon.expect("outside this pid namespace");
    assert!(holder.is_running());
    drop(holder);
    host.daemon.expect("the control daemon is ready");
    signal(init, Signal::SIGTERM);
    assert_eq!(host.daemon.wait(), 0);
}
