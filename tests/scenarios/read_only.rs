//! Whatever mounts a pipe directory for a tenant mounts it read-only.

use std::fs;
use std::process::Command;

use mps_shim_tests::{Neighbours, Spawn};

use crate::engine::{Host, has, succeed};
use crate::runtime::node::{NEEDS, Node};

const WRITE: &str = r#"cp /bin/id "$CUDA_MPS_PIPE_DIRECTORY/written""#;

/// `run` makes a container from these options and words, as `docker run` would.
fn assert_works_without_writing(host: &Host, run: impl Fn(&str) -> Command) {
    let shell = |options: &str, script: &str| {
        let mut command = run(&format!("--rm {options} IMAGE sh -c"));
        command.arg(script);
        command
    };
    let neighbours = host.gpu.neighbours(1);
    let (server, control) = (host.gpu.server_pid(), host.gpu.pipe_directory().join("control"));
    let socket = fs::canonicalize(&control).unwrap();

    for options in ["", "--user 1000", "-e MPS_SHIM_CELL=lab"] {
        let write = shell(options, WRITE).finish();
        assert!(write.stderr.contains("Read-only file system"), "{options}: {write:?}");
        succeed(&mut shell(options, "mps-shim doctor"));
    }

    // Many images' entrypoints start a control daemon before their program.
    let entrypoint = "nvidia-cuda-mps-control -d; exec tenant init neighbour";
    let tenants = [("common", ""), ("celled", "lab")].map(|(name, cell)| {
        let options = format!("-e MPS_SHIM_NAME={name} -e MPS_SHIM_CELL={cell}");
        let tenant = shell(&options, entrypoint).start();
        tenant.expect_stderr("Read-only file system");
        tenant.expect_stdout("initialized mps=true");
        assert_eq!(host.tenant(name)["cell"].as_str().unwrap_or_default(), cell);
        tenant
    });

    assert_eq!(fs::canonicalize(&control).unwrap(), socket);
    let newcomer = host.gpu.neighbours(1);
    assert_eq!(host.gpu.server_pid(), server);
    assert!(host.gpu.clients().contains(&newcomer.0[0].pid()));
    neighbours.assert_unhurt();
    Neighbours(tenants.into()).assert_unhurt();
}

#[test]
fn under_the_wrapper_a_tenant_works_and_cannot_write() {
    if !has(&["docker info"]) {
        return;
    }
    let host = Host::start();
    assert_works_without_writing(&host, |words| host.run(words));

    let pipes = host.directory().join("0").display().to_string();
    let write =
        |options: String| host.run(&format!("--rm {options} IMAGE sh -c")).arg(WRITE).finish();
    let only_named = write(format!("-e CUDA_MPS_PIPE_DIRECTORY={pipes}"));
    assert!(only_named.stderr.contains("Read-only file system"), "{only_named:?}");
    let own = write(format!("-e CUDA_MPS_PIPE_DIRECTORY=/p -v {pipes}:/p"));
    assert_eq!(own.status, 0, "the user's own mount stays writable: {own:?}");
}

#[test]
fn under_the_runtime_a_tenant_works_and_cannot_write() {
    if !has(&[&NEEDS[..], &["dockerd --version"]].concat()) {
        return;
    }
    let node = Node::on(Host::start()).with_docker();
    let run =
        |words: &str| node.command(&format!("docker run -e NVIDIA_VISIBLE_DEVICES=0 {words}"));
    assert_works_without_writing(&node.host, run);

    let own = "--rm --ipc host -v HERE/run/0:/p -e CUDA_MPS_PIPE_DIRECTORY=/p IMAGE sh -c";
    succeed(run(own).arg(WRITE));
}

#[test]
fn every_printed_form_says_read_only() {
    if !has(&["docker info"]) {
        return;
    }
    let host = Host::start();
    let printed = |form: &str| {
        succeed(host.shim_docker(&format!("--print {form}")).args(host.words("IMAGE id")))
    };
    for form in ["command", "compose", "nomad"] {
        let text = printed(form);
        assert!(text.contains(&format!("{}:/run/mps:ro", host.gpu.uuids()[0])), "{text}");
    }
    let pod = printed("kubernetes");
    let (_, mount) = pod.split_once(r#"mountPath: "/run/mps""#).expect(&pod);
    let access = mount.lines().find(|line| line.contains("readOnly:"));
    assert_eq!(access.map(str::trim), Some("readOnly: true"), "{pod}");
}
