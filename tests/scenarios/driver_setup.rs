//! What a client with no shim sees in each set-up, sound or not.

use std::fs;
use std::os::unix::process::CommandExt;
use std::time::Duration;

use mps_shim_tests::{
    Daemon, Gpu, Signal, Spawn, eventually, needs_root, needs_simulator, signal, wrapped,
};

const LIMIT: &str = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT";
const PERCENTAGE: &str = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE";
/// Many times what a start takes.
const HANG: Duration = Duration::from_secs(1);

#[test]
fn without_a_live_daemon_a_client_runs_outside_mps() {
    let mut gpu = Gpu::setup().daemon(Daemon::NotStarted).start();
    gpu.tenant("queue=1x1 sync init").start().expect("mps=false");
    gpu.start_daemon(Daemon::MultiUser);
    gpu.tenant("init").start().expect("mps=true");
    gpu.kill_daemon();
    assert!(gpu.pipe_directory().join("control").exists());
    gpu.tenant("queue=1x1 sync init").start().expect("mps=false");
}

#[test]
fn a_lost_server_shows_in_a_kernel_and_not_in_a_look() {
    let gpu = Gpu::start();
    let tenant = gpu.tenant("open wait look swallow").start();
    tenant.expect("waiting");
    gpu.kill_daemon();
    tenant.send("");
    assert_eq!(tenant.expect("looked"), "looked: healthy");
    tenant.expect("CUDA error 806");
}

#[test]
fn a_stopped_daemon_or_server_hangs_only_newcomers() {
    let gpu = Gpu::start();
    let neighbours = gpu.neighbours(1);
    for pid in [gpu.daemon().pid(), gpu.server_pid()] {
        signal(pid, Signal::SIGSTOP);
        let newcomer = gpu.tenant("init").start();
        assert_eq!(newcomer.wait_at_most(HANG), None);
        neighbours.assert_unhurt();
        signal(pid, Signal::SIGCONT);
        newcomer.expect("mps=true");
    }
}

#[test]
fn another_uid_waits_for_a_single_user_server_to_go() {
    needs_root!();
    let mut gpu = Gpu::setup().daemon(Daemon::SingleUser).start();
    let neighbours = gpu.neighbours(1);
    let stranger = gpu.tenant("init").uid(1000).gid(1000).start();
    assert_eq!(stranger.wait_at_most(HANG), None);
    drop(neighbours);
    stranger.expect("mps=true");

    gpu.kill_daemon();
    gpu.start_daemon(Daemon::MultiUser);
    let _neighbours = gpu.neighbours(1);
    gpu.tenant("open init").uid(1000).gid(1000).start().expect("mps=true");
}

#[test]
fn memory_limits_are_applied_ignored_or_misread() {
    let gpu = Gpu::start();
    let start = |limit: &str| gpu.tenant("memory").env(LIMIT, limit).start();
    let by_uuid = format!("{}=2G", gpu.uuids()[0]);
    for limit in ["0=2G", "0 = 2g", "0=2048", "0=2G;1=1G", "0=2G,0=3G", &by_uuid] {
        assert!((1024..2048).contains(&start(limit).expect_number("free=")), "{limit}");
    }
    for limit in ["2G", "0=2147483648", "1=1G,0=2G", "'0=2G'", "0=2G,x", "0=0G"] {
        assert!(start(limit).expect_number("free=") > 2048, "{limit}");
    }
    for limit in ["0=1.5G", "0=1T"] {
        start(limit).expect("CUDA error 2 ");
    }
}

#[test]
fn only_a_flawed_limit_lifts_the_daemon_s_default() {
    let gpu = Gpu::start();
    assert_eq!(gpu.control("set_default_device_pinned_mem_limit 0 2G"), "");
    let free = |limit| gpu.tenant("memory").env(LIMIT, limit).start().expect_number("free=");
    assert!(free("") < 2048 && free("0=4G") < 2048);
    assert!(free("0=1G,x") > 2048);
}

#[test]
fn a_thread_percentage_out_of_range_is_ignored() {
    let gpu = Gpu::start();
    let count = |share| {
        gpu.tenant("memory").env(PERCENTAGE, share).start().expect_number("multiprocessors=")
    };
    let (all, half) = (count(""), count("50"));
    assert!(half < all);
    assert_eq!(["50%", " 50", "0", "150", "abc"].map(count), [half, half, all, all, all]);
}

#[test]
fn context_49_is_refused() {
    let gpu = Gpu::start();
    let tenants = gpu.fill();
    gpu.tenant("open").start().expect("CUDA error 808");
    assert!(gpu.clients().contains(&tenants[47].pid()));
    gpu.daemon().expect("Maximum number of clients (48) reached");
}

#[test]
fn a_daemon_renumbers_its_gpus() {
    needs_simulator!();
    let gpu = Gpu::setup().gpus(3).env("CUDA_VISIBLE_DEVICES", "2").start();
    let uuid = &gpu.uuids()[2];
    let open = |devices: &str| gpu.tenant("open idle").env("CUDA_VISIBLE_DEVICES", devices).start();
    open("2").expect("CUDA error 100");
    open("0").expect(uuid);
    let tenant = open(uuid);
    tenant.expect(uuid);
    let query = ["--query-compute-apps=gpu_uuid,pid", "--format=csv,noheader"];
    let users = gpu.command("nvidia-smi").args(query).finish().stdout;
    for pid in [tenant.pid(), gpu.server_pid()] {
        assert!(users.contains(&format!("{uuid}, {pid}\n")), "{users}");
    }
}

#[test]
fn a_background_daemon_runs_until_quit() {
    let gpu = Gpu::setup().daemon(Daemon::NotStarted).start();
    assert_eq!(gpu.command("nvidia-cuda-mps-control").arg("-d").finish().status, 0);
    let client = gpu.tenant("init").finish();
    let answer = gpu.control("bogus");
    gpu.control("quit");
    let has = |name| gpu.pipe_directory().join(name).exists();
    eventually("the daemon has gone", || !has("nvidia-cuda-mps-control.pid"));
    assert!(has("control"), "it leaves its socket behind");
    assert!(client.stdout.contains("mps=true"), "{client:?}");
    assert_eq!(answer, "Unknown command \"bogus\"");
    let log = fs::read_to_string(gpu.directory().join("log/control.log")).unwrap();
    assert!(log.contains("NEW CLIENT"), "{log}");
}

#[test]
fn knobs_give_broken_drivers() {
    needs_simulator!();
    let gpu = Gpu::start();
    let look = |name, value| gpu.tenant("init look").env(name, value).start();
    look("MPS_SIM_FAIL", "cuInit=803").expect("cuInit gave CUDA error 803");
    look("MPS_SIM_FAIL", "cuCtxGetLimit=1000").expect("cuCtxGetLimit gave CUDA error 1000");
    gpu.tenant("init").env("MPS_SIM_CUDA_VERSION", "12020").start().expect("mps=unknown");
    assert_eq!(look("MPS_SIM_FAIL", "cuInit=crash").wait(), 139);
    gpu.tenant("init escrow").start().expect("in escrow: 2");
    gpu.tenant("init escrow").env("MPS_SIM_NO_UVM", "1").start().expect("in escrow: 0");

    let reduced = gpu.reduced_driver(|call| call != "cuCtxGetLimit");
    gpu.tenant("look").env("LD_LIBRARY_PATH", reduced).start().expect("has no cuCtxGetLimit");
}

#[test]
fn only_an_older_driver_needs_the_daemon_s_shared_memory() {
    needs_simulator!();
    let gpu = Gpu::start();
    let script = "mount -t tmpfs none /dev/shm && exec \"$@\"";
    let apart =
        ["unshare", "--map-root-user", "--mount", "--net", "--ipc", "sh", "-c", script, "sh"];
    let mut tenant = gpu.tenant("open init");
    wrapped(&apart, &tenant).start().expect("mps=true");
    tenant.env("MPS_SIM_NEEDS_SHARED_SHM", "1");
    assert_eq!(wrapped(&apart, &tenant).start().wait(), 139);
    tenant.start().expect("mps=true");
}

#[test]
fn nvidia_smi_tells_each_gpu_s_memory_and_condition() {
    needs_simulator!();
    let gpu = Gpu::setup().gpus(2).start();
    let tenant = gpu.tenant("open=1 idle").start();
    tenant.expect("idle");
    std::fs::write(gpu.directory().join("sim/recovery-action-1"), "Reset\n").unwrap();
    let ask = |index, format| {
        let query = "--query-gpu=memory.used,compute_mode,gpu_recovery_action";
        gpu.command("nvidia-smi").args([query, "-i", index, format]).finish().stdout
    };
    assert_eq!(ask("0", "--format=csv,noheader"), "70 MiB, Default, None\n");
    assert_eq!(ask("1", "--format=csv,noheader,nounits"), "584, Default, Reset\n");
}
