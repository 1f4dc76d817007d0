//! Cards that are lost, hang or need a reset.

use std::fs;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use mps_shim_tests::{Gpu, Signal, Spawn, eventually, needs_simulator};
use serde_json::Value;

use super::operator::list;
use super::{Host, assert_computes, bare, daemon, root};

fn condition(gpu: &Gpu, name: &str) -> PathBuf {
    gpu.directory().join("sim").join(name)
}

impl Host {
    #[track_caller]
    fn await_states(&self, expected: &[&str]) -> Vec<Value> {
        let mut cards = Vec::new();
        eventually(&format!("the states are {expected:?}"), || {
            let listing = serde_json::from_str(&self.operate("ps --json").stdout);
            cards = list(&listing.unwrap_or(Value::Null)["gpus"]).to_vec();
            cards.iter().map(|card| card["state"].as_str().unwrap()).eq(expected.iter().copied())
        });
        cards
    }

    /// The daemon's answer to a pick among all of its GPUs.
    fn pick(&self) -> String {
        let mut stream = UnixStream::connect(root(&self.gpu).join("operator")).unwrap();
        let cards = self.json("ps")["gpus"].clone();
        let choices: Vec<_> = list(&cards).iter().map(|card| [&card["uuid"]]).collect();
        let request = serde_json::json!({ "pick": choices });
        writeln!(stream, "{request}").unwrap();
        io::read_to_string(stream).unwrap()
    }
}

#[test]
fn a_card_that_is_lost_at_the_start_keeps_no_other_from_service_and_is_served_once_it_is_back() {
    needs_simulator!();
    let gpu = bare(Gpu::setup().gpus(2));
    fs::write(condition(&gpu, "lost-0"), "").unwrap();
    let only_the_lost = daemon(&gpu, "--gpu 0").finish();
    assert!(only_the_lost.status == 69 && only_the_lost.stderr.contains("GPU 0 is lost"));
    let healthy = Host::once_ready(daemon(&gpu, "--gpu 1").start(), gpu);
    assert_computes(&healthy.worker("1"));
    healthy.daemon.signal(Signal::SIGTERM);
    healthy.daemon.wait();

    let host = Host { daemon: daemon(&healthy.gpu, "").start(), gpu: healthy.gpu };
    host.await_states(&["lost", "ready"]);
    let worker = host.worker("1");
    assert!(host.ask("health").status == 1 && host.daemon.stderr().contains("a GPU is lost"));
    let cordon = host.operate("gpu cordon all");
    assert!(cordon.status == 78 && cordon.stderr.contains("GPU 0: it has been lost"), "{cordon:?}");
    host.await_states(&["lost", "cordoned"]);

    fs::remove_file(condition(&host.gpu, "lost-0")).unwrap();
    host.await_states(&["ready", "cordoned"]);
    [&host.computing(""), &worker].into_iter().for_each(assert_computes);
}

#[test]
fn one_that_is_lost_later_spoils_neither_the_figures_nor_the_evacuation_of_another() {
    needs_simulator!();
    let host = Host::start(Gpu::setup().gpus(2), "");
    let tenant = host.computing("--name web");
    fs::write(condition(&host.gpu, "lost-1"), "").unwrap();
    let cards = host.await_states(&["ready", "lost"]);
    assert!(cards[0]["memory_used_bytes"].as_u64() > Some(0) && cards[0]["detail"].is_null());
    host.daemon.expect("GPU 1 is lost");
    let evacuation = host.operate("gpu evacuate all");
    let said = &evacuation.stdout;
    assert!(said.contains("GPU 0 is free") && said.contains("GPU 1 may not be free"), "{said}");
    assert_eq!([evacuation.status, tenant.wait()], [1, 143]);
}

#[test]
fn one_that_needs_a_reset_is_shown_is_not_picked_and_takes_no_tenant_until_it_has_had_one() {
    needs_simulator!();
    let host = Host::start(Gpu::setup().gpus(2), "");
    fs::write(condition(&host.gpu, "taken-mib-1"), "70000").unwrap();
    host.set("recovery-action", "Reset");
    host.await_states(&["needs_reset", "ready"]);
    assert!(host.pick().contains(r#""leased":1"#) && host.ask("health").status == 1);
    let waiting = host.run("--start-timeout 10m", "neighbour");
    waiting.expect("mps-shim gpu evacuate 0");
    host.order("gpu evacuate 0");
    host.set("recovery-action", "None");
    host.order("gpu uncordon 0");
    assert_computes(&waiting);
}

#[test]
fn one_that_hangs_is_shown_as_unreadable_and_still_takes_tenants() {
    needs_simulator!();
    let host = Host::start(Gpu::setup().gpus(2), "");
    eventually("both have been read", || {
        list(&host.json("ps")["gpus"]).iter().all(|card| card["memory_total_bytes"].is_number())
    });
    host.set("hang", "");
    host.card_once("it is blind", |card| card["blind"][0]["to"] == "card");
    let other = &host.json("ps")["gpus"][1];
    assert!(list(&other["blind"]).is_empty() && other["memory_total_bytes"].is_number(), "{other}");
    assert_computes(&host.computing(""));
}

#[test]
fn a_gpu_is_not_called_free_while_a_server_that_is_not_ours_is_on_it() {
    let host = Host::start(Gpu::setup(), "--gpu 0");
    let foreign = host.gpu.command("nvidia-cuda-mps-control").arg("-f").start();
    foreign.expect("Starting control daemon");
    // Its server starts with its first client, and stays after the last.
    eventually("it has a server", || host.gpu.tenant("init").finish().stdout.contains("mps=true"));
    let evacuation = host.operate("gpu evacuate 0");
    let is_named = evacuation.stdout.contains("nvidia-cuda-mps-server");
    assert!(evacuation.status == 1 && is_named, "{evacuation:?}");
    drop(foreign);
    host.order("gpu evacuate 0 --timeout 10m");
}

#[test]
fn an_order_for_all_goes_on_past_a_gpu_that_refuses_it() {
    needs_simulator!();
    let host = Host::start(Gpu::setup().gpus(3), "");
    host.order("gpu evacuate 0");
    let replaced = host.operate("gpu replace all");
    assert!(replaced.status == 78 && replaced.stderr.contains("GPU 0: it is being evacuated"));
    assert_eq!(replaced.stdout.matches("has a new server").count(), 2, "{replaced:?}");
}
