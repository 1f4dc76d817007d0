//! The daemon's own trouble is never a tenant's.

use std::fs;

use mps_shim_tests::{Gpu, Signal, Spawn, eventually, is_stopped, needs_simulator};

use super::{Host, OFTEN, assert_computes, bare, daemon, path_with_prelude, root};

const RUTHLESS: &str =
    "--gpu 0 --check-interval 50ms --misses 1 --on-wedge replace --log-level debug";

/// While it lasts the cause is named, and afterwards all is as it was.
fn assert_ridden_out(host: &Host, cause: &str, begin: impl Fn(), end: impl Fn()) {
    let (worker, first) = (host.worker("0"), host.control_pid());
    begin();
    let line = host.daemon.expect("cannot check the control daemon");
    assert!(line.contains(cause) && !line.contains("install"), "{line}");
    (0..10).for_each(|_| assert_computes(&worker));
    end();
    let status = host.until(0, "it is checked again", |status| status["detail"].is_null());
    assert!(status["pid"] == first && status["state"] == "ready", "{status}");
    assert_computes(&worker);
}

#[test]
fn running_out_of_descriptors_is_no_miss() {
    let host = Host::start(Gpu::setup(), RUTHLESS);
    let limit = |soft| {
        let words = [format!("--pid={}", host.daemon.pid()), format!("--nofile={soft}:")];
        assert_eq!(host.gpu.command("prlimit").args(words).finish().status, 0);
    };
    assert_ridden_out(&host, "Too many open files", || limit(4), || limit(1024));
}

#[test]
fn a_control_tool_that_is_missing_or_broken_is_no_miss() {
    let gpu = bare(Gpu::setup());
    let (broken, tools) = (gpu.directory().join("broken"), gpu.directory().join("tools"));
    let prelude =
        format!("[ -e {} ] && echo error while loading libraries && exit 127", broken.display());
    path_with_prelude(&gpu, &prelude);
    let smi = gpu.command("sh").args(["-c", "command -v nvidia-smi"]).finish().stdout;
    std::os::unix::fs::symlink(smi.trim(), tools.join("nvidia-smi")).unwrap();
    let host = Host::once_ready(daemon(&gpu, RUTHLESS).env("PATH", &tools).start(), gpu);
    let (begin, end) = (|| fs::write(&broken, "").unwrap(), || fs::remove_file(&broken).unwrap());
    assert_ridden_out(&host, "loading libraries", begin, end);
    let (tool, aside) = (tools.join("nvidia-cuda-mps-control"), tools.join("aside"));
    let (begin, end) =
        (|| fs::rename(&tool, &aside).unwrap(), || fs::rename(&aside, &tool).unwrap());
    assert_ridden_out(&host, "No such file", begin, end);
}

#[test]
fn a_trial_whose_own_library_does_not_fit_the_driver_is_no_miss() {
    needs_simulator!();
    let gpu = bare(Gpu::setup());
    let mut command = daemon(&gpu, &format!("{RUTHLESS} --attach-interval 50ms"));
    let outage = gpu.outage(&mut command, "cuInit=803");
    let host = Host::once_ready(command.start(), gpu);
    let (worker, first) = (host.worker("0"), host.control_pid());
    outage.begin();
    assert!(host.daemon.expect("cannot check that new clients can attach").contains("803"));
    (0..5).for_each(|_| assert_computes(&worker));
    assert_eq!(host.reaches("ready")["pid"], first);
}

#[test]
fn mps_never_waits_for_a_stopped_daemon_whose_pause_is_no_miss() {
    let host = Host::start(Gpu::setup(), RUTHLESS);
    let (worker, first) = (host.worker("0"), host.control_pid());
    host.daemon.signal(Signal::SIGSTOP);
    eventually("it has stopped", || is_stopped(host.daemon.pid()));
    for _ in 0..120 {
        assert!(host.attach("0", host.gpu.tenant("init")).finish().stdout.contains("mps=true"));
    }
    let newcomer = host.run("--name patient --start-timeout 10m", "neighbour");
    newcomer.expect("does not answer");
    assert_computes(&worker);
    host.daemon.signal(Signal::SIGCONT);
    host.tenant_once("patient", |it| it["clients"][0]["covered"] == true);
    assert_eq!(host.reaches("ready")["pid"], first);
    [&worker, &newcomer].into_iter().for_each(assert_computes);
}

#[test]
fn nobody_gets_in_before_the_limits_are_set() {
    let gpu = bare(Gpu::setup());
    let path = path_with_prelude(&gpu, "[ $# = 0 ] && /bin/sleep 0.3");
    let host =
        Host { daemon: daemon(&gpu, "--gpu 0 --memory-limit 2G").env("PATH", path).start(), gpu };
    eventually("the socket appears", || root(&host.gpu).join("0/control").exists());
    assert!(host.attach("0", host.gpu.tenant("memory")).expect_number("free=") <= 2048);
}

#[test]
fn a_deleted_directory_is_mended() {
    let host = Host::start(Gpu::setup(), RUTHLESS);
    let worker = host.worker("0");
    host.order("tenant isolate remembered");
    for part in
        ["", "0", "0/control", "0/mps-shim", "servers"].map(|part| root(&host.gpu).join(part))
    {
        eventually("it is deleted", || {
            host.gpu.command("rm").arg("-rf").arg(&part).finish().status == 0
        });
        eventually("it is healthy again", || host.ask("health").status == 0);
        let _tenant = host.computing("--name newcomer");
        host.tenant_once("newcomer", |it| it["clients"][0].is_object());
        assert_computes(&worker);
    }
    assert!(fs::read_to_string(root(&host.gpu).join("state.json")).unwrap().contains("remembered"));
    assert_eq!(daemon(&host.gpu, "--gpu 0").finish().status, 78);
}

#[test]
fn a_daemon_whose_directory_was_taken_meanwhile_says_so_and_leaves_it_alone() {
    let host = Host::start(Gpu::setup(), "--gpu 0");
    let worker = host.worker("0");
    host.daemon.signal(Signal::SIGSTOP);
    eventually("it has stopped", || is_stopped(host.daemon.pid()));
    fs::remove_dir_all(root(&host.gpu)).unwrap();
    let second = daemon(&host.gpu, "--gpu 0").start();
    second.expect("the control daemon is ready");
    host.daemon.signal(Signal::SIGCONT);
    host.daemon.expect("another `mps-shim daemon` is using");
    assert_eq!(host.ask("health").status, 1);
    assert_computes(&worker);
    drop(worker);
    host.daemon.signal(Signal::SIGTERM);
    host.daemon.wait();
    assert_computes(&host.computing("--cell proof-of-a-daemon"));
}

#[test]
fn a_gpu_that_fails_its_first_start_is_retried_while_the_other_is_served() {
    needs_simulator!();
    let gpu = bare(Gpu::setup().gpus(2));
    let broken = gpu.directory().join("broken");
    fs::write(&broken, "").unwrap();
    let is_its_turn = format!("[ \"$CUDA_VISIBLE_DEVICES\" = {} ]", gpu.uuids()[0]);
    let prelude =
        format!("[ -e {} ] && {is_its_turn} && echo out of sorts && exit 1", broken.display());
    let host = Host {
        daemon: daemon(&gpu, OFTEN).env("PATH", path_with_prelude(&gpu, &prelude)).start(),
        gpu,
    };
    host.daemon.expect("the control daemon is ready");
    let worker = host.worker("1");
    assert!(host.reaches("dead")["detail"].as_str().unwrap().contains("out of sorts"));
    let waiting = host.run("--start-timeout 10m", "neighbour");
    waiting.expect("out of sorts");
    fs::remove_file(broken).unwrap();
    [&waiting, &worker].into_iter().for_each(assert_computes);
}

#[test]
fn a_newcomer_waits_out_a_stop() {
    let mut host = Host::start(Gpu::setup(), "--gpu 0 --stop-timeout 10m --hold 0");
    let last = host.worker("0");
    host.daemon.signal(Signal::SIGTERM);
    host.daemon.expect("stopping");
    let newcomer = host.run("--start-timeout 10m", "init neighbour");
    newcomer.expect("daemon is stopping");
    assert!(!root(&host.gpu).join("0/control").exists());
    drop(last);
    assert_eq!(host.daemon.wait(), 0);
    host.daemon = daemon(&host.gpu, "--gpu 0").start();
    assert!(newcomer.expect_stdout("initialized").contains("mps=true"));
    assert_computes(&newcomer);
}
