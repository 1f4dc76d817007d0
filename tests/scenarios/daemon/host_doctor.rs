//! On a host, `doctor` finds the daemon, and checks each GPU and each engine.

use std::fs;
use std::process::Command;

use mps_shim_tests::{Gpu, Spawn, wrapped};
use serde_json::Value;

use super::operator::list;
use super::{Host, bare, root};
use crate::runtime::node::{Engines, Node};

/// With a Docker that cannot be reached, so that the machine's own is not asked.
fn doctor(host: &Host, words: &str) -> Command {
    let mut command = host.operator(&format!("doctor --patience 30s {words}"));
    command.env_remove("CUDA_MPS_PIPE_DIRECTORY").env("DOCKER_HOST", "unix:///dev/null");
    command
}

fn check(report: &str, gpu: Option<&str>, id: &str) -> Value {
    let report: Value = serde_json::from_str(report).unwrap();
    let is_it = |it: &&Value| it["id"] == id && it["gpu"].as_str() == gpu;
    list(&report["checks"]).iter().find(is_it).cloned().unwrap_or_default()
}

#[test]
fn it_checks_each_open_gpu_and_leaves_a_closed_one_alone() {
    let host = Host::start(Gpu::setup().gpus(3), "");
    host.order("gpu evacuate 1 --reason fan");
    let report = doctor(&host, "--json").env("CUDA_VISIBLE_DEVICES", "2").finish();
    assert_eq!(report.status, 0, "{report:?}");
    let statuses =
        ["0", "1", "2"].map(|gpu| check(&report.stdout, Some(gpu), "kernel")["status"].take());
    assert_eq!(statuses, [Value::from("pass"), Value::Null, "pass".into()]);
    assert_eq!(check(&report.stdout, Some("1"), "gpu-state")["detail"], "GPU 1 is evacuated: fan");

    host.set("recovery-action", "Reset");
    host.card_once("the card needs a reset", |card| card["state"] == "needs_reset");
    let broken = doctor(&host, "").finish();
    assert_eq!(broken.status, 69, "{broken:?}");
    assert!(broken.stdout.contains("GPU 0 cannot take a workload"), "{broken:?}");
}

#[test]
fn it_names_a_directory_in_which_no_daemon_answers() {
    let host = Host::start(Gpu::setup(), "");
    let mistyped = doctor(&host, "--directory /no/such").finish();
    assert_eq!(mistyped.status, 69);
    assert!(mistyped.stdout.contains(r#"no daemon answers in "/no/such""#), "{mistyped:?}");
    host.order("gpu cordon all");
    assert!(doctor(&host, "").finish().stdout.contains("none was checked"));
}

#[test]
fn a_container_that_has_the_daemon_s_directory_mounted_is_not_taken_for_the_host() {
    let host = Host::start(Gpu::setup(), "");
    let script = "mount -t tmpfs none /run; mkdir /run/mps-shim; mount --bind \"$0\" /run/mps-shim
        mps-shim ps && mps-shim doctor --json --patience 30s >&2";
    let mut shell = host.gpu.command("sh");
    shell.args(["-c", script]).arg(root(&host.gpu)).env_remove("CUDA_MPS_PIPE_DIRECTORY");
    let said = wrapped(&["unshare", "-rpf", "--mount-proc"], &shell).finish();
    assert_eq!(check(&said.stderr, None, "pipe-directory")["status"], "fail", "{said:?}");
}

#[test]
fn it_finds_a_daemon_that_has_another_directory() {
    let gpu = bare(Gpu::setup());
    let script = "mount -t tmpfs none /run; mps-shim daemon --directory \"$0\" & \
        until mps-shim health; do sleep 0.05; done; mps-shim doctor --patience 30s";
    let mut shell = gpu.command("sh");
    shell
        .args(["-c", script])
        .arg(root(&gpu))
        .env_remove("CUDA_MPS_PIPE_DIRECTORY")
        .env("DOCKER_HOST", "unix:///dev/null");
    let said = wrapped(&["unshare", "-rpf", "--mount-proc"], &shell).finish();
    assert_eq!(said.status, 0, "{said:?}");
    for words in
        [&format!("it answers in {:?}", root(&gpu)), "GPU 0 is ready", "more checks of this GPU"]
    {
        assert!(said.stdout.contains(words), "{said:?}");
    }
}

#[test]
fn it_says_which_engines_have_the_runtime() {
    if !Engines::Current.are_here() {
        return;
    }
    let mut node = Node::with(Engines::Current, crate::engine::Host::with_daemon(1));
    // A cordoned GPU is not probed, and this sandbox has no driver.
    node.host.order("gpu cordon 0");
    let standing = |node: &Node, engine: &str| {
        let report = node.succeed("HERE/mps-shim doctor --json --directory HERE/run");
        check(&report, None, &format!("runtime-{engine}"))
    };
    let absent = standing(&node, "docker");
    assert_eq!(absent["status"], "warn");
    assert!(absent["fix"].as_str().unwrap().contains("runtime configure docker --write"));
    node = node.with_docker();
    assert_eq!(standing(&node, "docker")["status"], "pass");

    // The sandbox shares the machine's files, so Podman's settings go to a layer of its own.
    node.succeed("mkdir /run/upper /run/work");
    node.succeed(
        "mount -t overlay none /etc -o lowerdir=/etc,upperdir=/run/upper,workdir=/run/work",
    );
    assert_eq!(standing(&node, "podman")["status"], "warn");
    node.succeed("HERE/mps-shim runtime configure podman --write");
    assert_eq!(standing(&node, "podman")["status"], "pass");
    fs::remove_file(node.file("mps-shim-runtime")).unwrap();
    assert!(standing(&node, "podman")["detail"].as_str().unwrap().contains("is missing"));
}
