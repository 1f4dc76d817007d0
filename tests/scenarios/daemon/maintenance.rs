//! Taking a GPU out of service, and bringing it back.

use std::time::Duration;

use mps_shim_tests::{Gpu, Spawn, eventually, needs_simulator};

use super::operator::list;
use super::{Host, assert_computes};
use crate::engine::{self, docker, has, inspect, unique_name};

#[test]
fn a_cordon_keeps_newcomers_waiting_and_disturbs_nobody() {
    needs_simulator!();
    let host = Host::start(Gpu::setup().gpus(2), "");
    let running = host.computing("");
    host.order(&format!("gpu cordon {}", host.gpu.uuids()[0].to_lowercase()));
    let waiting = host.run("--name waiting", "neighbour");
    waiting.expect("mps-shim gpu uncordon 0");
    host.tenant_once("waiting", |it| it["waiting"].is_string());
    let gpus = &host.json("ps")["gpus"];
    assert!(
        gpus[0]["state"] == "cordoned"
            && gpus[1]["state"] != "cordoned"
            && host.ask("health").status == 0
    );
    assert_eq!(host.run("--start-timeout 200ms", "open").wait(), 69);
    assert_computes(&running);
    host.order("gpu uncordon all");
    assert_computes(&waiting);
}

#[test]
fn an_evacuation_stops_each_tenant_in_its_own_way_and_leaves_nothing() {
    let host = Host::start(Gpu::setup(), "--gpu 0");
    let saver = host.run("--name saver --stop-timeout 10m", "open handle=TERM await-signal wait");
    saver.expect_stdout("handling");
    let in_cell = host.computing("--name plain --cell own");
    let evacuation = host.operator("gpu evacuate 0").start();
    assert!(in_cell.expect("stopping").contains("evacuating"));
    assert_eq!(in_cell.wait(), 143);
    saver.expect_stdout("handled TERM");
    evacuation.expect("still has saver (stopping)");
    let returning = host.run("", "neighbour");
    returning.expect("cordoned");
    assert!(evacuation.wait_at_most(Duration::from_millis(300)).is_none());

    saver.send("");
    assert_eq!([saver.wait(), evacuation.wait()], [0, 0]);
    assert!(!saver.stderr().contains("faulted") && !in_cell.stderr().contains("faulted"));
    let card = host.card();
    assert!(card["state"] == "evacuated" && list(&card["servers"]).is_empty(), "{card}");
    let users = ["--query-compute-apps=pid", "--format=csv,noheader", "-i", "0"];
    assert_eq!(host.gpu.command("nvidia-smi").args(users).finish().stdout, "");
    eventually("the daemon has no descriptor and no child left", || {
        host.descriptors_held() == 0 && mps_shim_tests::children(host.daemon.pid()).is_empty()
    });
    assert!(host.ask("health").status == 0 && host.operate("gpu replace 0").status == 78);

    host.order("gpu uncordon 0");
    assert_computes(&returning);
}

#[test]
fn those_that_no_shim_can_stop_are_named_and_left_alive() {
    let host = Host::start(Gpu::setup(), "--gpu 0 --hold 0");
    let (bare, outsider) = (host.worker("0"), host.gpu.tenant("open idle").start());
    outsider.expect("idle");
    host.card_once("both are seen", |it| {
        it["outsiders"][0].is_object() && it["tenants"][0].is_object()
    });
    let stuck = host.operate("gpu evacuate 0");
    assert_eq!(stuck.status, 1);
    for words in [
        format!("no shim, so stop it yourself: pid {}", bare.pid()),
        format!("pid {}", outsider.pid()),
    ] {
        assert!(stuck.stdout.contains(&words), "{stuck:?}");
    }
    assert_computes(&bare);
    drop(bare);
    host.await_servers(0);
    assert_eq!(host.operate("gpu evacuate 0 --timeout 300ms").status, 1);
    drop(outsider);
    host.order("gpu evacuate 0 --timeout 10m");
}

#[test]
fn it_holds_against_docker_s_restart_policy() {
    if !has(&["docker info"]) {
        return;
    }
    let (host, name) = (engine::Host::start(), unique_name());
    let order = |verb| {
        host.gpu.shim(&format!("gpu {verb} 0 --directory {}", host.directory().display())).finish()
    };
    host.run(&format!(
        "-d --name {name} --restart always -e MPS_SHIM_CELL=own IMAGE tenant open idle"
    ))
    .finish();
    let logs = || docker(&format!("logs {name}")).finish();
    eventually("it runs", || logs().stdout.contains("idle"));
    let ps = format!("ps --directory {}", host.directory().display());
    assert!(
        host.gpu
            .shim(&ps)
            .finish()
            .stdout
            .lines()
            .any(|row| row.contains(&name) && row.contains(" own "))
    );
    assert_eq!(order("evacuate").status, 0);
    eventually("it is back, and waits", || logs().stderr.contains("cordoned"));
    assert_eq!((order("evacuate").status, inspect(&name, ".RestartCount")), (0, "1".into()));
    order("uncordon");
    eventually("it runs again", || logs().stdout.matches("idle").count() == 2);
}
