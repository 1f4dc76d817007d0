//! A daemon that takes over from another.

use std::fs;

use mps_shim_tests::{Gpu, Signal, Spawn, eventually, is_alive, needs_simulator, signal};
use serde_json::{Value, json};

use super::operator::{clients, list};
use super::{Host, assert_computes, root};

const VERSION_1: &str = include_str!("../../fixtures/state-v1.json");
const WITH_PROJECTS: &str = include_str!("../../fixtures/state-v1-projects.json");

fn control_pids(host: &Host) -> Vec<Value> {
    list(&host.card()["servers"])
        .iter()
        .map(|it| json!([it["control_pid"], it["cell"], it["current"]]))
        .collect()
}

#[test]
fn servers_cells_cordons_blame_and_holds_are_adopted_while_tenants_compute() {
    needs_simulator!();
    let (kept, mut host) = Host::keeping(Gpu::setup(), "");
    host.run("--name culprit", "illegal idle").wait();
    host.faults(1);
    let old = host.computing("--name old");
    host.order("gpu replace 0");
    let tenants = [old, host.computing("--name celled --cell own"), host.worker("0")];
    let doomed = host.attach("0", host.gpu.tenant("stand=2x1000"));
    doomed.expect("standing");
    host.order("gpu cordon 0");
    let (servers, waiting) = (control_pids(&host), host.run("--name waiting", "neighbour"));
    waiting.expect("cordoned");

    for blow in [Signal::SIGTERM, Signal::SIGKILL] {
        host.restart(blow, "");
        host.tenant_once("celled", |it| it["shim"] == true && it["cell"] == "own");
        host.tenant_once("waiting", |it| it["waiting"].is_string());
        let card = host.card_once("all are covered", |it| {
            clients(it).filter(|it| it["covered"] == true).count() == 4
        });
        assert!(card["state"] == "cordoned" && card["split_seconds"].is_number());
        assert_eq!(control_pids(&host), servers);
        assert_eq!(host.json("ps")["culprits"][0]["faults_blamed"], 1);
        assert_eq!(host.faults(1).len(), 1);
    }
    doomed.signal(Signal::SIGKILL);
    eventually("its hold is over", || host.descriptors_held() == 6);
    tenants.iter().for_each(assert_computes);
    host.order("gpu uncordon 0");
    assert_computes(&waiting);

    drop(tenants);
    host.order("gpu evacuate 0 --timeout 10m");
    assert!(kept.pids().is_empty());
}

#[test]
fn what_happens_with_no_daemon_is_caught_up_on() {
    let (_kept, mut host) = Host::keeping(Gpu::setup(), "--gpu 0");
    let (leaver, first) = (host.worker("0"), host.control_pid());
    host.await_cover(leaver.pid());
    host.daemon.signal(Signal::SIGKILL);
    host.daemon.wait();
    drop(leaver);
    let newcomer = host.worker("0");
    signal(first, Signal::SIGSTOP);
    let hasty = "--gpu 0 --check-interval 100ms --check-timeout 1s --misses 2";
    host.start_again(hasty);
    host.replaces(first);
    host.await_cover(newcomer.pid());

    host.restart(Signal::SIGKILL, hasty);
    host.card_once("the old one is still wedged", |it| {
        list(&it["servers"]).iter().any(|it| it["state"] == "wedged")
    });
    assert_computes(&newcomer);
    drop(newcomer);
    eventually("it has gone with its client", || !is_alive(first));
}

#[test]
fn a_damaged_file_is_set_aside_and_no_tenant_suffers() {
    let (_kept, mut host) = Host::keeping(Gpu::setup(), "--gpu 0");
    let (old, first) = (host.worker("0"), host.control_pid());
    host.order("gpu replace 0");
    let (new, file) = (host.worker("0"), root(&host.gpu).join("state.json"));
    host.await_cover(new.pid());
    signal(first, Signal::SIGSTOP);
    for text in [&VERSION_1[..200], "", r#"{"version":999,"state":[]}"#] {
        host.daemon.signal(Signal::SIGKILL);
        host.daemon.wait();
        fs::write(&file, text).unwrap();
        host.start_again("--gpu 0 --check-interval 100ms --check-timeout 500ms --misses 4");
        host.daemon.expect("set aside");
        assert_eq!(fs::read_to_string(file.with_extension("json.damaged")).unwrap(), text);
        host.daemon.expect("a retiring control daemon is wedged");
        [&old, &new].into_iter().for_each(assert_computes);
    }
    drop(old);
    host.await_servers(1);
}

#[test]
fn version_1_opens_whole() {
    needs_simulator!();
    let (_kept, mut host) = Host::keeping(Gpu::setup().gpus(3), "");
    host.daemon.signal(Signal::SIGTERM);
    host.daemon.wait();
    let file = root(&host.gpu).join("state.json");
    fs::write(&file, VERSION_1).unwrap();
    host.start_again("");
    eventually("the evacuation is carried on", || {
        host.json("ps")["gpus"][2]["state"] == "evacuated"
    });
    let (listing, stored) = (host.json("ps"), serde_json::from_str::<Value>(VERSION_1).unwrap());
    assert_eq!(listing["gpus"][1]["state"], "cordoned");
    let culprits = list(&listing["culprits"])
        .iter()
        .map(|it| json!([it["name"], it["faults_blamed"], it["restriction"]]));
    let expected = json!([["banned", 2, "refused"], ["looper", 5, "isolated"], ["once", 1, null]]);
    assert_eq!(culprits.collect::<Value>(), expected);
    assert_eq!(host.json("history")["faults"], stored["state"]["ledger"]["faults"]);
    assert!(host.run("--name banned", "open").finish().stderr.contains("2026-01-01T00:05:00Z"));
}

#[test]
fn a_pid_that_is_now_another_process_s_is_neither_adopted_nor_signalled() {
    let (_kept, mut host) = Host::keeping(Gpu::setup(), "--gpu 0");
    let (client, stranger) = (host.worker("0"), host.gpu.command("sleep").arg("600").start());
    host.await_cover(client.pid());
    host.daemon.signal(Signal::SIGKILL);
    host.daemon.wait();
    let file = root(&host.gpu).join("state.json");
    let mut stored: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    for server in stored["state"]["servers"].as_object_mut().unwrap().values_mut() {
        server["clients"] = json!([[stranger.pid(), 1]]);
    }
    fs::write(file, stored.to_string()).unwrap();
    host.start_again("--gpu 0 --evict-faulted-after 0");
    host.await_cover(client.pid());
    assert_eq!(clients(&host.card()).count(), 1);
    drop(client);
    host.order("gpu evacuate 0 --timeout 10m");
    assert!(stranger.is_running());
}

#[test]
fn version_1_with_projects_opens_whole() {
    let (_kept, mut host) = Host::keeping(Gpu::setup(), "--gpu 0");
    host.daemon.signal(Signal::SIGTERM);
    host.daemon.wait();
    let file = root(&host.gpu).join("state.json");
    fs::write(&file, WITH_PROJECTS).unwrap();
    host.start_again("--gpu 0");
    let culprits = list(&host.json("ps")["culprits"])
        .iter()
        .map(|it| json!([it["project"], it["name"], it["restriction"]]))
        .collect::<Value>();
    assert_eq!(culprits, json!([["alpha", "worker", "isolated"], [null, "web", null]]));
    let ledger =
        |text: &str| serde_json::from_str::<Value>(text).unwrap()["state"]["ledger"].take();
    assert_eq!(ledger(&fs::read_to_string(file).unwrap()), ledger(WITH_PROJECTS));
}
