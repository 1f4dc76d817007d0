//! A restart of the device plugin, the daemon or Nomad's agent disturbs no running task.

use std::fs;

use mps_shim_tests::{Signal, Spawn, eventually, signal, stage};

use super::agent::{Agent, Role};
use super::plugin::{
    await_in_node_status, await_offers, await_pending, can_run, job, placed, start, submit,
};
use crate::engine::{Host, succeed};
use crate::runtime::node::{Engines, Node};

/// The pids of this node's plugins.
fn plugins(node: &Node) -> Vec<i32> {
    let namespace = node.succeed("readlink /proc/self/ns/pid");
    let pids = fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| {
        let link = |name| fs::read_link(entry.path().join(name)).ok();
        let is_plugin = link("exe")? == stage().plugins().join("mps-shim-nomad");
        let is_here = link("ns/pid")?.to_str()? == namespace;
        entry.file_name().to_str()?.parse().ok().filter(|_| is_plugin && is_here)
    });
    pids.collect()
}

/// Starts a task of 50 GiB. Gives a check that it still runs, and that exactly the rest is on offer.
fn undisturbed(agent: &Agent, host: &Host, driver: &str) -> impl Fn(&Agent, &Host, &str) + use<> {
    await_offers(agent, &[79]);
    agent.run(&job(host, "lasting", driver, 50, "neighbour"));
    let client = placed(host, "lasting").1["clients"][0]["pid"].take();
    move |agent, host, newcomer| {
        await_in_node_status(agent, "/ 51200 MiB");
        await_offers(agent, &[79]);
        let too_large = format!("too-large-{newcomer}");
        submit(agent, host, &too_large, 30);
        await_pending(agent, &too_large);
        succeed(agent.nomad("job stop -detach").arg(too_large));
        submit(agent, host, newcomer, 29);
        placed(host, newcomer);
        agent.stop(newcomer);
        assert_eq!(placed(host, "lasting").1["clients"][0]["pid"], client);
        assert_eq!(agent.exit_statuses("lasting"), [0; 0]);
    }
}

#[test]
fn the_plugin_and_the_daemon_can_be_killed_under_a_task() {
    if !can_run() {
        return;
    }
    let (node, host) = (Node::on(Host::without_daemon()), Host::without_daemon());
    let agent = start(&host, &node, Role::Development);
    await_in_node_status(&agent, "no `mps-shim daemon` answers");
    let mut command = host.gpu.shim("daemon --keep-servers --directory");
    command.arg(host.directory()).env_remove("CUDA_MPS_PIPE_DIRECTORY");
    let daemon = command.start();
    let check = undisturbed(&agent, &host, "raw_exec");

    let [plugin] = plugins(&node)[..] else { panic!("one plugin should run") };
    signal(plugin, Signal::SIGKILL);
    eventually("Nomad has started another", || plugins(&node).iter().any(|&it| it != plugin));
    check(&agent, &host, "after-the-plugin");

    daemon.signal(Signal::SIGKILL);
    await_offers(&agent, &[0]);
    await_in_node_status(&agent, "no `mps-shim daemon` answers");
    let _next = command.start();
    check(&agent, &host, "after-the-daemon");
    agent.stop("lasting");
    // The servers would outlive the daemon.
    host.order("gpu evacuate all");
}

#[test]
fn the_agent_can_be_stopped_or_killed_under_a_task() {
    if !can_run() {
        return;
    }
    let node = Node::with(Engines::Current, Host::with_daemon(1)).with_docker();
    let (host, mut agent) = (&node.host, start(&node.host, &node, Role::Lasting));
    let check = undisturbed(&agent, host, "docker");
    for (how, newcomer) in [(Signal::SIGINT, "after-a-stop"), (Signal::SIGKILL, "after-a-kill")] {
        agent.restart(how);
        check(&agent, host, newcomer);
        eventually("no plugin is left over", || plugins(&node).len() == 1);
    }

    // Nomad does not ask the plugin again, so the task must start with what the agent has stored.
    let before = placed(host, "lasting").1;
    succeed(agent.nomad("alloc restart").arg(before["allocation"].as_str().unwrap()));
    eventually("it runs again", || placed(host, "lasting").1["id"] != before["id"]);
    assert_eq!(placed(host, "lasting").1["budget_bytes"], before["budget_bytes"]);
    agent.stop("lasting");
}
