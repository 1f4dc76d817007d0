//! Who is on each GPU.

use std::os::unix::process::CommandExt;

use mps_shim_tests::{
    Gpu, Signal, Spawn, eventually, in_pid_namespace, needs_root, needs_simulator,
};
use serde_json::json;

use super::operator::{clients, list};
use super::{Host, bare, daemon, root};
use crate::engine::{self, docker, has, inspect, succeed, unique_name};

#[test]
fn ps_shows_tenants_with_and_without_a_shim_and_no_probe() {
    needs_simulator!();
    let host = Host::start(
        Gpu::setup().gpus(2),
        "--memory-limit 4G --attach-interval 50ms --check-interval 100ms",
    );
    let web = host.run("--name web", "open pid idle");
    let (client, bare) = (web.expect_number("pid "), host.worker("1"));
    let tenant = host
        .tenant_once("web", |it| it["memory_bytes"] != 0 && it["clients"][0]["covered"] == true);
    for (field, value) in [
        ("shim", json!(true)),
        ("shim_version", json!(env!("CARGO_PKG_VERSION"))),
        ("container", json!(null)),
        ("cell", json!(null)),
        ("memory_bytes", json!(514 << 20)),
        ("memory_limit", json!("4096M")),
        ("faults_blamed", json!(0)),
    ] {
        assert_eq!(tenant[field], value, "{field}");
    }
    assert_eq!(
        (&tenant["clients"][0]["pid"], &tenant["clients"][0]["command"]),
        (&json!(client), &json!("tenant"))
    );

    for _ in 0..10 {
        let gpus = host.json("ps")["gpus"].clone();
        assert_eq!(
            [0, 1].map(|gpu| (list(&gpus[gpu]["tenants"]).len(), clients(&gpus[gpu]).count())),
            [(1, 1); 2]
        );
        let other = &gpus[1]["tenants"][0];
        assert!(
            other["name"] == "tenant"
                && other["shim"] == false
                && other["clients"][0]["pid"] == bare.pid()
        );
    }
    let card = host.card();
    assert!(
        card["index"] == 0
            && card["uuid"] == host.gpu.uuids()[0]
            && card["memory_used_bytes"] == 584 << 20
    );
    let table = host.order("ps");
    let row = table.lines().find(|row| row.contains("web")).unwrap();
    assert!(row.contains(&format!(" {client} ")) && row.contains("514 MiB"), "{table}");

    let watching = host.operator("ps --watch").start();
    watching.expect("web");
    let _later = host.run("--name later", "open idle");
    watching.expect("later");
    web.signal(Signal::SIGTERM);
    host.card_once("it has left", |card| {
        list(&card["tenants"]).iter().all(|it| it["name"] != "web")
    });
    eventually("its departure is listed", || {
        list(&host.json("history")["departures"])
            .iter()
            .any(|it| it["tenant"] == "web" && it["how"] == "drained")
    });
}

#[test]
fn names_stay_text() {
    let host = Host::start(Gpu::setup(), "--gpu 0 --listen 127.0.0.1:0");
    let name = "a\"} 1\nfake{b=\"\\ \u{1b}[2J\u{9b}é";
    let mut command = host.gpu.shim("run --mps require -- tenant open idle");
    command.env("MPS_SHIM_NAME", name);
    let _tenant = host.attach("0", command);
    host.tenant_once(name, |it| it["clients"][0].is_object());
    assert_eq!(host.operator("tenant isolate").arg(name).finish().status, 0);
    host.daemon.expect("the operator's order");
    for text in [host.order("ps"), host.order("ps --json"), host.daemon.stderr()] {
        assert!(!text.contains(['\u{1b}', '\u{9b}']) && !text.contains("\nfake"), "{text}");
    }
    let metrics = host.get("/metrics");
    assert!(
        metrics.contains("tenant=\"a\\\"} 1\\nfake{b=\\\"\\\\ ") && !metrics.contains("\nfake"),
        "{metrics}"
    );
}

#[test]
fn anyone_may_look_but_a_tenant_gives_no_orders() {
    needs_root!();
    let host = Host::start(Gpu::setup(), "--gpu 0");
    assert_eq!(host.operator("ps").uid(1000).finish().status, 0);
    let other_user = host.operator("gpu cordon 0").uid(1000).finish();
    assert!(
        other_user.status == 78 && other_user.stderr.contains("may only look"),
        "{other_user:?}"
    );
    let contained = in_pid_namespace(&host.operator("gpu cordon 0")).finish();
    assert!(
        contained.status == 78 && contained.stderr.contains("another container"),
        "{contained:?}"
    );
    assert!(!root(&host.gpu).join("0/operator").exists());
    assert_eq!(host.card()["state"], "ready");
}

#[test]
fn the_operator_s_mistakes_are_named() {
    let host = Host::start(Gpu::setup(), "--gpu 0");
    let long = format!("tenant release {}", "x".repeat(5000));
    for (words, status, cause) in [
        ("gpu cordon 99", 78, "names no GPU"),
        ("gpu replace first", 78, "names no GPU"),
        ("tenant release nobody", 78, "no tenant \"nobody\""),
        (&long, 78, "too long"),
        ("ps --directory /nowhere", 69, "start `mps-shim daemon`"),
        ("gpu cordon 0 --directory /nowhere", 69, "start `mps-shim daemon`"),
    ] {
        let done = host.operate(words);
        assert!(done.status == status && done.stderr.contains(cause), "{words}: {done:?}");
    }
}

#[test]
fn a_start_makes_no_context_while_the_server_has_room() {
    needs_simulator!();
    let host = Host::start(Gpu::setup(), "--log-level debug");
    let contexts_after_a_start = || {
        assert_eq!(host.run("", "say=hello").wait(), 0);
        host.daemon.skip_output();
        host.attach("0", host.gpu.tenant("init")).wait();
        host.daemon.expect("disconnected");
        host.daemon.stderr().matches("is associated").count()
    };
    assert_eq!(contexts_after_a_start(), 0);
    host.set("taken-mib", "81500");
    host.card_once("memory is short", |card| card["memory_used_bytes"].as_u64() > Some(79 << 30));
    assert_eq!(contexts_after_a_start(), 1);
}

#[test]
fn a_shim_covers_its_clients_for_a_daemon_that_cannot_see_them() {
    needs_root!();
    let gpu = bare(Gpu::setup());
    let host = Host { daemon: in_pid_namespace(&daemon(&gpu, "--gpu 0")).start(), gpu };
    host.daemon.expect("the control daemon is ready");
    let _tenants = (host.run("--name web", "open idle"), host.worker("0"));
    host.tenant_once("web", |it| {
        it["clients"][0]["covered"] == true && it["clients"][0]["pid"] == 0
    });
    host.tenant_once("(outside the daemon's pid namespace)", |it| list(&it["clients"]).len() == 1);
}

#[test]
fn docker_s_containers_are_named_and_covered_when_killed_in_a_long_kernel() {
    if !has(&["docker info"]) {
        return;
    }
    for (hold, is_hurt) in [("3s", false), ("0", true)] {
        let engine = engine::Host::without_daemon();
        let options = format!("daemon --hold {hold} --directory {}", engine.directory().display());
        let daemon = engine.gpu.shim(&options).start();
        daemon.expect("the control daemon is ready");
        let ask = |verb| {
            let words = format!("{verb} --json --directory {}", engine.directory().display());
            serde_json::from_str::<serde_json::Value>(&engine.gpu.shim(&words).finish().stdout)
                .unwrap()
        };
        let neighbours = engine.gpu.neighbours(2);
        let (name, bare_name) = (unique_name(), unique_name());
        let victim = engine.run(&format!("--name {name} IMAGE tenant stand=2x1000")).start();
        let bare =
            engine.run_unprotected(&format!("--name {bare_name} IMAGE tenant open idle")).start();
        victim.expect_stdout("standing");
        bare.expect_stdout("idle");
        for (name, has_shim) in [(&name, true), (&bare_name, false)] {
            let id = inspect(name, ".Id");
            eventually("ps names the container", || {
                list(&ask("ps")["gpus"][0]["tenants"]).iter().any(|it| {
                    let is_covered = it["clients"][0]["covered"] == !is_hurt;
                    it["name"] == **name
                        && it["container"] == id
                        && it["shim"] == has_shim
                        && is_covered
                })
            });
        }
        succeed(&mut docker(&format!("kill {name}")));
        victim.wait();
        eventually("its hold is over", || ask("ps")["gpus"][0]["holds"] == 0);
        assert_eq!(neighbours.were_hurt(), is_hurt, "with --hold {hold}");
        if is_hurt {
            eventually("it is suspected", || ask("history")["faults"][0]["suspects"][0] == name);
        }
    }
}
