//! Distributed jobs under the daemon: their evacuation, and the hold on a stuck rank's memory.

use std::path::Path;

use mps_shim_tests::{
    Gpu, Neighbours, Process, Signal, eventually, in_pid_namespace, is_alive, name, needs_root,
    needs_simulator, signal, stage,
};
use serde_json::Value;

use super::operator::{clients, list};
use super::{Host, assert_computes};
use crate::last_release::last_release;
use crate::ranks::job::{Job, Launch, count_departures};
use crate::ranks::{CONTROL_TRIES, HASTY, PATIENT};

/// So short that any harm from an ordinary hold's end comes within the scenario.
const BRIEF_HOLD: &str = "--hold 300ms";

impl Host {
    /// Returns once the daemon covers all of its ranks, with their pids.
    fn start_job(&self, job: &Job, shim: &Path, options: &str) -> (Process, Vec<i32>) {
        let options = format!("--name trainer {options}");
        let tenant = self.attach("0", job.command(&self.gpu, shim, &options, Launch::Launcher));
        let pids = job.await_meeting(&tenant);
        pids.iter().for_each(|&pid| self.await_cover(pid));
        (tenant, pids)
    }

    /// Kills a rank, stops the tenant, and returns once its shim has gone.
    fn stop_after_a_crash(&self, job: &Job, shim: &Path, options: &str) -> Process {
        let (tenant, _) = self.start_job(job, shim, &format!("{HASTY} {options}"));
        job.crash_a_rank(&tenant);
        tenant.signal(Signal::SIGTERM);
        tenant.wait();
        tenant
    }

    fn leave_a_rank_stuck(&self, options: &str) {
        self.stop_after_a_crash(&Job::new(&self.gpu, 2), &stage().shim(), options);
        self.await_stuck(1);
    }

    #[track_caller]
    fn await_stuck(&self, count: usize) -> Value {
        self.card_once("so many are stuck", |card| {
            list(&card["stuck"]).len() == count && card["holds"] == count
        })
    }

    fn departures(&self, how: &str) -> usize {
        list(&self.json("history")["departures"]).iter().filter(|it| it["how"] == how).count()
    }

    fn keepers(&self) -> Vec<i32> {
        let children = mps_shim_tests::children(self.daemon.pid());
        children.into_iter().filter(|&child| name(child) == "mps-shim-keeper").collect()
    }
}

#[test]
fn an_evacuation_stops_ranks_together() {
    needs_simulator!();
    for (gpus, group) in [(1, "0"), (2, "0,1")] {
        let host = Host::start(Gpu::setup().gpus(gpus), &format!("--gpu {group} {BRIEF_HOLD}"));
        let are_all_drained = |ranks, shim: &Path, options| {
            let mut job = Job::new(&host.gpu, ranks);
            job.gpus = gpus;
            let (tenant, _) = host.start_job(&job, shim, options);
            host.order("gpu evacuate 0 --timeout 10m");
            tenant.wait();
            host.order("gpu uncordon 0");
            count_departures(&tenant, "drained") == ranks
        };
        for ranks in [2, 5, 8] {
            assert!(are_all_drained(ranks, &stage().shim(), PATIENT));
        }
        assert!(host.departures("drained") == 15 && host.faults(0).is_empty());
        let Some(last) = last_release().map(|it| it.join("mps-shim")) else { continue };
        assert!((0..CONTROL_TRIES).any(|_| !are_all_drained(4, &last, HASTY)), "the control");
    }
}

#[test]
fn the_peers_of_a_killed_rank_are_held_until_their_server_is_empty() {
    needs_simulator!();
    for (gpus, group, ranks) in [(1, "0", 2), (2, "0,1", 8)] {
        let options = format!("--gpu {group} {BRIEF_HOLD} --listen 127.0.0.1:0");
        let host = Host::start(Gpu::setup().gpus(gpus), &options);
        let (neighbour, server) = (host.worker("0"), host.server_pid());
        let mut job = Job::new(&host.gpu, ranks);
        job.gpus = gpus;
        let tenant = host.stop_after_a_crash(&job, &stage().shim(), "");
        let log = tenant.stderr();
        assert_eq!(count_departures(&tenant, "stuck"), ranks - 1, "{log}");
        assert!(log.contains("daemon holds its memory") && !log.contains("unsafe"), "{log}");
        eventually("the history has them", || host.departures("stuck") == ranks - 1);
        host.card_once("only they are held", |card| card["holds"] == ranks - 1);
        let cards = host.json("ps")["gpus"].clone();
        let stuck: Vec<_> = list(&cards).iter().flat_map(|card| list(&card["stuck"])).collect();
        assert!(stuck.len() == ranks - 1 && stuck.iter().all(|it| it["tenant"] == "trainer"));
        let (table, metrics) = (host.order("ps"), host.get("/metrics"));
        for words in ["STUCK", "mps-shim gpu replace 0", "mps-shim gpu evacuate 0"] {
            assert!(table.contains(words), "{table}");
        }
        let samples =
            metrics.lines().filter(|line| line.starts_with("mps_shim_daemon_stuck_clients"));
        let count = |line: &str| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap();
        assert_eq!(samples.map(count).sum::<usize>(), ranks - 1, "{metrics}");
        assert_computes(&neighbour);
        assert_eq!(host.server_pid(), server);

        drop(neighbour);
        host.await_stuck(0);
        eventually("no keeper is left", || host.keepers().is_empty());
        assert!(!is_alive(server) && host.faults(0).is_empty());
        assert_computes(&host.worker("0"));
    }
}

#[test]
fn without_the_hold_the_peers_of_a_killed_rank_hurt_their_neighbours() {
    needs_simulator!();
    let last = last_release().map(|it| (it.join("mps-shim"), ""));
    for (shim, options) in [(stage().shim(), "--stuck-hold 1s")].into_iter().chain(last) {
        let host = Host::start(Gpu::setup(), &format!("{BRIEF_HOLD} {options}"));
        let neighbours = Neighbours(vec![host.worker("0")]);
        host.stop_after_a_crash(&Job::new(&host.gpu, 2), &shim, "");
        host.faults(1);
        neighbours.assert_hurt();
    }
}

#[test]
fn ranks_that_their_launcher_ends_after_a_crash_are_held() {
    needs_simulator!();
    let host = Host::start(Gpu::setup(), BRIEF_HOLD);
    let (neighbour, job) = (host.worker("0"), Job::new(&host.gpu, 3));
    let (tenant, pids) = host.start_job(&job, &stage().shim(), HASTY);
    job.crash_a_rank(&tenant);
    for rank in pids.into_iter().filter(|&pid| is_alive(pid)) {
        eventually("the rank catches SIGTERM", || catches_sigterm(rank));
        signal(rank, Signal::SIGTERM);
    }
    tenant.wait();
    host.await_stuck(2);
    assert_computes(&neighbour);
}

fn catches_sigterm(pid: i32) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
    u64::from_str_radix(mask.trim(), 16).unwrap() & 1 << (Signal::SIGTERM as u32 - 1) != 0
}

#[test]
fn a_stuck_rank_is_held_when_its_container_is_killed_during_the_stop() {
    needs_simulator!();
    needs_root!();
    let host = Host::start(Gpu::setup(), BRIEF_HOLD);
    let (neighbour, job) = (host.worker("0"), Job::new(&host.gpu, 2));
    let options = "--name trainer --stop-timeout 10m --drain-timeout 2s";
    let run = job.command(&host.gpu, &stage().shim(), options, Launch::ParentDies);
    let container = host.attach("0", in_pid_namespace(&run));
    job.await_meeting(&container);
    host.card_once("both are covered", |it| {
        clients(it).filter(|it| it["covered"] == true).count() == 3
    });
    job.crash_a_rank(&container);
    signal(container.child(), Signal::SIGTERM);
    container.expect("still waiting for its GPU work");
    signal(container.child(), Signal::SIGKILL);
    host.await_stuck(1);
    assert_computes(&neighbour);
}

#[test]
fn a_replacement_gives_the_memory_back_once_the_old_server_s_tenants_have_left() {
    needs_simulator!();
    for cell in ["", "--cell own"] {
        let host = Host::start(Gpu::setup(), BRIEF_HOLD);
        let old = host.computing(&format!("--name old {cell}"));
        host.leave_a_rank_stuck(cell);
        let servers = list(&host.card()["servers"]).len();
        host.order("gpu replace 0");
        host.await_servers(servers + 1);
        let new = host.computing(&format!("--name new {cell}"));
        assert_computes(&old);
        host.await_stuck(1);
        old.signal(Signal::SIGTERM);
        host.await_stuck(0);
        assert_computes(&new);
        assert!(host.faults(0).is_empty());
    }
}

#[test]
fn an_evacuation_gives_the_memory_back() {
    needs_simulator!();
    let host = Host::start(Gpu::setup(), BRIEF_HOLD);
    let neighbour = host.computing("--name neighbour");
    host.leave_a_rank_stuck("");
    let keepers = host.keepers();
    host.order("gpu evacuate 0 --timeout 10m");
    assert!(keepers.len() == 1 && !is_alive(keepers[0]) && host.descriptors_held() == 0);
    assert!(neighbour.wait() == 143 && host.faults(0).is_empty());
}

#[test]
fn the_hold_outlasts_its_daemon() {
    needs_simulator!();
    let (_kept, mut host) = Host::keeping(Gpu::setup(), BRIEF_HOLD);
    let neighbour = host.worker("0");
    host.leave_a_rank_stuck("");
    let keeper = host.keepers()[0];
    for blow in [Signal::SIGTERM, Signal::SIGKILL] {
        host.restart(blow, BRIEF_HOLD);
        assert_eq!(host.await_stuck(1)["stuck"][0]["tenant"], "trainer");
        assert_computes(&neighbour);
    }
    drop(neighbour);
    host.await_stuck(0);
    eventually("the keeper has gone", || !is_alive(keeper));
    assert!(host.faults(0).is_empty());
}

#[test]
fn with_no_daemon_left_the_keeper_ends_when_its_server_has() {
    needs_simulator!();
    let (kept, host) = Host::keeping(Gpu::setup(), BRIEF_HOLD);
    let neighbour = host.worker("0");
    host.leave_a_rank_stuck("");
    let keeper = host.keepers()[0];
    host.daemon.signal(Signal::SIGKILL);
    host.daemon.wait();
    assert_computes(&neighbour);
    drop((neighbour, kept));
    eventually("the keeper has gone", || !is_alive(keeper));
}
