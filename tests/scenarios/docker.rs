//! `mps-shim docker run` on a real engine, with the simulated driver in the containers.

mod host_network;
mod ordinary;
mod picking;
mod protection;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use mps_shim_tests::{Gpu, Spawn, needs_simulator, wrapped};

use crate::engine::{Host, Image, docker, has, inspect, succeed, unique_name};

const NEEDS: &[&str] = &["docker info"];

#[test]
fn an_image_keeps_its_entrypoint_command_user_and_stop_signal() {
    if !has(NEEDS) {
        return;
    }
    let (base, context) = (Image::simulator(), tempfile::tempdir().unwrap());
    let dockerfile = r#"
        USER 1234
        STOPSIGNAL SIGUSR1
        ENTRYPOINT ["sh", "-c", "id -u; exec tenant \"$@\"", "sh"]
        CMD ["handle=USR1", "init", "idle"]"#;
    fs::write(context.path().join("Dockerfile"), format!("FROM {}{dockerfile}", base.0)).unwrap();
    let image = Image::build(context.path(), "");
    let (host, name) = (Host::start(), unique_name());

    let container = host.run(&format!("--name={name} --stop-timeout 3 {}", image.0)).start();
    container.expect_stdout("1234");
    container.expect("initialized mps=true");
    container.expect("idle");
    assert_eq!(inspect(&name, ".Config.StopTimeout"), "3");
    // Only the shim can end this one, so it must have taken the signal for a stop.
    succeed(&mut docker(&format!("kill --signal USR1 {name}")));
    container.expect("handled USR1");
    assert_eq!(container.wait(), 137);

    assert_eq!(succeed(&mut host.run(&format!("-u7 {} say=other", image.0))), "7\nother");
    assert_eq!(succeed(&mut host.run(&format!("--entrypoint id {} -u", image.0))), "1234");
}

#[test]
fn the_exit_status_the_input_and_the_terminal_pass_through() {
    if !has(NEEDS) {
        return;
    }
    let host = Host::start();
    assert_eq!(host.run("--rm IMAGE tenant exit=42").finish().status, 42);
    assert_eq!(host.run("--rm IMAGE no-such-program").finish().status, 127);

    let mut piped = host.run("-i IMAGE cat").start();
    piped.send("typed");
    piped.close_input();
    assert_eq!((piped.wait(), piped.stdout()), (0, "typed\n".into()));

    let in_terminal =
        ["sh", "-c", r#"exec script --quiet --return --command "$*" /dev/null"#, "sh"];
    let session = wrapped(&in_terminal, &host.run("-it IMAGE sh")).start();
    session.send("tty; exec tenant idle");
    session.expect("/dev/pts/");
    // The terminal echoes what was typed, so wait for the line that has nothing else.
    while session.expect("idle").trim() != "idle" {}
    session.send("\x03");
    assert_eq!(session.wait(), 130);
}

#[test]
fn a_tenant_gets_the_shared_memory_that_older_drivers_need() {
    if !has(NEEDS) {
        return;
    }
    let host = Host::start();
    assert!(succeed(&mut host.run("IMAGE tenant init")).contains("mps=true"));
    let private = host.run("--shm-size 1g -e MPS_SHIM_START_TIMEOUT=5s IMAGE tenant init").finish();
    assert_ne!(private.status, 0);
    assert!(private.stderr.contains("--ipc host"), "{private:?}");
    let asked = "--shm-size 1g -e MPS_SHIM_HOST_SHM=true IMAGE tenant init";
    assert!(succeed(&mut host.run(asked)).contains("mps=true"));
}

#[test]
fn a_tenant_comes_back_after_the_daemon_is_restarted() {
    if !has(NEEDS) {
        return;
    }
    let mut host = Host::start();
    let tenant = host.run("-e MPS_SHIM_ON_FAULT=restart IMAGE tenant init neighbour").start();
    tenant.expect("initialized mps=true");
    tenant.expect("progress");
    host.start_daemon();
    tenant.expect("initialized mps=true");
}

#[test]
fn a_printed_command_keeps_text_as_it_is() {
    if !has(NEEDS) {
        return;
    }
    let host = Host::start();
    succeed(Command::new("sh").args(["-c", &host.print_awkward("command", "--rm")]));
    host.assert_awkward_text_arrived();
}

#[test]
fn a_mistake_is_refused_with_its_remedy() {
    if !has(NEEDS) {
        return;
    }
    let host = Host::start();
    for (options, words, remedy) in [
        ("", "--on-fault restart IMAGE id", "-e MPS_SHIM_"),
        ("", "--gpus device=7 IMAGE id", "one of GPU-"),
        ("", "--stop-timeout 5 -e MPS_SHIM_STOP_TIMEOUT=5 IMAGE id", "needs 1s more"),
        ("", "-e CUDA_MPS_PIPE_DIRECTORY=/x IMAGE id", "remove it"),
        ("", "--env-file /no/such/file IMAGE id", "check its path"),
        ("", "--pull never mps-shim-test-absent:local id", "No such image"),
        ("", "IMAGE", "give a command"),
        ("--print compose", "--cidfile x IMAGE id", "--cidfile \"x\" cannot be written"),
        ("--print compose", "--mount dst=/a,volume-nocopy IMAGE id", "by hand"),
        ("--print nomad", "--cpus 2 IMAGE id", "--cpus \"2\" cannot be written"),
        ("--print nomad", "-p 80-90:80-90 IMAGE id", "no range"),
        ("--print nomad", "-e SECRET IMAGE id", "NAME=value"),
    ] {
        let refused = host.shim_docker(options).args(host.words(words)).finish();
        assert_eq!((refused.status, refused.stdout.as_str()), (125, ""), "{words}");
        assert!(refused.stderr.contains(remedy), "{words}: {}", refused.stderr);
    }
}

#[test]
fn a_missing_image_is_pulled_and_the_gpu_is_asked_for_by_uuid() {
    needs_simulator!();
    let gpu = Gpu::start();
    let (directory, uuid) = (gpu.directory(), &gpu.uuids()[0]);
    let stand_in = r#"#!/bin/sh
        case $1 in
        image) cat "$0.image" || { echo 'No such image' >&2; exit 1; } ;;
        pull) echo '{"Cmd": ["serve"]}' >"$0.image"; echo "$@" ;;
        run) echo "$@" ;;
        esac"#;
    fs::write(directory.join("docker"), stand_in).unwrap();
    fs::set_permissions(directory.join("docker"), Permissions::from_mode(0o755)).unwrap();
    fs::create_dir(directory.join(uuid)).unwrap();

    let mut command = gpu.shim("docker run --platform linux/arm64 app");
    command.env("PATH", format!("{}:/bin", directory.display()));
    let ran = command.env("MPS_SHIM_DIRECTORY", directory).finish();
    assert_eq!(ran.stderr, "pull --platform linux/arm64 app\n");
    assert!(ran.stdout.contains(&format!("--gpus device={uuid} ")), "{ran:?}");
    assert!(ran.stdout.ends_with("mps-shim app run -- serve\n"), "{ran:?}");
}
