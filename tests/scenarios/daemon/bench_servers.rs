//! Succession, cells, upgrades and evacuation, with idle tenants that run one kernel on cue.
//!
//! `beside_computing_tenants` is for after those have passed. No server is ended under its tenants.

use std::time::{Duration, Instant};

use mps_shim_tests::{
    Gpu, Process, Signal, Spawn, Targets, check_kernel_log, harmless, publish, signal,
};

use super::Host;
use super::operator::{clients, pid};

const KERNEL: &str = "queue=1x1 sync";
const PROMISED: Duration = Duration::from_secs(2);

/// With no heartbeat, it has work on the GPU only while [`assert_lives`] runs.
fn idle(host: &Host, options: &str) -> Process {
    let steps = format!("open {}wait", format!("wait {KERNEL} ").repeat(4));
    let tenant = host.run(&format!("--heartbeat-interval off {options}"), &steps);
    tenant.expect_stdout("waiting");
    tenant
}

fn idlers(host: &Host) -> [Process; 2] {
    [idle(host, "--name first"), idle(host, "--name second")]
}

fn assert_lives(tenant: &Process) {
    tenant.send("");
    tenant.expect_stdout("synchronized");
    check_kernel_log();
}

/// Returns when it has run a kernel under MPS.
fn newcomer(host: &Host) -> Instant {
    let tenant = host.run("--start-timeout 60s", &format!("init {KERNEL}"));
    assert!(tenant.expect_stdout("initialized").contains("mps=true"));
    tenant.expect_stdout("synchronized");
    (Instant::now(), tenant.wait()).0
}

fn dismiss(tenants: impl IntoIterator<Item = Process>) {
    tenants.into_iter().for_each(|tenant| assert_eq!(tenant.finish().status, 0));
}

#[test]
#[ignore = "measures"]
fn idle_gpu_replace() {
    harmless();
    let (host, mut targets) = (Host::start(Gpu::setup(), "--gpu 0"), Targets::default());
    for _ in 0..3 {
        let (old, began) = (idlers(&host), Instant::now());
        host.order("gpu replace 0");
        let (replaced, computed) = (began.elapsed(), newcomer(&host) - began);
        old.iter().for_each(assert_lives);
        dismiss(old);
        host.await_servers(1);
        let figure = format!(
            "gpu replace returned after {replaced:.2?}, and a newcomer computed after {computed:.2?}; old contexts live"
        );
        targets.judge(computed < PROMISED, figure);
    }
    drop(host);
    targets.assert_met();
}

#[test]
#[ignore = "measures"]
fn idle_stopped_control_daemon() {
    harmless();
    let (host, mut targets) = (Host::start(Gpu::setup(), "--gpu 0"), Targets::default());
    let (old, first) = (idlers(&host), host.control_pid());
    signal(first, Signal::SIGSTOP);
    let stopped = Instant::now();
    let (known, computed) = std::thread::scope(|scope| {
        let waiting = scope.spawn(|| newcomer(&host));
        host.daemon.expect("is wedged");
        (Instant::now(), waiting.join().unwrap())
    });
    old.iter().for_each(assert_lives);
    dismiss(old);
    host.await_servers(1);
    let (until_known, then) = (known - stopped, computed - known);
    let figure = format!(
        "a stopped control daemon was known after {until_known:.2?}, and a waiting tenant computed {then:.2?} later; old contexts live"
    );
    targets.judge(then < PROMISED, figure);
    drop(host);
    targets.assert_met();
}

#[test]
#[ignore = "measures"]
fn idle_restart() {
    harmless();
    let (kept, mut host) = Host::keeping(Gpu::setup(), "--gpu 0");
    let (tenants, first) = (idlers(&host), host.control_pid());
    for blow in [Signal::SIGTERM, Signal::SIGKILL] {
        let began = Instant::now();
        host.restart(blow, "--gpu 0");
        host.card_once("both are covered", |it| {
            clients(it).filter(|it| it["covered"] == true).count() == 2
        });
        let covered = began.elapsed();
        host.tenant_once("first", |it| it["shim"] == true);
        let registered = began.elapsed();
        tenants.iter().for_each(assert_lives);
        newcomer(&host);
        assert_eq!(host.control_pid(), first);
        publish(format_args!(
            "{blow} and a new daemon: covered again after {covered:.2?}, registered after {registered:.2?}; contexts live"
        ));
    }
    dismiss(tenants);
    host.order("gpu evacuate 0 --timeout 30s");
    assert!(kept.pids().is_empty());
}

#[test]
#[ignore = "measures"]
fn idle_evacuation() {
    harmless();
    let host = Host::start(Gpu::setup(), "--gpu 0");
    let (tenants, began) = ([idle(&host, ""), idle(&host, "--cell own")], Instant::now());
    host.order("gpu evacuate 0");
    let took = began.elapsed();
    assert_eq!(tenants.map(|tenant| tenant.wait()), [143; 2]);
    let users = ["--query-compute-apps=pid", "--format=csv,noheader", "-i", "0"];
    assert_eq!(host.gpu.command("nvidia-smi").args(users).finish().stdout, "");
    let began = Instant::now();
    host.order("gpu uncordon 0");
    let back = newcomer(&host) - began;
    publish(format_args!(
        "evacuated in {took:.2?}, with no process left; a newcomer computed {back:.2?} after uncordon"
    ));
}

#[test]
#[ignore = "measures"]
fn idle_killed_cell() {
    harmless();
    let host = Host::start(Gpu::setup(), "--gpu 0");
    let (others, began) = (idlers(&host), Instant::now());
    let in_cell = idle(&host, "--cell doomed");
    let started = began.elapsed();
    let server = |card: &serde_json::Value| card["servers"][1]["server_pid"].clone();
    let card = host.card_once("the cell's server is listed", |card| server(card).is_number());
    assert_eq!(card["servers"][1]["cell"], "doomed");
    signal(pid(&server(&card)), Signal::SIGKILL);
    in_cell.expect("no tenant faulted the GPU");
    others.iter().for_each(assert_lives);
    in_cell.signal(Signal::SIGTERM);
    in_cell.wait();
    assert_lives(&idle(&host, "--cell doomed"));
    others.iter().for_each(assert_lives);
    dismiss(others);
    publish(format_args!(
        "a cell's first tenant had a context after {started:.2?}; its server was killed, and the others' contexts live"
    ));
}

/// Each tenant's kernels a second, and the longest pause of any in microseconds.
fn measure(tenants: &[&Process], meanwhile: impl FnOnce()) -> (Vec<i32>, i32) {
    tenants.iter().for_each(|tenant| tenant.send(""));
    tenants.iter().for_each(|tenant| drop(tenant.expect_stdout("timing")));
    meanwhile();
    let rates = tenants.iter().map(|tenant| tenant.expect_number("rate ")).collect();
    check_kernel_log();
    (rates, tenants.iter().map(|tenant| tenant.expect_number("pause ")).max().unwrap_or(0))
}

#[test]
#[ignore = "measures"]
fn beside_computing_tenants() {
    harmless();
    let host = Host::start(Gpu::setup(), "--gpu 0");
    let start = |windows| {
        let tenant = host.run("", &format!("open {}", "cue=time-pauses=3000 ".repeat(windows)));
        tenant.expect_stdout("waiting");
        tenant
    };
    let report = |what: &str, (rates, pause): (Vec<i32>, i32)| {
        publish(format_args!(
            "{what}: 100 us kernels a second {rates:?}, longest pause {:.1} ms",
            f64::from(pause) / 1e3
        ));
    };
    let [one, two, three, four] = [3, 3, 1, 1].map(start);
    report("four on one server", measure(&[&one, &two, &three, &four], || {}));
    dismiss([three, four]);
    report("two during gpu replace", measure(&[&one, &two], || drop(host.order("gpu replace 0"))));
    let [three, four] = [1, 1].map(start);
    assert!(host.card()["split_seconds"].is_number());
    report("split two and two", measure(&[&one, &two, &three, &four], || {}));
    dismiss([one, two, three, four]);
    host.await_servers(1);
}
