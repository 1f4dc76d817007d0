//! Everything goes wrong at random, and only those who share a fate with it may suffer.
//!
//! `MPS_SHIM_TEST_SEED` and `MPS_SHIM_TEST_ROUNDS` choose another run, or a longer one.

use std::time::Duration;
use std::{fs, thread};

use mps_shim_tests::{
    Footprint, Gpu, Process, Signal, Spawn, eventually, needs_simulator, setting, signal,
};
use serde_json::Value;

use super::operator::{clients, list, pid};
use super::{Host, assert_computes, root};

const OPTIONS: &str = "--check-interval 200ms --check-timeout 1s --hold 1s --cell-timeout 1s";
const TENANTS: usize = 6;
const BLOWS: [Blow; 8] = [
    Blow::Stop,
    Blow::Kill,
    Blow::Fault,
    Blow::KillControl,
    Blow::KillServer,
    Blow::Wedge("control_pid"),
    Blow::Wedge("server_pid"),
    Blow::Replace,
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
}

struct Tenant {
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
}

impl Chaos {
    fn add_tenant(&mut self) {
        let steps = "pid open thread:cue=illegal neighbour";
        let process = loop {
            let options = ["", "", "--cell a", "--cell b"][self.random.usize(..4)];
            let process = self.host.run(&format!("--start-timeout 10m {options}"), steps);
            if process.try_expect_stdout("progress").is_some() {
                break process;
            }
            assert!(!process.is_running(), "a newcomer neither got in nor left");
            assert!(process.stderr().contains("which is the most"), "a newcomer failed");
            self.leave(0, Signal::SIGTERM);
        };
        let client = process.expect_number("pid ");
        self.host.await_cover(client);
        let card = self.host.card();
        let id = &clients(&card).find(|it| it["pid"] == client).unwrap()["server"];
        let is_its = |it: &&Value| it["id"] == *id && it["server_pid"].is_number();
        let card = self.host.card_once("its server is listed", |it| {
            list(&it["servers"]).iter().any(|it| is_its(&it))
        });
        let server = list(&card["servers"]).iter().find(is_its).unwrap().clone();
        self.tenants.push(Tenant { process, client, server });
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

    fn strike(&mut self) -> Blow {
        let which = self.random.usize(..self.tenants.len());
        let server = self.tenants[which].server.clone();
        let blow = match BLOWS[self.random.usize(..BLOWS.len())] {
            // A stopped server can neither raise a fault nor be reaped.
            Blow::Fault | Blow::KillServer if self.stopped.contains(&server["id"]) => Blow::Replace,
            blow => blow,
        };
        match blow {
            Blow::Stop => self.leave(which, Signal::SIGTERM),
            Blow::Kill => self.leave(which, Signal::SIGKILL),
            Blow::Fault => self.tenants[which].process.send(""),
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
    let (kept, host) = Host::keeping(Gpu::setup(), OPTIONS);
    let (seed, at_rest) = (setting("SEED", 1), Footprint::of(host.daemon.pid()).descriptors);
    let mut chaos = Chaos {
        tenants: Vec::new(),
        host,
        random: fastrand::Rng::with_seed(seed),
        stopped: Vec::new(),
        orders: Vec::new(),
    };
    for round in 0..setting("ROUNDS", 12) {
        while chaos.tenants.len() < TENANTS {
            chaos.add_tenant();
        }
        println!("seed {seed}, round {round}: {:?}", chaos.strike());
        chaos.tenants.iter().for_each(|tenant| assert_computes(&tenant.process));
    }
    while !chaos.tenants.is_empty() {
        chaos.leave(0, Signal::SIGTERM);
    }
    let Chaos { host, .. } = chaos;
    host.await_servers(1);
    host.order("gpu evacuate 0 --timeout 10m");
    assert!(kept.pids().is_empty());
    eventually("no descriptor is left", || Footprint::of(host.daemon.pid()).descriptors <= at_rest);
    let count = |name| fs::read_dir(root(&host.gpu).join(name)).unwrap().count();
    assert_eq!((count("0"), count("servers")), (2, 0), "only the socket and the orders are left");
}
