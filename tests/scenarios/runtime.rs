//! `mps-shim-runtime` under real engines, each of them the scenario's own.

mod bench;
mod bundle;
mod cdi;
mod cdi_specs;
mod configure;
pub mod node;
mod specs;

use mps_shim_tests::{Spawn, eventually};
use serde_json::{Value, json};

use self::node::{Engines, NEEDS, Node};
use crate::engine::{Host, VICTIM, has, succeed};
use crate::nomad::agent::Agent;

const GPU: &str = "--env NVIDIA_VISIBLE_DEVICES=0";

fn needs(engine: &str) -> bool {
    has(&[&NEEDS[..], &[engine]].concat())
}

/// Given a container that runs [`VICTIM`], and the words that run a command in it.
fn assert_covers_an_exec(node: &Node, exec: &str) -> Value {
    let status = || -> Value {
        serde_json::from_str(&node.succeed(&format!("{exec} mps-shim status --json"))).unwrap()
    };
    assert!(node.succeed(&format!("{exec} tenant init")).contains("mps=true"));
    let variables =
        succeed(node.command(&format!("{exec} sh -c")).arg("echo $CUDA_INJECTION64_PATH"));
    assert_ne!(variables, "", "the command gets the agent");
    status()
}

#[test]
fn as_dockers_default_it_protects_a_gpus_containers_and_leaves_the_rest_alone() {
    [Engines::Installed, Engines::Current]
        .into_iter()
        .filter(|it| it.are_here() && needs("docker compose version"))
        .for_each(try_as_dockers_default);
}

fn try_as_dockers_default(engines: Engines) {
    let node = Node::with(engines, Host::start()).with_docker();
    let neighbours = node.host.gpu.neighbours(2);
    let options = "--name web --init --read-only --cap-drop ALL --user 1000 --stop-timeout 40";
    let victim = node.command(&format!("docker run {GPU} {options} IMAGE {VICTIM}")).start();
    victim.expect_stdout("standing");
    assert_eq!(assert_covers_an_exec(&node, "docker exec web")["name"], "web");
    let timeout = succeed(node.command("docker exec web sh -c").arg("echo $MPS_SHIM_STOP_TIMEOUT"));
    assert_eq!(timeout, "39s");
    let stranger = node.command("docker exec --user 7 web tenant init").finish();
    assert!(
        stranger.stdout.contains("mps=true")
            && stranger.stderr.contains("without the shim's agent"),
        "{stranger:?}"
    );

    let guest = node.command(&format!("docker exec web {VICTIM}")).start();
    guest.expect("standing");
    let shell =
        node.command("docker exec web sh -c").arg("trap '' TERM; echo open; sleep 999").start();
    shell.expect("open");
    node.succeed("docker stop web");
    assert_eq!(victim.wait(), 143);
    assert!(!victim.stderr().contains("has run out"), "the stop waited for a shell");
    neighbours.assert_unhurt();

    let plain = succeed(
        node.command("docker run --rm IMAGE sh -c").arg("echo $$ $CUDA_MPS_PIPE_DIRECTORY"),
    );
    assert_eq!(plain, "1");
    let refused = node.command("docker run --rm -e NVIDIA_VISIBLE_DEVICES=7 IMAGE id").finish();
    assert_ne!(refused.status, 0);
    assert!(refused.stderr.contains("give an index, or one of GPU-"), "{refused:?}");

    let service = "image: IMAGE, runtime: mps-shim, network_mode: none, stop_grace_period: 20s, \
        environment: [NVIDIA_VISIBLE_DEVICES=0], command: [sh, -c, 'echo $$MPS_SHIM_NAME $$MPS_SHIM_STOP_TIMEOUT']";
    let file = format!("services: {{api: {{{}}}}}", service.replace("IMAGE", &node.host.image.0));
    std::fs::write(node.file("compose.yaml"), file).unwrap();
    assert_eq!(
        node.succeed("docker compose -p p --file HERE/compose.yaml run --rm -T api"),
        "api 19s"
    );

    // The control is under MPS, and opts out of the shim.
    let pipes = "--ipc host -v HERE/run/0:/p -e CUDA_MPS_PIPE_DIRECTORY=/p -e MPS_SHIM_RUNTIME=off";
    let hurts = |_| {
        let bare =
            node.command(&format!("docker run --name bare {GPU} {pipes} IMAGE {VICTIM}")).start();
        bare.expect("standing");
        node.succeed("docker rm --force bare");
        neighbours.were_hurt()
    };
    assert!((0..3).any(hurts), "the control hurt nobody");
}

#[test]
fn a_container_that_starts_before_the_daemon_is_mended_by_its_restart_policy() {
    [Engines::Installed, Engines::Current]
        .into_iter()
        .filter(|it| it.are_here())
        .for_each(start_before_the_daemon);
}

fn start_before_the_daemon(engines: Engines) {
    let mut node = Node::with(engines, Host::without_daemon()).with_docker();
    let early = node
        .command(&format!("docker run --name early --restart always {GPU} IMAGE tenant init idle"))
        .finish();
    assert_eq!(early.status, 69, "{early:?}");
    assert!(early.stderr.contains("start `mps-shim daemon`"), "{early:?}");
    node.host.start_daemon();
    eventually("it runs under MPS", || node.succeed("docker logs early").contains("mps=true"));
    node.succeed("docker rm --force early");
}

#[test]
fn under_containerd_a_pods_container_gets_its_name_and_grace_period() {
    [Engines::Installed, Engines::Current]
        .into_iter()
        .filter(|it| it.are_here())
        .for_each(try_a_pod_s_container);
}

fn try_a_pod_s_container(engines: Engines) {
    let node = Node::with(engines, Host::start()).with_containerd();
    let local = if engines == Engines::Current { "--local" } else { "" };
    node.succeed(&format!("ctr image import {local} --snapshotter native HERE/image.tar"));
    let run = |annotations: &str, rest: &str| {
        let annotations: String = annotations
            .split(' ')
            .map(|pair| format!(" --annotation io.kubernetes.{pair}"))
            .collect();
        let options = "--rm --snapshotter native --runc-binary HERE/mps-shim-runtime";
        node.command(&format!(
            "ctr run {options} {GPU}{annotations} docker.io/library/IMAGE {rest}"
        ))
    };
    let id = &node.host.name;

    let pause =
        succeed(run("cri.container-type=sandbox", &format!("{id}-pause sh -c")).arg("echo $$"));
    assert_eq!(pause, "1");

    let neighbours = node.host.gpu.neighbours(1);
    let pod = "cri.sandbox-namespace=team cri.sandbox-name=web-0 cri.container-name=model pod.terminationGracePeriod=45";
    let victim = run(pod, &format!("{id} sh -c"))
        .arg(format!("echo $MPS_SHIM_STOP_TIMEOUT; exec {VICTIM}"))
        .start();
    assert_eq!(victim.expect_stdout("s"), "44s");
    victim.expect_stdout("standing");
    let status = assert_covers_an_exec(&node, &format!("ctr task exec --exec-id guest {id}"));
    assert_eq!(status["name"], "team/web-0/model");
    node.succeed(&format!("ctr task kill --signal KILL {id}"));
    assert_eq!(victim.wait(), 137);
    neighbours.assert_unhurt();
}

#[test]
fn under_podman_an_unchanged_image_is_protected() {
    if !needs("podman --version") {
        return;
    }
    let node = Node::on(Host::start()).with_podman();
    let neighbours = node.host.gpu.neighbours(1);
    let run = "podman --runtime mps-shim run --pull never";
    let victim = node.command(&format!("{run} --name web --init {GPU} IMAGE {VICTIM}")).start();
    victim.expect_stdout("standing");
    assert_eq!(assert_covers_an_exec(&node, "podman exec web")["name"], "web");
    node.succeed("podman stop web");
    assert_eq!(victim.wait(), 143);
    neighbours.assert_unhurt();

    let refused = node.command(&format!("{run} -e NVIDIA_VISIBLE_DEVICES=7 IMAGE id")).finish();
    assert_ne!(refused.status, 0);
    assert!(refused.stderr.contains("give an index, or one of GPU-"), "{refused:?}");
}

#[test]
fn a_container_that_joins_another_keeps_its_own_name_and_timeout_and_their_shared_memory() {
    for engines in [Engines::Installed, Engines::Current].into_iter().filter(|it| it.are_here()) {
        let node = Node::with(engines, Host::start()).with_docker();
        node.succeed(
            "docker run --detach --name first --stop-timeout 77 --ipc shareable IMAGE sleep 999",
        );
        node.succeed("docker exec first cp /bin/id /dev/shm/from-first");
        let options = "--network container:first --ipc container:first --env MPS_SHIM_MPS=off";
        let script = "echo $MPS_SHIM_NAME $MPS_SHIM_STOP_TIMEOUT /dev/shm/*";
        for (timeout, expected) in [("20", "19s"), ("-1", "31536000s")] {
            let run = format!(
                "docker run --rm --name second --stop-timeout {timeout} {options} {GPU} IMAGE sh -c"
            );
            assert_eq!(
                succeed(node.command(&run).arg(script)),
                format!("second {expected} /dev/shm/from-first")
            );
        }
    }
}

#[test]
fn under_nomad_an_unchanged_image_is_protected() {
    if !(Engines::Current.are_here() && needs("nomad version")) {
        return;
    }
    let node = Node::with(Engines::Current, Host::with_daemon(2)).with_docker();
    let (agent, neighbours) = (Agent::start_on(&node), node.host.gpu.neighbours(1));
    let config = json!({ "image": node.host.image.0, "runtime": "mps-shim", "network_mode": "none", "args": VICTIM.split(' ').collect::<Vec<_>>() });
    let task = json!({ "Name": "web", "Driver": "docker", "Config": config, "KillTimeout": 20_000_000_000u64, "Env": { "NVIDIA_VISIBLE_DEVICES": "0" } });
    agent.run(&json!({ "ID": "web", "TaskGroups": [{ "Name": "web", "Tasks": [task] }] }));
    agent.await_output("web", "standing", 1);
    assert_eq!(node.host.tenant("web/web")["shim"], true);
    let exec = format!(
        "alloc exec -i=false -t=false {} tenant init",
        agent.allocation("web")["ID"].as_str().unwrap()
    );
    assert!(succeed(&mut agent.nomad(&exec)).contains("mps=true"));
    assert_eq!(agent.stop("web"), 143);
    neighbours.assert_unhurt();
}

#[test]
fn containers_get_their_shares_and_go_where_their_budgets_fit() {
    if !Engines::Current.are_here() {
        return;
    }
    let node = Node::with(Engines::Current, Host::with_daemon(2)).with_docker();
    let wrapper = "HERE/mps-shim docker --directory HERE/run --gpu-memory 50G --gpu-share 50 --priority low run --runtime runc";
    let runtime = "docker run --env MPS_SHIM_GPU_MEMORY=50G --env MPS_SHIM_GPU_SHARE=50";
    let start = |run: &str, name: &str| {
        node.command(&format!("{run} --name {name} --gpus 1 IMAGE tenant memory idle")).start()
    };
    let running = [start(wrapper, "first"), start(runtime, "second")];
    for container in &running {
        let said = container.expect_stdout("memory free=50");
        assert!(said.ends_with("multiprocessors=66"), "{said}");
    }
    assert_eq!(node.host.tenant("first")["priority"], "low");
    let third = start(runtime, "third");
    third.expect("waits for its budget");
    node.succeed("docker stop first second");
    third.expect_stdout("memory free=50");
    let doctor = node.succeed("docker exec third mps-shim doctor");
    assert!(doctor.contains("51200 MiB for all processes together, reserved"), "{doctor}");
}
