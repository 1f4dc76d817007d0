//! The jobs in nomad/, and printed jobs, on a real agent.

pub mod agent;
mod plugin;
mod plugin_restarts;

use std::fs;

use agent::Agent;
use mps_shim_tests::Spawn;
use serde_json::{Value, json};

use crate::engine::{Host, Image, VICTIM, docker, has, repository, succeed};

const NEEDS: &[&str] = &["nomad version", "docker info", "test $(id -u) = 0"];

/// Runs the daemon's job and a tenant's under one driver, through a fault and a stop.
fn try_jobs(host: &Host, driver: &str, daemon: &[(&str, &str)], tenant: &[(&str, &str)]) {
    let agent = Agent::start(host);
    let (job, file) =
        (format!("tenant-{driver}"), repository(&format!("nomad/tenant-{driver}.nomad.hcl")));
    let command = json!(VICTIM.split(' ').collect::<Vec<_>>()).to_string();
    let tenant = [tenant, &[("command", &command)]].concat();

    agent.run_shipped(&repository(&format!("nomad/daemon-{driver}.nomad.hcl")), daemon);
    agent.await_passing_check("mps-daemon");
    agent.run_shipped(&file, &tenant);
    agent.await_output(&job, "standing", 1);

    succeed(&mut host.gpu.tenant("illegal"));
    agent.await_output(&job, "standing", 2);
    agent.await_passing_check(&job);
    assert_eq!(agent.exit_statuses(&job), [75]);

    let neighbours = host.gpu.neighbours(2);
    assert_eq!(agent.stop(&job), 143);
    neighbours.assert_unhurt();

    agent.run_shipped(
        &file,
        &[&tenant[..], &[("cell", "lab"), ("gpu_budget", "6G"), ("gpu_share", "25")]].concat(),
    );
    let listed = host.tenant(&format!("{job}/{job}"));
    assert_eq!(
        json!([listed["cell"], listed["budget_bytes"], listed["share_percent"]]),
        json!(["lab", 6u64 << 30, 25.0])
    );
    if driver == "docker" {
        let container = format!("{job}-{}", agent.allocation(&job)["ID"].as_str().unwrap());
        let write = docker(&format!("exec {container} cp /bin/id /run/mps")).finish();
        assert!(write.stderr.contains("Read-only file system"), "{write:?}");
    }
    agent.stop(&job);

    // The control is the same job, less the shim.
    let unprotected = fs::read_to_string(&file)
        .unwrap()
        .replace(r#"["mps-shim", "run", "--mps", "require", "--"]"#, "[]")
        .replace("command = var.binary", r#"command = "/usr/bin/env" # not var.binary"#)
        .replace(r#"["run", "--mps", "require", "--"]"#, "[]");
    let control = host.gpu.directory().join("control.nomad.hcl");
    let hurts = |name| {
        fs::write(&control, unprotected.replace(&job, name)).unwrap();
        agent.run_shipped(&control, &[&tenant[..], &[("stop_seconds", "0")]].concat());
        agent.await_output(name, "standing", 1);
        agent.stop(name);
        neighbours.were_hurt()
    };
    assert!(["first", "second", "third"].into_iter().any(hurts), "the control hurt nobody");
}

#[test]
fn under_the_docker_driver_a_fault_heals_and_a_stop_hurts_nobody() {
    if !has(NEEDS) {
        return;
    }
    let (host, shim) = (Host::without_daemon(), Image::shim());
    let bases = format!("--build-arg BASE={} --build-arg SHIM={}", host.image.0, shim.0);
    let daemon = Image::build(&repository("docker/daemon"), &bases);
    try_jobs(&host, "docker", &[("image", &daemon.0)], &[("image", &host.image.0)]);
}

#[test]
fn under_the_raw_exec_driver_a_fault_heals_and_a_stop_hurts_nobody() {
    if !has(NEEDS) {
        return;
    }
    try_jobs(&Host::without_daemon(), "exec", &[], &[]);
}

fn run_printed(host: &Host, agent: &Agent, text: &str) {
    let file = host.gpu.directory().join("printed.nomad.hcl");
    fs::write(&file, text).unwrap();
    succeed(agent.nomad("job run -detach").arg(file));
}

#[test]
fn a_printed_job_keeps_text_and_options_as_they_are() {
    if !has(NEEDS) {
        return;
    }
    let host = Host::start();
    let agent = Agent::start(&host);
    run_printed(&host, &agent, &host.print_awkward("nomad", "--name text"));
    host.assert_awkward_text_arrived();

    // Nomad checks a driver's settings only when the task starts.
    let options = "--name options -dit --rm --restart always --stop-timeout 40 --stop-signal QUIT \
        --add-host a:127.0.0.2 --cap-add CHOWN --cap-drop ALL --device /dev/null:r \
        --dns 127.0.0.2 --dns-opt ndots:1 --dns-search a --group-add 5 -h box --init -l a.b=${c} \
        --log-driver json-file --log-opt max-size=1m -m 0.5g --no-healthcheck --network bridge \
        --mount type=tmpfs,dst=/t,tmpfs-size=1m --oom-score-adj 5 --pids-limit 99 -p 80 --read-only \
        --runtime runc --security-opt no-new-privileges --shm-size 1g --ipc host \
        --sysctl net.core.somaxconn=99 --ulimit nofile=999:999 -u 5 -w /tmp IMAGE tenant init idle";
    let text = succeed(host.shim_docker("--print nomad").args(host.words(options)));
    assert!(text.contains("max_kill_timeout to 40s"), "{text}");
    run_printed(&host, &agent, &text);
    agent.await_output("options", "initialized mps=true", 1);

    let container = format!("options-{}", agent.allocation("options")["ID"].as_str().unwrap());
    let found: Value = serde_json::from_str(&succeed(docker("inspect").arg(container))).unwrap();
    for (path, expected) in [
        ("Config/Labels/a.b", json!("${c}")),
        ("Config/User", json!("5")),
        ("Config/WorkingDir", json!("/tmp")),
        ("HostConfig/Memory", json!(512 << 20)),
        ("HostConfig/ShmSize", json!(1 << 30)),
        ("HostConfig/ReadonlyRootfs", json!(true)),
        ("HostConfig/Ulimits/0/Soft", json!(999)),
        ("HostConfig/Sysctls/net.core.somaxconn", json!("99")),
        ("HostConfig/PortBindings/80~1tcp/0/HostIp", json!("127.0.0.1")),
    ] {
        assert_eq!(found[0].pointer(&format!("/{path}")), Some(&expected), "{path}");
    }
    assert_eq!(agent.stop("options"), 128 + i64::from(libc::SIGQUIT));
}
