//! Nomad places tasks by their GPU memory, through `mps-shim-nomad`. A simulated GPU offers 79 GiB.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use mps_shim_tests::{Spawn, eventually, stage};
use serde_json::{Value, json};

use super::agent::{Agent, Role};
use crate::engine::{Host, VICTIM, has, repository, succeed};
use crate::runtime::node::{Engines, Node};

pub fn can_run() -> bool {
    Engines::Current.are_here() && has(&["nomad version"])
}

/// An agent with the shipped files, but with these settings of the plugin.
pub fn launch<'a>(host: &'a Host, node: &'a Node, role: Role, settings: &str) -> Agent<'a> {
    let shipped = fs::read_to_string(repository("nomad/plugin.hcl")).unwrap();
    let libraries = succeed(Command::new("ldd").args([stage().shim(), stage().tenant()]));
    let files = libraries.split_whitespace().filter(|it| it.starts_with('/') && !it.ends_with(':'));
    let entry = |file| format!("{:?} = {file:?}\n", fs::canonicalize(file).unwrap());
    let chroot: String = BTreeSet::from_iter(files).into_iter().map(entry).collect();
    let (root, plugins, data) = (stage().root(), stage().plugins(), host.gpu.directory());
    let own = format!(
        r#"plugin_dir = {plugins:?}
        plugin "raw_exec" {{ config {{ enabled = true }} }}
        client {{
            chroot_env {{ {chroot} {root:?} = {root:?} }}
            host_volume "data" {{ path = {data:?} }}
        }}"#
    );
    let file = host.gpu.directory().join("plugin.hcl");
    let shipped = shipped.replace("exec_tasks = false", "");
    fs::write(&file, shipped.replace(r#"directory = "/run/mps-shim""#, settings) + &own).unwrap();
    Agent::launch(host, Some(node), role, &[file, repository("nomad/plugin-docker.hcl")])
}

pub fn start<'a>(host: &'a Host, node: &'a Node, role: Role) -> Agent<'a> {
    launch(host, node, role, &format!("directory = {:?}", host.directory())).registered()
}

/// A task with nothing of ours but its `device` block and, outside Docker, the shim's command.
pub fn job(host: &Host, name: &str, driver: &str, gib: u32, steps: &str) -> Value {
    let words = |text: String| Vec::from_iter(text.split(' ').map(String::from));
    let (config, simulator) = match driver {
        "docker" => {
            let args = words(format!("tenant {steps}"));
            (json!({ "image": host.image.0, "network_mode": "none", "args": args }), json!({}))
        }
        _ => {
            let args = words(format!("run -- {} {steps}", stage().tenant().display()));
            let variables = json!({ "LD_LIBRARY_PATH": stage().lib(), "MPS_SIM_DIRECTORY": "${NOMAD_ALLOC_DIR}/sim" });
            (json!({ "command": stage().shim(), "args": args }), variables)
        }
    };
    let resources = json!({ "CPU": 50, "MemoryMB": 128, "Devices": [{ "Name": "mps-shim/gpu-memory", "Count": gib }] });
    let task = json!({ "Name": name, "Driver": driver, "Config": config, "Env": simulator, "Resources": resources });
    json!({ "ID": name, "TaskGroups": [{ "Name": name, "Tasks": [task] }] })
}

pub fn submit(agent: &Agent, host: &Host, name: &str, gib: u32) {
    agent.run(&job(host, name, "raw_exec", gib, "open idle"));
}

/// Each GPU's group of devices, as Nomad's servers have them.
fn groups(agent: &Agent) -> Vec<Value> {
    let id = agent.get("/v1/agent/self")["stats"]["client"]["node_id"].take();
    let node = agent.get(&format!("/v1/node/{}", id.as_str().unwrap()));
    let mut groups = node["NodeResources"]["Devices"].as_array().cloned().unwrap_or_default();
    groups.sort_by_key(|group| group["Instances"][0]["ID"].to_string());
    groups
}

/// Waits until Nomad's servers have this many healthy devices on each GPU, allocated or not.
pub fn await_offers(agent: &Agent, expected: &[usize]) {
    let healthy = |group: &Value| {
        group["Instances"].as_array().unwrap().iter().filter(|it| it["Healthy"] == true).count()
    };
    eventually(&format!("the GPUs offer {expected:?} GiB"), || {
        groups(agent).iter().map(healthy).eq(expected.iter().copied())
    });
}

pub fn await_in_node_status(agent: &Agent, text: &str) {
    let shows_it = || succeed(&mut agent.nomad("node status -self")).contains(text);
    eventually(&format!("`nomad node status` shows {text:?}"), shows_it);
}

/// Gives the reason that `nomad job status` shows.
pub fn await_pending(agent: &Agent, job: &str) -> String {
    let mut status = String::new();
    eventually(&format!("{job} is pending"), || {
        status = succeed(agent.nomad("job status").arg(job));
        status.contains("Placement Failure")
    });
    assert_eq!(agent.get(&format!("/v1/job/{job}/allocations")), json!([]));
    status
}

/// The index of the GPU on which the daemon has a client of the job, and the tenant there.
pub fn placed(host: &Host, job: &str) -> (usize, Value) {
    let name = format!("{job}/{job}");
    let tenant = host.tenant(&name);
    let listing: Value = serde_json::from_str(&host.order("ps --json")).unwrap();
    let has_it =
        |gpu: &Value| gpu["tenants"].as_array().unwrap().iter().any(|it| it["name"] == name);
    (listing["gpus"].as_array().unwrap().iter().position(has_it).unwrap(), tenant)
}

#[test]
fn a_request_comes_from_one_gpu_and_is_pending_until_one_has_room() {
    if !can_run() {
        return;
    }
    let node = Node::on(Host::with_daemon(2));
    let (host, agent) = (&node.host, start(&node.host, &node, Role::Development));
    await_offers(&agent, &[79, 79]);
    ["first", "second"].iter().for_each(|name| submit(&agent, host, name, 50));
    let (first_s_gpu, first) = placed(host, "first");
    assert_ne!(first_s_gpu, placed(host, "second").0);
    assert_eq!(first["budget_bytes"], 50u64 << 30);

    // The two GPUs have 58 GiB left together.
    submit(&agent, host, "third", 30);
    assert!(await_pending(&agent, "third").contains("devices"));
    ["fourth", "fifth"].iter().for_each(|name| submit(&agent, host, name, 29));
    let fourth_s_gpu = placed(host, "fourth").0;
    assert_ne!(fourth_s_gpu, placed(host, "fifth").0);

    agent.stop("first");
    assert_eq!(placed(host, "third").0, first_s_gpu);
    let allocation = agent.allocation("first")["ID"].take();
    assert_eq!(first["allocation"], allocation);
    assert!(host.order("history").contains(allocation.as_str().unwrap()));
    assert!(host.order("ps").contains(agent.allocation("third")["ID"].as_str().unwrap()));
}

#[test]
fn memory_that_is_reserved_outside_nomad_is_not_offered() {
    if !can_run() {
        return;
    }
    let node = Node::on(Host::with_daemon(1));
    let (host, agent) = (&node.host, start(&node.host, &node, Role::Development));
    await_offers(&agent, &[79]);
    submit(&agent, host, "inside", 30);
    placed(host, "inside");
    let outsider = host.gpu.shim("run --gpu-memory 40G -- tenant open idle").start();
    outsider.expect("idle");
    await_offers(&agent, &[39]);
    await_in_node_status(&agent, "taken outside Nomad");

    submit(&agent, host, "too-large", 10);
    await_pending(&agent, "too-large");
    // This one is larger than all that is on offer, which Nomad rules out before it looks for room.
    submit(&agent, host, "far-too-large", 40);
    await_pending(&agent, "far-too-large");
    submit(&agent, host, "fitting", 9);
    placed(host, "fitting");
    succeed(&mut agent.nomad("job stop -detach too-large"));
    drop(outsider);
    placed(host, "far-too-large");
}

#[test]
fn under_each_driver_a_task_has_its_budget_and_its_stop_hurts_nobody() {
    if !can_run() {
        return;
    }
    let node = Node::with(Engines::Current, Host::with_daemon(1)).with_docker();
    let settings = format!("directory = {:?}\nexec_tasks = true", node.host.directory());
    let (host, agent) =
        (&node.host, launch(&node.host, &node, Role::Development, &settings).registered());
    let neighbours = host.gpu.neighbours(1);
    for driver in ["docker", "exec", "raw_exec"] {
        let name = driver.replace('_', "-");
        agent.run(&job(host, &name, driver, 6, &VICTIM.replace("tenant", "memory")));
        agent.await_output(&name, "standing", 1);
        agent.await_output(&name, "memory free=5", 1);
        let (_, tenant) = placed(host, &name);
        assert_eq!(json!([tenant["shim"], tenant["budget_bytes"]]), json!([true, 6u64 << 30]));
        if driver == "docker" {
            let container = format!("docker-{}", agent.allocation(&name)["ID"].as_str().unwrap());
            assert_eq!(
                node.succeed(&format!("docker inspect -f {{{{.HostConfig.Runtime}}}} {container}")),
                "mps-shim"
            );
            let pipes = host.directory().join(&host.gpu.uuids()[0]);
            let write =
                node.command(&format!("docker exec {container} cp /bin/id")).arg(pipes).finish();
            assert!(write.stderr.contains("Read-only file system"), "{write:?}");
        }
        assert!(agent.stop(&name) > 128);
        neighbours.assert_unhurt();
    }
}

#[test]
fn a_docker_task_keeps_its_own_volumes() {
    if !can_run() {
        return;
    }
    let node = Node::with(Engines::Current, Host::with_daemon(1)).with_docker();
    let (host, agent) = (&node.host, start(&node.host, &node, Role::Development));
    let mut job = job(host, "writer", "docker", 2, "open exec cp /bin/id /data/written");
    job["Type"] = "batch".into();
    let group = &mut job["TaskGroups"][0];
    group["Volumes"] = json!({ "data": { "Name": "data", "Type": "host", "Source": "data" } });
    group["Tasks"][0]["VolumeMounts"] = json!([{ "Volume": "data", "Destination": "/data" }]);
    agent.run(&job);
    eventually("the task has ended", || {
        agent.task("writer")["Events"].to_string().contains("Terminated")
    });
    assert_eq!(agent.exit_statuses("writer"), [0]);
    assert!(host.gpu.directory().join("written").exists());
}

/// Outside development mode, a client tells its servers of a change only after 5 to 10 s.
#[test]
fn a_task_that_is_placed_just_after_a_cordon_does_not_start_there() {
    if !can_run() {
        return;
    }
    let node = Node::on(Host::with_daemon(1));
    let (host, agent) = (&node.host, start(&node.host, &node, Role::Lasting));
    await_offers(&agent, &[79]);
    host.order("gpu cordon 0 --reason fan");
    await_in_node_status(&agent, "GPU 0 is cordoned: fan");
    submit(&agent, host, "late", 8);
    eventually("it has been turned away, or is pending", || {
        let allocations = agent.get("/v1/job/late/allocations").to_string();
        allocations.contains("so the task must be rescheduled")
            || succeed(&mut agent.nomad("job status late")).contains("Placement Failure")
    });
    assert_eq!(
        host.gpu.shim("history late/late --directory").arg(host.directory()).finish().status,
        1
    );
}

#[test]
fn constraints_see_the_model_memory_and_driver_and_statistics_show_the_use() {
    if !can_run() {
        return;
    }
    let node = Node::on(Host::with_daemon(1));
    let (host, agent) = (&node.host, start(&node.host, &node, Role::Development));
    await_offers(&agent, &[79]);
    let model = groups(&agent)[0]["Attributes"]["model"]["String"].take();
    assert!(host.order("ps --json").contains(&format!(r#""model": {model}"#)) && model != "");
    let constrained = |name, least_memory| {
        let wanted = [
            ("model", "=", model.as_str().unwrap()),
            ("driver_version", "version", ">= 535"),
            ("memory", ">=", least_memory),
        ];
        let constraint = |(name, operand, value)| json!({ "LTarget": format!("${{device.attr.{name}}}"), "Operand": operand, "RTarget": value });
        let mut job = job(host, name, "raw_exec", 8, "allocate=1000 idle");
        job["TaskGroups"][0]["Tasks"][0]["Resources"]["Devices"][0]["Constraints"] =
            json!(wanted.map(constraint));
        agent.run(&job);
    };
    constrained("choosy", "100 GiB");
    await_pending(&agent, "choosy");
    constrained("content", "70 GiB");
    await_in_node_status(&agent, "1514 / 8192 MiB");
    let status =
        format!("alloc status -stats {}", agent.allocation("content")["ID"].as_str().unwrap());
    eventually("the allocation's statistics show its use", || {
        succeed(&mut agent.nomad(&status)).contains("1514 / 8192 MiB")
    });
}

#[test]
fn a_cordoned_or_lost_gpu_takes_no_allocation_until_it_is_back() {
    if !can_run() {
        return;
    }
    let node = Node::on(Host::with_daemon(2));
    let (host, agent) = (&node.host, start(&node.host, &node, Role::Development));
    await_offers(&agent, &[79, 79]);
    host.order("gpu cordon 0");
    await_offers(&agent, &[0, 79]);
    await_in_node_status(&agent, "GPU 0 is cordoned");
    submit(&agent, host, "first", 50);
    assert_eq!(placed(host, "first").0, 1);
    submit(&agent, host, "second", 50);
    await_pending(&agent, "second");
    host.order("gpu uncordon 0");
    assert_eq!(placed(host, "second").0, 0);

    let lost = host.gpu.directory().join("sim/lost-1");
    fs::write(&lost, "").unwrap();
    await_offers(&agent, &[79, 0]);
    await_in_node_status(&agent, "GPU 1 is lost");
    fs::remove_file(lost).unwrap();
    await_offers(&agent, &[79, 79]);
    assert_eq!(agent.exit_statuses("first"), [0; 0]);
}

#[test]
fn after_an_evacuation_the_shipped_job_runs_on_the_other_gpu() {
    if !can_run() {
        return;
    }
    let node = Node::with(Engines::Current, Host::with_daemon(2)).with_docker();
    let (host, agent) = (&node.host, start(&node.host, &node, Role::Development));
    let mut run = agent.nomad("job run -detach -var=memory=128 -var=network_mode=none");
    run.args([&format!("-var=image={}", host.image.0), r#"-var=args=["tenant", "open", "idle"]"#]);
    succeed(run.arg(repository("nomad/share.nomad.hcl")));
    let (gpu, before) = placed(host, "share");
    eventually("the deployment is over", || {
        agent.get("/v1/job/share/deployment")["Status"] == "successful"
    });

    host.order(&format!("gpu evacuate {gpu}"));
    let (next_gpu, after) = placed(host, "share");
    assert_eq!(next_gpu, 1 - gpu);
    assert_ne!(after["allocation"], before["allocation"]);
}

#[test]
fn of_two_nodes_nomad_picks_the_one_with_room() {
    if !can_run() {
        return;
    }
    let (node, other) = (Node::on(Host::with_daemon(1)), Host::with_daemon(1));
    let hosts = [&node.host, &other];
    let first = start(hosts[0], &node, Role::Development);
    let second = start(hosts[1], &node, Role::ClientOf(&first));
    let agents = [&first, &second];
    for (name, full, free) in [("one", 0, 1), ("two", 1, 0)] {
        let outsider = hosts[full].gpu.shim("run --gpu-memory 60G -- tenant open idle").start();
        await_offers(agents[full], &[19]);
        await_offers(agents[free], &[79]);
        submit(&first, hosts[0], name, 40);
        placed(hosts[free], name);
        first.stop(name);
        drop(outsider);
    }
}

#[test]
fn a_bad_setting_is_named() {
    if !can_run() {
        return;
    }
    let node = Node::on(Host::without_daemon());
    for (setting, named) in [
        (r#"directory = "run/gpus""#, "`directory` is"),
        (r#"dirctory = "/run""#, "dirctory"),
        (r#"exec_tasks = "maybe""#, "exec_tasks"),
    ] {
        let agent = launch(&node.host, &node, Role::Development, setting);
        agent.process.expect(named);
        assert_ne!(agent.process.wait(), 0);
    }
    let by_hand = Command::new(stage().plugins().join("mps-shim-nomad")).finish();
    assert_eq!(by_hand.status, 78);
    assert!(by_hand.stderr.contains("plugin_dir"), "{by_hand:?}");
}
