//! A workload starts under MPS, or is told why not.

use std::fs;
use std::path::Path;
use std::process::Command;

use mps_shim_tests::{
    Daemon, Gpu, Process, Signal, Spawn, children, eventually, is_alive, needs_root,
    needs_simulator, report_skip, wrapped,
};

const PATIENT: &str = "run --mps require --start-timeout forever -- tenant init";
const IMPATIENT: &str = "run --mps require --start-timeout 0 -- tenant say=started";

#[track_caller]
fn assert_refused(command: &mut Command, status: i32, words: &str) {
    let run = command.finish();
    assert!(run.status == status && run.stderr.contains(words), "{run:?}");
    assert_eq!(run.stdout, "", "the workload must not start");
}

#[track_caller]
fn assert_gets_in(shim: &Process) {
    shim.expect_stdout("mps=true");
    assert_eq!(shim.wait(), 0);
}

#[test]
fn even_a_timeout_of_zero_gets_one_attempt() {
    let gpu = Gpu::start();
    let run = gpu.shim(IMPATIENT).finish();
    assert_eq!((run.status, &*run.stdout), (0, "started\n"), "{run:?}");
    assert!(run.stderr.contains(&gpu.uuids()[0]), "{run:?}");

    gpu.kill_daemon();
    assert_refused(&mut gpu.shim(IMPATIENT), 69, "left by a dead daemon");
}

#[test]
fn auto_requires_mps_only_where_a_variable_asks_for_it() {
    let gpu = Gpu::setup().daemon(Daemon::NotStarted).start();
    let mut auto = gpu.shim("run --start-timeout 0 -- tenant say=started");
    assert_refused(&mut auto, 69, "is empty");

    if ["/tmp/nvidia-mps/control", "/run/nvidia-mps/control"]
        .iter()
        .any(|it| Path::new(it).exists())
    {
        return report_skip("this machine's own daemon would capture it");
    }
    let run = auto.env("CUDA_MPS_PIPE_DIRECTORY", "").env_remove("CUDA_MPS_LOG_DIRECTORY").finish();
    assert!(run.status == 0 && run.stderr.contains("running without MPS"), "{run:?}");
}

#[test]
fn the_usual_ways_of_asking_for_no_gpu_or_no_mps_just_run() {
    let gpu = Gpu::start();
    let (visible, pipes) = ("CUDA_VISIBLE_DEVICES", "CUDA_MPS_PIPE_DIRECTORY");
    for (name, value) in
        [(visible, "-1"), (visible, ""), (visible, "NoDevFiles"), (pipes, "/dev/null")]
    {
        let run = gpu.shim("run -- tenant say=started").env(name, value).finish();
        assert!(run.status == 0 && run.stderr.contains("running without MPS"), "{run:?}");
        assert_refused(gpu.shim(PATIENT).env(name, value), 78, name);
    }
}

#[test]
fn a_lack_of_permission_is_called_that() {
    needs_simulator!();
    assert_refused(Gpu::start().shim(PATIENT).env("MPS_SIM_FAIL", "cuInit=800"), 69, "permission");
}

#[test]
fn a_workload_that_starts_its_own_daemon_is_told_the_option() {
    let gpu = Gpu::setup().daemon(Daemon::NotStarted).start();
    assert_refused(&mut gpu.shim(IMPATIENT), 69, "of its own, give the shim --mps off");
}

#[test]
fn a_mounted_directory_that_is_removed_is_not_waited_for() {
    let gpu = Gpu::setup().daemon(Daemon::NotStarted).start();
    let source = gpu.directory().join("0");
    fs::create_dir(&source).unwrap();
    let mount = r#"mount --bind "$0" "$CUDA_MPS_PIPE_DIRECTORY"; exec "$@""#;
    let container =
        ["unshare", "--map-root-user", "--mount", "sh", "-ec", mount, source.to_str().unwrap()];
    let shim = wrapped(&container, &gpu.shim(PATIENT)).start();
    shim.expect_stderr("is empty");
    fs::remove_dir(source).unwrap();
    shim.expect_stderr("restart this container");
    assert_eq!(shim.wait(), 69);
}

#[test]
fn a_tenant_that_cannot_have_its_cell_does_not_join_the_others() {
    let gpu = Gpu::start();
    for mode in ["auto", "off"] {
        let line = format!("run --mps {mode} --cell Lab --start-timeout 0 -- tenant say=started");
        assert_refused(&mut gpu.shim(&line), 69, r#"the cell "lab""#);
    }
    assert_refused(&mut gpu.shim("run --cell ../lab -- true"), 125, "letters, digits");
}

#[test]
fn off_checks_nothing() {
    let gpu = Gpu::setup().daemon(Daemon::NotStarted).start();
    let mut off = gpu.shim("run --mps off -- tenant say=started");
    let run = off.env("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "abc").finish();
    assert_eq!((run.status, &*run.stdout), (0, "started\n"), "{run:?}");
}

#[test]
fn wrong_settings_are_not_waited_for() {
    let gpu = Gpu::start();
    let limit = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT";
    assert_refused(gpu.shim(PATIENT).env(limit, "0=16M"), 78, "too small");
    assert_refused(gpu.shim(PATIENT).env("CUDA_VISIBLE_DEVICES", "15"), 78, "renumbers");
    gpu.kill_daemon();
    assert_refused(gpu.shim(PATIENT).env(limit, "2G"), 78, "names no device");
}

#[test]
fn a_stub_library_is_not_waited_for() {
    needs_simulator!();
    assert_refused(Gpu::start().shim(PATIENT).env("MPS_SIM_FAIL", "*=34"), 69, "stub library");
}

#[test]
fn each_new_reason_is_logged_once_until_the_daemon_comes() {
    let mut gpu = Gpu::setup().daemon(Daemon::NotStarted).start();
    let timed_out = gpu.shim("run --start-timeout 500ms -- true").finish();
    assert_eq!(timed_out.status, 69);
    assert_eq!(timed_out.stderr.matches("waiting for MPS").count(), 1, "{timed_out:?}");

    fs::remove_dir(gpu.pipe_directory()).unwrap();
    let shim = gpu.shim(PATIENT).start();
    shim.expect_stderr("is missing");
    fs::create_dir(gpu.pipe_directory()).unwrap();
    shim.expect_stderr("is empty");
    gpu.start_daemon(Daemon::MultiUser);
    assert_gets_in(&shim);
}

#[test]
fn a_wedged_daemon_is_diagnosed_and_its_successor_is_found() {
    let mut gpu = Gpu::start();
    gpu.daemon().signal(Signal::SIGSTOP);
    let shim = gpu.shim(PATIENT).start();
    assert_refused(&mut gpu.shim(IMPATIENT), 69, "does not answer");
    shim.expect_stderr("does not answer");
    gpu.start_daemon(Daemon::MultiUser);
    assert_gets_in(&shim);
}

#[test]
fn a_hung_probe_is_given_up_when_its_daemon_is_replaced() {
    needs_simulator!();
    let mut gpu = Gpu::start();
    let mut shim = gpu.shim(PATIENT);
    let outage = gpu.outage(&mut shim, "cuLaunchKernel=hang");
    outage.begin();
    let shim = shim.start();
    // A probe that has not reached its kernel yet fails by itself, and then the next one is tried.
    eventually("a hung probe has been given up", || {
        gpu.daemon().expect("Context ID: 1} connected");
        gpu.start_daemon(Daemon::MultiUser);
        shim.stderr().contains("is being replaced")
    });
    outage.end();
    assert_gets_in(&shim);
}

#[test]
fn a_passing_error_of_no_known_cause_is_waited_out() {
    needs_simulator!();
    let gpu = Gpu::start();
    let mut shim = gpu.shim(PATIENT);
    let outage = gpu.outage(&mut shim, "cuDevicePrimaryCtxRetain=401");
    outage.begin();
    let shim = shim.start();
    shim.expect_stderr("401");
    outage.end();
    assert_gets_in(&shim);
}

#[test]
fn a_faulted_server_is_waited_out() {
    let gpu = Gpu::start();
    let idle = gpu.tenant("open idle").start();
    idle.expect("idle");
    gpu.tenant("illegal").finish();
    eventually("the server is in FAULT", || gpu.server_status() == "FAULT");
    let shim = gpu.shim(PATIENT).start();
    shim.expect_stderr("807");
    drop(idle);
    assert_gets_in(&shim);
}

#[test]
fn the_probe_waits_for_the_last_slot_and_leaves_it_to_the_workload() {
    let gpu = Gpu::start();
    let mut holders = gpu.fill();
    let shim = gpu.shim(&format!("{PATIENT} open")).start();
    shim.expect_stderr("the server is full");
    holders.pop();
    assert_gets_in(&shim);
}

#[test]
fn one_full_gpu_among_several_holds_the_start_back() {
    needs_simulator!();
    let gpu = Gpu::setup().gpus(3).env("MPS_SIM_CLIENT_LIMIT", "1").start();
    let holder = gpu.tenant("open=2 idle").start();
    holder.expect("idle");
    let everywhere = gpu.shim(PATIENT).start();
    everywhere.expect_stderr("the server is full");
    everywhere.signal(Signal::SIGTERM);
    everywhere.wait();
    assert_gets_in(&gpu.shim(PATIENT).env("CUDA_VISIBLE_DEVICES", &gpu.uuids()[1]).start());
}

#[test]
fn the_probe_runs_as_the_workload_s_user() {
    needs_root!();
    let gpu = Gpu::setup().daemon(Daemon::SingleUser).start();
    let owner = gpu.tenant("open idle").start();
    owner.expect("idle");
    let shim = gpu.shim("run --user 1000 --start-timeout forever -- tenant init").start();
    shim.expect_stderr("as uid 1000");
    drop(owner);
    assert_gets_in(&shim);
}

#[test]
fn a_stop_signal_ends_the_wait_and_the_probe_never_outlives_the_shim() {
    let gpu = Gpu::start();
    gpu.daemon().signal(Signal::SIGSTOP);
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let shim = gpu.shim(PATIENT).start();
        let probe = shim.child();
        shim.signal(signal);
        assert_eq!(shim.wait(), 128 + signal as i32);
        eventually("the probe has gone", || !is_alive(probe));
        assert_eq!(shim.stdout(), "");
    }
}

#[test]
fn the_shim_itself_never_loads_the_driver() {
    let gpu = Gpu::start();
    let shim = gpu.shim("run --mps require -- tenant idle").start();
    shim.expect_stdout("idle");
    let maps = fs::read_to_string(format!("/proc/{}/maps", shim.pid())).unwrap();
    assert!(!maps.contains("libcuda"), "{maps}");
    assert_eq!(children(shim.pid()).len(), 1, "only the workload is left");
}

#[test]
fn a_driver_that_ignores_the_agent_is_noticed_before_the_start() {
    needs_simulator!();
    let gpu = Gpu::setup().env("MPS_SIM_NO_INJECTION", "1").start();
    let warned = gpu.shim(PATIENT).finish();
    assert!(warned.status == 0 && warned.stderr.contains("did not load the agent"), "{warned:?}");
    let refused = gpu.shim(PATIENT).env("MPS_SHIM_ON_UNPROTECTED", "exit").finish();
    assert!(refused.status != 0 && refused.stdout.is_empty(), "{refused:?}");
}

#[test]
fn the_resident_probe_holds_a_context_or_says_why_not() {
    let gpu = Gpu::start();
    assert_refused(gpu.shim("probe --resident").env("CUDA_VISIBLE_DEVICES", "15"), 69, "error 100");
    let resident = gpu.shim("probe --resident").start();
    eventually("it is a client", || gpu.clients().contains(&resident.pid()));
    resident.signal(Signal::SIGTERM);
    assert_eq!(resident.wait(), 143);
}

#[test]
fn forty_tenants_starting_together_all_get_in() {
    let gpu = Gpu::start();
    let start = |_| gpu.shim("run --mps require -- tenant init open idle").start();
    let tenants: Vec<_> = (0..40).map(start).collect();
    for tenant in &tenants {
        tenant.expect_stdout("mps=true");
        tenant.expect_stdout("idle");
    }
    assert_eq!(gpu.clients().len(), 40);
}
