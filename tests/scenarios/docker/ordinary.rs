//! Command lines as people have them, on a host with two GPUs.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use mps_shim_tests::{Finished, Spawn, eventually};

use super::NEEDS;
use crate::engine::{Host, Image, docker, has, succeed, unique_name};

pub fn two_gpus() -> Host {
    let mut host = Host::with_gpus(2);
    host.start_daemon();
    host
}

/// `DIR` among the words stands for the daemon's directory.
pub fn printed(host: &Host, words: &str) -> Finished {
    let words = host.words(
        &format!("{words} IMAGE id").replace("DIR/", &format!("{}/", host.directory().display())),
    );
    let mut command = host.gpu.shim("docker --print command run");
    command.env("MPS_SHIM_DIRECTORY", host.directory()).args(words).finish()
}

/// The index of the only GPU that it is given.
#[track_caller]
pub fn gpu_of(host: &Host, printed: &Finished) -> usize {
    assert_eq!(printed.status, 0, "{printed:?}");
    let given: Vec<_> = host.gpu.uuids().iter().map(|uuid| printed.stdout.contains(uuid)).collect();
    assert_eq!(given.iter().filter(|is_given| **is_given).count(), 1, "{printed:?}");
    usize::from(!given[0])
}

#[test]
fn a_line_that_names_no_gpu_gets_one_and_is_told_which() {
    if !has(NEEDS) {
        return;
    }
    let host = two_gpus();
    for words in [
        "",
        "--gpus=1",
        "--gpus device=auto",
        "--runtime nvidia --gpus all -v /a:/b --env TOKEN=x -p 8000:8000 --ipc=host",
        "--gpus all --rm -it --shm-size=8gb --memory=16g --env=DISPLAY",
        "--network host --ulimit memlock=-1 --ulimit stack=67108864 --runtime=nvidia",
        "--runtime=nvidia -e NVIDIA_DRIVER_CAPABILITIES=compute,utility -e NVIDIA_VISIBLE_DEVICES=all",
        "--gpus all,\"capabilities=compute,utility\" --cpus=40",
        "--device nvidia.com/gpu=all",
        "--gpus=all --net=host --ipc=host -e NVIDIA_VISIBLE_DEVICES=all -v /tmp/.X11-unix:/tmp/.X11-unix",
        "-d --privileged --gpus all,capabilities=compute --mount src=/a,dst=/src,type=bind",
    ] {
        let line = printed(&host, words);
        assert!(line.stderr.contains(&format!("picked GPU {}", gpu_of(&host, &line))), "{line:?}");
    }
}

#[test]
fn however_a_line_names_a_gpu_that_is_the_one() {
    if !has(NEEDS) {
        return;
    }
    let host = two_gpus();
    fs::write(host.directory().join("variables"), "NVIDIA_VISIBLE_DEVICES=1").unwrap();
    for words in [
        "--gpus \"device=1\"",
        "--gpus 1 -e NVIDIA_VISIBLE_DEVICES=1",
        "--gpus device=1 -e CUDA_VISIBLE_DEVICES=0",
        "--runtime=nvidia --env-file DIR/variables",
        "--gpus all --device /dev/nvidia1:/dev/nvidia1 --device /dev/nvidiactl",
        "--gpus all -e CUDA_VISIBLE_DEVICES=1",
        "--gpus all -e CUDA_MPS_PIPE_DIRECTORY=DIR/1 -v DIR/1:DIR/1",
        "-e CUDA_MPS_PIPE_DIRECTORY=/all/1 -v DIR/:/all -e CUDA_VISIBLE_DEVICES=0",
    ] {
        let line = printed(&host, words);
        assert_eq!((gpu_of(&host, &line), line.stderr.as_str()), (1, ""), "{words}");
        assert!(!line.stdout.contains("CUDA_VISIBLE_DEVICES=1"), "inside it is number 0: {line:?}");
    }
    let torn = printed(&host, "--gpus device=0 -e CUDA_MPS_PIPE_DIRECTORY=DIR/1");
    assert!(torn.status == 125 && torn.stderr.contains("another GPU"), "{torn:?}");
}

#[test]
fn a_stale_directory_is_no_daemon() {
    if !has(NEEDS) {
        return;
    }
    let host = Host::start();
    fs::create_dir(host.directory().join("GPU-00000000-0000-0000-0000-000000000000")).unwrap();
    for _ in 0..2 {
        assert_eq!(gpu_of(&host, &printed(&host, "--gpus all")), 0);
    }
}

#[test]
fn the_engine_takes_an_old_scripts_options_and_create() {
    if !has(NEEDS) {
        return;
    }
    let (host, name) = (two_gpus(), unique_name());
    let pipes = host.directory().join("1").display().to_string();
    let options = format!(
        "-e CUDA_MPS_PIPE_DIRECTORY={pipes} -v {pipes}:{pipes} --sysctl kernel.shmmax=1000000"
    );
    let create =
        format!("docker --gpu-access manual create --label {} --name {name} {options}", host.name);
    let mut command = host.gpu.shim(&create);
    command.env("MPS_SHIM_DIRECTORY", host.directory()).args([&host.image.0, "sh", "-c"]);
    succeed(command.arg("echo $MPS_SHIM_NAME; cat /proc/sys/kernel/shmmax; tenant init open"));
    let output = succeed(docker("start --attach").arg(&name));
    let uuid = &host.gpu.uuids()[1];
    assert_eq!(output, format!("{name}\n1000000\ninitialized mps=true gpus=1\nopened {uuid}"));
}

#[test]
fn after_a_reboot_a_container_waits_for_the_daemon_and_attaches() {
    if !has(NEEDS) {
        return;
    }
    let (mut host, name) = (Host::without_daemon(), unique_name());
    let uuid = &host.gpu.uuids()[0];
    let early = host
        .run(&format!(
            "--name {name} --gpus device={uuid} -e MPS_SHIM_START_TIMEOUT=forever IMAGE tenant init"
        ))
        .start();
    eventually("Docker has made the directory", || host.directory().join(uuid).is_dir());
    host.start_daemon();
    early.expect("initialized mps=true");
}

#[test]
fn an_init_that_must_be_first_stays_first() {
    if !has(NEEDS) {
        return;
    }
    let (host, context) = (Host::start(), tempfile::tempdir().unwrap());
    // What s6-overlay's does.
    let init = r#"#!/bin/sh
        [ $$ = 1 ] || { echo can only run as pid 1; exit 100; }
        [ "$S6_KEEP_ENV" = 1 ] || unset CUDA_MPS_PIPE_DIRECTORY
        "$@""#;
    fs::write(context.path().join("init"), init).unwrap();
    fs::set_permissions(context.path().join("init"), Permissions::from_mode(0o755)).unwrap();
    let dockerfile = format!("FROM {}\nCOPY init /init\nENTRYPOINT [\"/init\"]", host.image.0);
    fs::write(context.path().join("Dockerfile"), dockerfile).unwrap();
    let image = Image::build(context.path(), "");

    let unknown = host.run(&format!("--rm {} tenant init", image.0)).finish();
    assert!(unknown.status == 100 && unknown.stderr.contains("S6_KEEP_ENV=1"), "{unknown:?}");
    let mut known = host.run(&format!("--rm -e S6_VERBOSITY=1 {} sh -c", image.0));
    assert_eq!(
        succeed(known.arg("tenant init; mps-shim health")),
        "initialized mps=true gpus=1\nready"
    );
}
