//! This release beside the last one: each one's shims and commands under the other's daemon.

use std::path::{Path, PathBuf};
use std::process::Command;

use mps_shim_tests::{
    Gpu, Process, Signal, Spawn, eventually, in_pid_namespace, needs_root, signal, stage,
};
use serde_json::{Value, json};

use super::operator::{KeptServers, clients, list};
use super::{Host, assert_computes, bare, root};
use crate::engine::succeed;
use crate::last_release::last_release;

/// A daemon of one release, whose tenants and operator use the other.
struct Mixed {
    host: Host,
    other: PathBuf,
}

fn command(gpu: &Gpu, binary: &Path, words: &str) -> Command {
    let mut command = gpu.command(binary);
    command.args(words.split_whitespace()).env("MPS_SHIM_DIRECTORY", root(gpu));
    command
}

fn both_ways(scenario: impl Fn(&Mixed)) {
    let Some(last) = last_release() else { return };
    let (last, this) = (last.join("mps-shim"), stage().shim());
    for (daemon, other) in [(&this, &last), (&last, &this)] {
        println!("the daemon is {daemon:?}, and its users have {other:?}");
        let gpu = bare(Gpu::setup());
        let host = Host::once_ready(command(&gpu, daemon, "daemon").start(), gpu);
        scenario(&Mixed { host, other: other.clone() });
    }
}

impl Mixed {
    fn command(&self, words: &str) -> Command {
        command(&self.host.gpu, &self.other, words)
    }

    #[track_caller]
    fn order(&self, words: &str) -> String {
        succeed(&mut self.command(words))
    }

    #[track_caller]
    fn json(&self, verb: &str) -> Value {
        serde_json::from_str(&self.order(&format!("{verb} --json"))).unwrap()
    }

    fn tenant(&self, name: &str, options: &str, steps: &str) -> Command {
        let run = format!("run --mps require --name {name} {options} -- tenant {steps}");
        self.host.at("0", self.command(&run))
    }

    #[track_caller]
    fn computing(&self, name: &str, options: &str) -> Process {
        let tenant = self.tenant(name, options, "init pid neighbour").start();
        tenant.expect_stdout("initialized mps=true");
        self.host.await_cover(tenant.expect_number("pid "));
        assert_computes(&tenant);
        tenant
    }

    /// The tenant as the other release's `ps` shows it.
    #[track_caller]
    fn listed(&self, name: &str) -> Value {
        self.host.tenant_once(name, |it| it["shim"] == true);
        let listing = self.json("ps");
        let mut tenants = list(&listing["gpus"][0]["tenants"]).iter();
        tenants.find(|it| it["name"] == name).expect("ps lists the tenant").clone()
    }

    #[track_caller]
    fn server_of(&self, name: &str) -> u64 {
        self.listed(name)["clients"][0]["server"].as_u64().expect("its client has a server")
    }

    /// A newcomer that the cordon holds back.
    #[track_caller]
    fn waiting(&self, name: &str) -> Process {
        let tenant = self.tenant(name, "", "init neighbour").start();
        tenant.expect("cordoned");
        self.host.tenant_once(name, |it| it["waiting"].is_string());
        assert_eq!(tenant.stdout(), "", "its workload has started");
        tenant
    }

    fn fault_as(&self, name: &str) {
        let culprit = self.tenant(name, "", "open pid cue=illegal idle").start();
        self.host.await_cover(culprit.expect_number("pid "));
        culprit.send("");
        assert_eq!(culprit.wait(), 75);
    }
}

#[test]
fn a_tenant_is_admitted_listed_and_leaves() {
    both_ways(|mixed| {
        let (web, daemon) = (mixed.computing("web", ""), mixed.host.daemon.pid());
        let listed = mixed.listed("web");
        assert!(listed["shim_pid"] == web.pid() && listed["clients"][0]["covered"] == true);
        let table = mixed.order("ps");
        assert!(table.contains(&mixed.host.gpu.uuids()[0]) && table.contains("web"), "{table}");
        assert_eq!(mixed.order(&format!("health --shim {daemon}")), "ready");
        assert!(mixed.order(&format!("status --shim {daemon}")).contains("state: ready"));

        web.signal(Signal::SIGTERM);
        assert_eq!(web.wait(), 143);
        eventually("its departure is listed", || {
            let history = mixed.json("history");
            let mut departures = list(&history["departures"]).iter();
            departures.any(|it| it["tenant"] == "web" && it["how"] == "drained")
        });
    });
}

#[test]
fn a_cordon_holds_newcomers_back_until_it_is_lifted() {
    both_ways(|mixed| {
        let running = mixed.computing("running", "");
        mixed.order("gpu cordon all");
        assert_eq!(mixed.json("ps")["gpus"][0]["state"], "cordoned");
        let waiting = mixed.waiting("waiting");
        assert_eq!(mixed.tenant("hasty", "--start-timeout 200ms", "open").finish().status, 69);
        mixed.order("gpu uncordon 0");
        [&running, &waiting].into_iter().for_each(assert_computes);
    });
}

#[test]
fn a_cell_an_isolation_and_a_replacement_each_give_another_server() {
    both_ways(|mixed| {
        mixed.order("tenant isolate loner");
        assert_eq!(mixed.json("ps")["culprits"][0]["restriction"], "isolated");
        let first = [("common", ""), ("celled", "--cell lab"), ("loner", "")]
            .map(|(name, options)| mixed.computing(name, options));
        mixed.order("gpu replace 0");
        let _later = mixed.computing("later", "");

        let names = ["common", "celled", "loner", "later"];
        let cells = names.map(|name| mixed.listed(name)["cell"].take());
        assert_eq!(json!(cells), json!([null, "lab", "isolated:loner", null]));
        let mut servers = names.map(|name| mixed.server_of(name));
        servers.sort_unstable();
        assert!(servers.windows(2).all(|pair| pair[0] != pair[1]), "{servers:?}");
        first.iter().for_each(assert_computes);

        drop(first);
        mixed.order("tenant release loner");
        let _back = mixed.computing("loner", "");
        mixed.host.tenant_once("loner", |it| it["cell"].is_null());
    });
}

#[test]
fn an_evacuation_stops_every_tenant_and_ends_the_servers() {
    both_ways(|mixed| {
        let tenants = [mixed.computing("common", ""), mixed.computing("celled", "--cell lab")];
        mixed.order("gpu evacuate 0 --timeout 10m");
        for tenant in &tenants {
            assert!(tenant.expect("stopping").contains("evacuating"));
            assert_eq!(tenant.wait(), 143);
        }
        let card = &mixed.json("ps")["gpus"][0];
        assert!(card["state"] == "evacuated" && list(&card["servers"]).is_empty(), "{card}");
        let returning = mixed.waiting("returning");
        mixed.order("gpu uncordon 0");
        assert_computes(&returning);
    });
}

#[test]
fn a_container_that_is_killed_in_a_long_kernel_is_held() {
    needs_root!();
    both_ways(|mixed| {
        let neighbour = mixed.computing("neighbour", "");
        let victim = in_pid_namespace(&mixed.tenant("victim", "", "stand=2x1000")).start();
        victim.expect_stdout("standing");
        mixed.host.tenant_once("victim", |it| it["clients"][0]["covered"] == true);
        signal(victim.child(), Signal::SIGKILL);
        eventually("its hold is over", || {
            mixed.json("history")["departures"][0].is_object()
                && mixed.json("ps")["gpus"][0]["holds"] == 0
        });
        let departure = &mixed.json("history")["departures"][0];
        let seen = ["tenant", "how", "covered"].map(|field| &departure[field]);
        assert_eq!(json!(seen), json!(["victim", "abrupt", true]));
        mps_shim_tests::Neighbours(vec![neighbour]).assert_unhurt();
    });
}

#[test]
fn a_bad_kernel_is_blamed_on_its_tenant() {
    both_ways(|mixed| {
        let victim = mixed.computing("victim", "--on-fault restart");
        mixed.fault_as("culprit");
        assert!(victim.expect("another tenant caused the fault").contains("culprit=\"culprit\""));
        victim.expect_stdout("initialized mps=true");
        let fault = &mixed.json("history")["faults"][0];
        assert_eq!(json!([fault["culprit"], fault["victims"]]), json!(["culprit", ["victim"]]));
        assert!(mixed.order("history").contains("victim"));
        let culprit = &mixed.json("ps")["culprits"][0];
        assert!(culprit["name"] == "culprit" && culprit["faults_blamed"] == 1, "{culprit}");
    });
}

#[test]
fn an_upgrade_keeps_servers_cells_the_cordon_and_blame_while_old_shims_compute() {
    let Some(last) = last_release() else { return };
    let other = last.join("mps-shim");
    let gpu = bare(Gpu::setup());
    let _kept = KeptServers::of(&gpu);
    let daemon = command(&gpu, &other, "daemon --keep-servers").start();
    let mut mixed = Mixed { host: Host::once_ready(daemon, gpu), other };
    mixed.fault_as("culprit");
    let faults = mixed.host.faults(1);
    mixed.order("tenant isolate culprit");
    let tenants = [mixed.computing("common", ""), mixed.computing("celled", "--cell lab")];
    mixed.order("gpu cordon 0");
    let waiting = mixed.waiting("waiting");
    let servers = |mixed: &Mixed| {
        let mut all: Vec<_> = (list(&mixed.host.card()["servers"]).iter())
            .map(|it| json!([it["control_pid"], it["server_pid"], it["cell"]]).to_string())
            .collect();
        all.sort();
        all
    };
    mixed.host.card_once("the servers are known", |card| {
        list(&card["servers"]).iter().all(|it| it["server_pid"].is_number())
    });
    let before = servers(&mixed);

    mixed.host.restart(Signal::SIGTERM, "");
    mixed.host.tenant_once("celled", |it| it["shim"] == true && it["cell"] == "lab");
    mixed.host.tenant_once("waiting", |it| it["waiting"].is_string());
    mixed.host.card_once("both are covered again", |card| {
        clients(card).filter(|it| it["covered"] == true).count() == 2
    });
    eventually("it has the same servers", || servers(&mixed) == before);
    let listing = mixed.host.json("ps");
    assert_eq!(listing["gpus"][0]["state"], "cordoned");
    let culprit = ["name", "faults_blamed", "restriction"].map(|it| &listing["culprits"][0][it]);
    assert_eq!(json!(culprit), json!(["culprit", 1, "isolated"]));
    assert_eq!(mixed.host.faults(1), faults);
    assert_eq!(waiting.stdout(), "", "it got past the cordon");
    tenants.iter().for_each(assert_computes);

    mixed.host.order("gpu uncordon 0");
    assert_computes(&waiting);
    let _back = mixed.computing("culprit", "");
    assert_eq!(mixed.listed("culprit")["cell"], "isolated:culprit");
    mixed.host.order("gpu evacuate 0 --timeout 10m");
    assert_eq!(tenants.each_ref().map(Process::wait), [143; 2]);
}
