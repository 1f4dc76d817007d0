//! "Choosing the GPU" under real engines that hand GPUs over through CDI.

use std::fs;

use mps_shim_tests::{Spawn, eventually};

use super::needs;
use super::node::{Engines, Node};
use crate::engine::{Host, succeed};

/// The index of the GPU that a container computes on, and the cards' nodes that it has.
fn gpu_and_nodes(node: &Node, run: &str) -> (usize, String) {
    let script = "tenant open; echo /dev/nvidia[0-9]";
    let said = succeed(node.command(&format!("{run} IMAGE sh -c")).arg(script));
    let index = node.host.gpu.uuids().iter().position(|uuid| said.contains(uuid));
    (index.unwrap(), said.lines().last().unwrap().into())
}

fn assert_cdi_names_lead_to_their_gpus(node: &Node, run: &str) {
    let asking = |name: &str| gpu_and_nodes(node, &format!("{run} --device nvidia.com/gpu={name}"));
    assert_eq!(asking("0"), (0, "/dev/nvidia0".into()));
    assert_eq!(asking(&node.host.gpu.uuids()[1]), (1, "/dev/nvidia1".into()));
    assert_eq!(asking("all --env CUDA_VISIBLE_DEVICES=1"), (1, "/dev/nvidia1".into()));
    for (cordoned, open) in [(0, 1), (1, 0)] {
        node.host.order(&format!("gpu cordon {cordoned}"));
        assert_eq!(asking("all"), (open, format!("/dev/nvidia{open}")));
        node.host.order("gpu uncordon all");
    }
    for card in 0..2 {
        assert_eq!(asking(&format!("{card} --privileged")).0, card);
    }
}

#[test]
fn under_docker_the_runtime_and_the_wrapper_leave_a_container_its_own_gpu_alone() {
    if !Engines::Current.are_here() {
        return;
    }
    let node = Node::with(Engines::Current, Host::with_daemon(2)).with_docker();
    assert_cdi_names_lead_to_their_gpus(&node, "docker run --rm");
    assert_cdi_names_lead_to_their_gpus(
        &node,
        "HERE/mps-shim docker --directory HERE/run run --rm --runtime runc",
    );
    let both = node
        .command("docker run --rm --device nvidia.com/gpu=0 --device nvidia.com/gpu=1 IMAGE id")
        .finish();
    assert!(both.status != 0 && both.stderr.contains("group them"), "{both:?}");
}

#[test]
fn under_podman_a_container_keeps_its_own_gpu_alone() {
    if !needs("podman --version") {
        return;
    }
    let node = Node::on(Host::with_daemon(2)).with_podman();
    assert_cdi_names_lead_to_their_gpus(&node, "podman --runtime mps-shim run --rm --pull never");
}

#[test]
fn a_count_gets_an_open_gpu_and_replicas_are_spread() {
    if !(Engines::Current.are_here() && needs("docker compose version")) {
        return;
    }
    let node = Node::with(Engines::Current, Host::with_daemon(2)).with_docker();
    node.host.order("gpu cordon 0");
    assert_eq!(gpu_and_nodes(&node, "docker run --rm --gpus 1").0, 1);
    node.host.order("gpu uncordon 0");
    let two = node.command("docker run --rm --gpus 2 IMAGE id").finish();
    assert!(two.status != 0 && two.stderr.contains("asks for 2 GPUs"), "{two:?}");

    let deploy = "{replicas: 4, resources: {reservations: {devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]}}}";
    let service = format!(
        "image: {}, network_mode: none, command: [tenant, open, idle], deploy: {deploy}",
        node.host.image.0
    );
    fs::write(node.file("compose.yaml"), format!("services: {{api: {{{service}}}}}")).unwrap();
    node.succeed("docker compose -p p --file HERE/compose.yaml up --detach");
    let mut counts = Vec::new();
    eventually("all four are listed", || {
        let listing: serde_json::Value =
            serde_json::from_str(&node.host.order("ps --json")).unwrap();
        counts =
            (0..2).map(|gpu| listing["gpus"][gpu]["tenants"].as_array().unwrap().len()).collect();
        counts.iter().sum::<usize>() == 4
    });
    assert_eq!(counts, [2, 2]);
}
