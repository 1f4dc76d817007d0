//! Everything goes wrong at random, and only those who share a fate with it may suffer. No innocent
//! tenant is named, and no newcomer gets past an order or a limit.
//!
//! `MPS_SHIM_TEST_SEED` and `MPS_SHIM_TEST_ROUNDS` choose another run, or a longer one.

use std::collections::BTreeSet;
use std::time::Duration;
use std::{fs, thread};

use mps_shim_tests::{
    Footprint, Gpu, Process, Signal, Spawn, eventually, needs_simulator, setting, signal,
};
use serde_json::{Value, json};

use super::operator::{clients, list, pid};
use super::{Host, assert_computes, root};

const OPTIONS: &str =
    "--check-interval 200ms --check-timeout 1s --hold 1s --cell-timeout 1s --memory-limit 2G";
const TENANTS: usize = 6;
const BLOWS: [Blow; 16] = [
    Blow::Stop,
    Blow::Kill,
    Blow::Fault,
    Blow::DieInALongKernel,
    Blow::KillControl,
    Blow::KillServer,
    Blow::Wedge("control_pid"),
    Blow::Wedge("server_pid"),
    Blow::Replace,
    Blow::Script("timeout 1 nvidia-cuda-mps-control -f"),
    Blow::Script("rm -rf ./*; ln -s / mps-shim; timeout 1 nvidia-cuda-mps-control -f"),
    Blow::Script("echo quit | timeout 5 nvidia-cuda-mps-control"),
    Blow::TruncateLog,
    Blow::LoseTheOtherCard,
    Blow::OrdersAndThen(Signal::SIGSTOP),
    Blow::OrdersAndThen(Signal::SIGKILL),
];

#[derive(Clone, Copy, Debug)]
enum Blow {
    Stop,
    Kill,
    Fault,
    KillControl,
    KillServer,
    Wedge(&'static str),
    Replace,
    DieInALongKernel,
    /// A tenant's entrypoint, in the pipe directory.
    Script(&'static str),
    TruncateLog,
    LoseTheOtherCard,
    /// A newcomer meets a cordon and its isolation, with the daemon stopped or dead.
    OrdersAndThen(Signal),
}

struct Tenant {
    name: String,
    process: Process,
    client: i32,
    /// As `ps` showed it.
    server: Value,
}

struct Chaos {
    tenants: Vec<Tenant>,
    host: Host,
    random: fastrand::Rng,
    stopped: Vec<Value>,
    orders: Vec<Process>,
    names_given: usize,
    /// Those that have launched a bad kernel.
    guilty: BTreeSet<String>,
}

impl Chaos {
    fn add_tenant(&mut self) {
        let steps = "pid memory thread:cue=illegal neighbour";
        self.names_given += 1;
        let name = format!("tenant{}", self.names_given);
        let process = loop {
            let cell = ["", "", "--cell a", "--cell b"][self.random.usize(..4)];
            let process =
                self.host.run(&format!("--name {name} --start-timeout 10m {cell}"), steps);
            if process.try_expect_stdout("progress").is_some() {
                break process;
            }
            assert!(!process.is_running(), "a newcomer neither got in nor left");
            assert!(process.stderr().contains("which is the most"), "a newcomer failed");
            self.leave(0, Signal::SIGTERM);
        };
        let client = process.expect_number("pid ");
        let said = process.stdout();
        let free = said.split("free=").nth(1).and_then(|rest| rest.split(' ').next());
        assert!(free.unwrap().parse::<u32>().unwrap() <= 2048, "it got past the limit");
        self.host.await_cover(client);
        let card = self.host.card();
        let id = &clients(&card).find(|it| it["pid"] == client).unwrap()["server"];
        let is_its = |it: &&Value| it["id"] == *id && it["server_pid"].is_number();
        let card = self.host.card_once("its server is listed", |it| {
            list(&it["servers"]).iter().any(|it| is_its(&it))
        });
        let server = list(&card["servers"]).iter().find(is_its).unwrap().clone();
        self.tenants.push(Tenant { name, process, client, server });
    }

    fn leave(&mut self, which: usize, blow: Signal) {
        let tenant = self.tenants.remove(which);
        signal(if blow == Signal::SIGKILL { tenant.client } else { tenant.process.pid() }, blow);
        tenant.process.wait();
    }

    /// The tenants of this server are expected to go.
    fn lose(&mut self, server: &Value) {
        let lost = self.tenants.extract_if(.., |tenant| tenant.server["id"] == server["id"]);
        lost.for_each(|tenant| assert_ne!(tenant.process.wait(), 0));
    }

    /// Its hold ends before its kernel does, which faults the server that it found.
    fn die_in_a_long_kernel(&mut self) {
        let doomed = self.host.run("--name doomed --start-timeout 10m", "pid stand=2x50000");
        let client = doomed.expect_number("pid ");
        doomed.expect_stdout("standing");
        self.host.await_cover(client);
        let card = self.host.card();
        let id = &clients(&card).find(|it| it["pid"] == client).unwrap()["server"];
        signal(client, Signal::SIGKILL);
        doomed.wait();
        self.lose(&json!({"id": id}));
        self.host.card_once("its hold is over", |card| card["holds"] == 0);
    }

    fn meet_orders(&mut self, blow: Signal) {
        self.host.order("tenant isolate loner");
        self.host.order("gpu cordon 0");
        self.host.daemon.signal(blow);
        let loner = self.host.run("--name loner --start-timeout 10m", "pid open idle");
        loner.expect("waiting for MPS");
        if blow == Signal::SIGKILL {
            self.host.restart(blow, OPTIONS);
        } else {
            self.host.daemon.signal(Signal::SIGCONT);
        }
        self.host.tenant_once("loner", |it| it["waiting"].to_string().contains("cordoned"));
        assert_eq!(loner.stdout(), "", "it got past the cordon");
        self.host.operate("gpu uncordon 0");
        if loner.try_expect_stdout("idle").is_some() {
            let card = self.host.card();
            let client = loner.expect_number("pid ");
            let id = &clients(&card).find(|it| it["pid"] == client).unwrap()["server"];
            let server = list(&card["servers"]).iter().find(|it| it["id"] == *id).unwrap();
            assert_eq!(server["cell"], "isolated:loner");
            loner.signal(Signal::SIGTERM);
        } else {
            assert!(loner.stderr().contains("which is the most"), "it failed");
        }
        loner.wait();
    }

    fn assert_no_innocent_is_named(&self) {
        for fault in list(&self.host.json("history")["faults"]) {
            let is_fair = |name: &str| name == "doomed" || self.guilty.contains(name);
            assert!(fault["culprit"].as_str().is_none_or(is_fair), "{fault}");
        }
    }

    fn strike(&mut self, blow: Blow) -> Blow {
        let which = self.random.usize(..self.tenants.len());
        let server = self.tenants[which].server.clone();
        let blow = match blow {
            // A stopped server can neither raise a fault nor be reaped.
            Blow::Fault | Blow::KillServer if self.stopped.contains(&server["id"]) => Blow::Replace,
            blow => blow,
        };
        match blow {
            Blow::Stop => self.leave(which, Signal::SIGTERM),
            Blow::Kill => self.leave(which, Signal::SIGKILL),
            Blow::Fault => {
                self.guilty.insert(self.tenants[which].name.clone());
                self.tenants[which].process.send("");
            }
            Blow::DieInALongKernel => self.die_in_a_long_kernel(),
            Blow::Script(text) => _ = self.host.script(text).wait(),
            Blow::TruncateLog => {
                let log = root(&self.host.gpu).join(format!("servers/{}.log", server["id"]));
                fs::write(log, "").unwrap();
                self.leave(which, Signal::SIGKILL);
            }
            Blow::LoseTheOtherCard => {
                let lost = self.host.gpu.directory().join("sim/lost-1");
                fs::remove_file(&lost).or_else(|_| fs::write(&lost, "")).unwrap();
            }
            Blow::OrdersAndThen(blow) => self.meet_orders(blow),
            Blow::KillControl => signal(pid(&server["control_pid"]), Signal::SIGKILL),
            Blow::KillServer => signal(pid(&server["server_pid"]), Signal::SIGKILL),
            Blow::Wedge(process) => {
                signal(pid(&server[process]), Signal::SIGSTOP);
                self.stopped.push(server["id"].clone());
            }
            Blow::Replace => self.orders.push(self.host.operator("gpu replace 0").start()),
        }
        if self.random.bool() {
            thread::sleep(Duration::from_millis(self.random.u64(..150)));
            self.host.restart(Signal::SIGKILL, OPTIONS);
        }
        if matches!(blow, Blow::Fault | Blow::KillControl | Blow::KillServer) {
            self.lose(&server);
        }
        blow
    }
}

#[test]
fn only_the_tenants_of_a_faulted_or_killed_server_lose_work_and_nothing_leaks() {
    needs_simulator!();
    let (kept, host) = Host::keeping(Gpu::setup().gpus(2), OPTIONS);
    let (seed, at_rest) = (setting("SEED", 1), Footprint::of(host.daemon.pid()).descriptors);
    let mut chaos = Chaos {
        tenants: Vec::new(),
        host,
        random: fastrand::Rng::with_seed(seed),
        stopped: Vec::new(),
        orders: Vec::new(),
        names_given: 0,
        guilty: BTreeSet::new(),
    };
    // Each blow comes once before any comes twice.
    let mut deck = Vec::new();
    for round in 0..setting("ROUNDS", BLOWS.len()) {
        if deck.is_empty() {
            deck.extend(BLOWS);
            chaos.random.shuffle(&mut deck);
        }
        while chaos.tenants.len() < TENANTS {
            chaos.add_tenant();
        }
        println!("seed {seed}, round {round}: {:?}", chaos.strike(deck.remove(0)));
        chaos.tenants.iter().for_each(|tenant| assert_computes(&tenant.process));
        chaos.assert_no_innocent_is_named();
    }
    while !chaos.tenants.is_empty() {
        chaos.leave(0, Signal::SIGTERM);
    }
    let Chaos { host, .. } = chaos;
    let _ = fs::remove_file(host.gpu.directory().join("sim/lost-1"));
    eventually("both cards are served", || host.json("ps")["gpus"][1]["state"] == "ready");
    host.await_servers(1);
    host.order("gpu evacuate all --timeout 10m");
    assert!(kept.pids().is_empty());
    eventually("no descriptor is left", || Footprint::of(host.daemon.pid()).descriptors <= at_rest);
    assert_eq!(fs::read_dir(root(&host.gpu).join("servers")).unwrap().count(), 0);
    assert!(!root(&host.gpu).join("0/control").exists());
}
