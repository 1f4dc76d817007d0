//! Directories, GPUs, users and limits.

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;

use mps_shim_tests::{Gpu, Spawn, needs_root, needs_simulator, wrapped};

use super::{Host, OFTEN, assert_computes, bare, daemon, path_with_prelude, root};

#[test]
fn each_gpu_gets_a_daemon_under_its_uuid_and_its_index() {
    needs_simulator!();
    let host = Host::start(Gpu::setup().gpus(3).env("CUDA_VISIBLE_DEVICES", ""), "");
    for (index, uuid) in host.gpu.uuids().iter().enumerate() {
        let alias = index.to_string();
        assert_eq!(fs::read_link(root(&host.gpu).join(&alias)).unwrap().as_os_str(), &**uuid);
        let mut tenant = host.gpu.tenant("init open");
        tenant.env_remove("CUDA_VISIBLE_DEVICES");
        let said = host.attach(&alias, tenant).finish().stdout;
        assert_eq!(said, format!("initialized mps=true gpus=1\nopened {uuid}\n"));
    }
}

#[test]
fn a_group_shares_one_daemon_and_old_aliases_give_way() {
    needs_simulator!();
    let gpu = bare(Gpu::setup().gpus(4));
    let uuids = gpu.uuids();
    fs::create_dir_all(root(&gpu).join("0")).unwrap();
    symlink(&uuids[1], root(&gpu).join("3")).unwrap();
    let options = format!("--gpu 2,{} --gpu 1", uuids[0]);
    let host = Host::once_ready(daemon(&gpu, &options).start(), gpu);
    for alias in ["0", "2", &uuids[0], &uuids[2]] {
        let said = host.attach(alias, host.gpu.tenant("init open")).finish().stdout;
        assert_eq!(said, format!("initialized mps=true gpus=2\nopened {}\n", uuids[2]));
    }
    assert_eq!(host.status(1)["gpus"][0], uuids[1]);
    assert!(!root(&host.gpu).join("3").is_symlink());
}

#[test]
fn default_limits_reach_clients_of_a_replacement_too() {
    let host = Host::start(Gpu::setup(), "--gpu 0 --memory-limit 1.5GiB --thread-percentage 50%");
    let assert_limited = || {
        let tenant = host.attach("0", host.gpu.tenant("memory"));
        let free = tenant.expect_number("free=");
        assert!((512..=1536).contains(&free), "{free}");
    };
    assert_limited();
    let first = host.control_pid();
    mps_shim_tests::signal(first, mps_shim_tests::Signal::SIGKILL);
    host.replaces(first);
    assert_limited();
    let tool = host.attach("0", host.gpu.command("nvidia-cuda-mps-control"));
    tool.send("get_default_active_thread_percentage");
    assert_eq!(tool.finish().stdout.trim(), "50.0");
}

#[test]
fn tenants_of_several_uids_share_a_gpu_whatever_the_umask() {
    needs_root!();
    let gpu = bare(Gpu::setup());
    let strict = ["sh", "-c", "umask 077; exec \"$@\"", "sh"];
    let host = Host::once_ready(wrapped(&strict, &daemon(&gpu, "--gpu 0")).start(), gpu);
    let first = host.worker("0");
    let second = host.attach("0", host.gpu.tenant("setuid=1000 init open"));
    assert!(second.expect("initialized").contains("mps=true"));
    second.expect("opened");
    assert_computes(&first);
}

#[test]
fn on_a_single_user_driver_trials_take_the_tenants_uid() {
    needs_root!();
    let gpu = bare(Gpu::setup());
    let mut command =
        daemon(&gpu, &format!("--gpu 0 {OFTEN} --attach-interval 50ms --log-level debug"));
    command.env("PATH", path_with_prelude(&gpu, "[ \"$1\" = -h ] && exit"));
    let host = Host::once_ready(command.start(), gpu);
    host.daemon.expect("one uid only");
    let tenant = host.attach("0", host.gpu.tenant("setuid=1000 neighbour"));
    for _ in 0..6 {
        let line = host.daemon.expect("NEW CLIENT");
        assert!(line.contains("from user 1000"), "{line}");
    }
    assert_computes(&tenant);
}

#[test]
fn it_serves_its_own_uid_without_root() {
    needs_root!();
    let gpu = bare(Gpu::setup());
    let daemon = daemon(&gpu, "--gpu 0").uid(1000).gid(1000).start();
    daemon.expect("the control daemon is ready");
    let host = Host { daemon, gpu };
    let said = host.attach("0", host.gpu.tenant("setuid=1000 init")).finish().stdout;
    assert!(said.contains("mps=true"), "{said}");
}

#[test]
fn a_second_daemon_on_the_directory_is_refused() {
    let host = Host::start(Gpu::setup(), "--gpu 0");
    let worker = host.worker("0");
    let second = daemon(&host.gpu, "--gpu 0").finish();
    assert_eq!(second.status, 78);
    assert!(second.stderr.contains("another `mps-shim daemon`"), "{second:?}");
    assert_computes(&worker);
    host.worker("0");
}

#[test]
fn a_foreign_control_daemon_is_refused_until_it_is_dead() {
    let gpu = bare(Gpu::setup());
    let pipes = root(&gpu).join(&gpu.uuids()[0]);
    fs::create_dir_all(&pipes).unwrap();
    let foreign = gpu
        .command("nvidia-cuda-mps-control")
        .arg("-f")
        .env("CUDA_MPS_PIPE_DIRECTORY", &pipes)
        .start();
    foreign.expect("Starting control daemon");
    mps_shim_tests::eventually("it listens", || pipes.join("control").exists());
    let refused = daemon(&gpu, "--gpu 0").finish();
    assert_eq!(refused.status, 78);
    assert!(refused.stderr.contains("did not start"), "{refused:?}");
    assert!(foreign.is_running());

    drop(foreign);
    Host::once_ready(daemon(&gpu, "--gpu 0").start(), gpu).worker("0");
}

#[test]
fn bad_settings_are_refused_with_their_cause() {
    let gpu = bare(Gpu::setup());
    let long = format!("--directory {}/{}", gpu.directory().display(), "d".repeat(60));
    for (options, status, cause) in [
        ("--gpu 99", 78, "names no GPU"),
        ("--gpu 0 --gpu 0", 78, "twice"),
        (&long, 78, "too long"),
        ("--memory-limit 2048", 125, "with its unit"),
        ("--thread-percentage 0", 125, "above 0"),
        ("--on-wedge panic", 125, "when-idle"),
        ("--misses 0", 125, "from 1 up"),
        ("--check-interval 0", 125, "at least 50ms"),
    ] {
        let done = daemon(&gpu, options).finish();
        assert!(done.status == status && done.stderr.contains(cause), "{options}: {done:?}");
    }
    assert!(!root(&gpu).exists());
}

#[test]
fn missing_or_failing_tools_are_named() {
    let gpu = bare(Gpu::setup());
    let failing = path_with_prelude(&gpu, "[ \"$1\" = -f ] && echo out of sorts && exit 1");
    for (path, cause) in [("/nowhere", "cannot run nvidia-smi"), (&failing, "out of sorts")] {
        let done = daemon(&gpu, "").env("PATH", path).finish();
        assert!(done.status == 69 && done.stderr.contains(cause), "{done:?}");
    }
}

#[test]
fn gpus_can_be_grouped_anew_after_a_sigkill_whose_leavings_are_cleared() {
    needs_simulator!();
    let mut host = Host::start(Gpu::setup().gpus(2), "");
    assert_eq!(host.run("--cell own", "open").wait(), 0);
    for (options, gpus) in [("--gpu 1,0", 2), ("", 1)] {
        let below = mps_shim_tests::descendants(host.daemon.pid());
        host.daemon.signal(mps_shim_tests::Signal::SIGKILL);
        host.daemon.wait();
        mps_shim_tests::eventually("all have gone", || {
            !below.iter().any(|&pid| mps_shim_tests::is_alive(pid))
        });
        host = Host::once_ready(daemon(&host.gpu, options).start(), host.gpu);
        let said = host.attach("0", host.gpu.tenant("init")).finish().stdout;
        assert_eq!(said, format!("initialized mps=true gpus={gpus}\n"));
        let count = |name| fs::read_dir(root(&host.gpu).join(name)).unwrap().count();
        assert_eq!((count("0"), count("servers")), (4, 4 / gpus));
    }
}
