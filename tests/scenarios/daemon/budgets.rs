//! Memory budgets and their queue, on a simulated card of 80 GiB.

use mps_shim_tests::{Gpu, Process, Signal, Spawn, eventually, needs_simulator, signal, stage};
use serde_json::Value;

use super::operator::list;
use super::{Host, assert_computes};
use crate::last_release::last_release;

const GIB: u64 = 1 << 30;

impl Host {
    /// A tenant whose workload is a script.
    pub fn run_script(&self, options: &str, script: &str) -> Process {
        let mut shim = self.gpu.shim(&format!("run --mps require {options} -- sh -c"));
        shim.arg(script);
        self.attach("0", shim)
    }

    #[track_caller]
    fn await_queue(&self, names: &[&str]) -> Value {
        self.card_once("the queue is as expected", |card| {
            list(&card["waiting"]).iter().map(|it| &it["name"]).eq(names)
        })
    }

    fn enqueue(&self, name: &str, budget: &str) -> Process {
        let tenant = self.run(&format!("--name {name} --gpu-memory {budget}"), "init neighbour");
        tenant.expect("waits for its budget");
        tenant
    }
}

#[test]
fn each_process_is_capped_whatever_its_script_sets_and_a_lower_limit_stays() {
    needs_simulator!();
    let host = Host::start(Gpu::setup().gpus(2), "--gpu 0,1");
    let limit = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT";
    for (script, cap) in [
        (String::new(), 8192),
        (format!("unset {limit};"), 8192),
        (format!("{limit}=0=70G,1=70G"), 8192),
        (format!("{limit}=nonsense"), 8192),
        (format!("{limit}=0=2G"), 2048),
        ("CUDA_VISIBLE_DEVICES=1".into(), 8192),
    ] {
        let tenant = host.run_script(
            "--gpu-memory 8G",
            &format!("{script} tenant open=all memory allocate={cap}"),
        );
        let free = tenant.expect_number("memory free=");
        assert!((cap - 600..cap).contains(&free), "{script}: {free}");
        assert_eq!(tenant.wait(), 3, "{script}");
    }
}

#[test]
fn a_budget_that_cannot_work_is_refused_at_once_with_the_remedy() {
    needs_simulator!();
    let host = Host::start(Gpu::setup(), "");
    for (budget, status, remedy) in [
        ("100M", 78, "the least that works is 640M"),
        ("80G", 78, "can never fit"),
        ("8", 125, "with its unit"),
    ] {
        let refused = host.run(&format!("--gpu-memory {budget}"), "open").finish();
        assert!(refused.status == status && refused.stderr.contains(remedy), "{refused:?}");
    }
    for budget in ["640M", " 1.5 GiB ", "78g", ""] {
        let mut run = host.gpu.shim("run --mps require -- tenant open");
        run.env("MPS_SHIM_GPU_MEMORY", budget);
        assert_eq!(host.attach("0", run).wait(), 0, "{budget}");
    }
}

#[test]
fn those_that_do_not_fit_start_in_order_and_those_with_no_budget_do_not_wait() {
    needs_simulator!();
    let host = Host::start(Gpu::setup(), "--listen 127.0.0.1:0");
    let first = host.computing("--name first --gpu-memory 50G");
    let [second, leaver, small] = [("second", "50G"), ("leaver", "50G"), ("small", "1G")]
        .map(|(name, budget)| host.enqueue(name, budget));
    let card = host.await_queue(&["second", "leaver", "small"]);
    assert_eq!(card["memory_reserved_bytes"], 50 * GIB);
    let (table, metrics) = (host.order("ps"), host.get("/metrics"));
    assert!(table.contains("51200 MiB reserved") && table.contains("behind tenants"), "{table}");
    assert!(
        metrics
            .lines()
            .any(|it| it.starts_with("mps_shim_daemon_waiting_tenants") && it.ends_with(" 3"))
    );
    let _unasking = host.computing("--name unasking");

    leaver.signal(Signal::SIGTERM);
    assert_eq!(leaver.wait(), 143);
    host.await_queue(&["second", "small"]);
    first.signal(Signal::SIGTERM);
    [&second, &small].into_iter().for_each(assert_computes);
    assert_eq!(host.await_queue(&[])["memory_reserved_bytes"], 51 * GIB);
}

#[test]
fn what_tenants_with_no_budget_use_is_not_promised() {
    needs_simulator!();
    let host = Host::start(Gpu::setup(), "");
    let bare = host.attach("0", host.gpu.tenant("allocate=60000 idle"));
    bare.expect("allocated");
    host.card_once("it shows", |card| card["memory_used_bytes"].as_u64() > Some(50 * GIB));
    let waiting = host.enqueue("waiting", "30G");
    drop(bare);
    assert_computes(&waiting);
}

#[test]
fn a_killed_daemon_s_promises_and_queue_bind_the_next() {
    needs_simulator!();
    let (_kept, mut host) = Host::keeping(Gpu::setup(), "");
    let first = host.run("--name first --gpu-memory 50G", "idle");
    first.expect_stdout("idle");
    let [second, third] = ["second", "third"].map(|name| host.enqueue(name, "50G"));
    // It has no client to be found by, and cannot register again.
    first.signal(Signal::SIGSTOP);
    host.daemon.signal(Signal::SIGKILL);
    host.daemon.wait();
    let late = host.run("--name late --gpu-memory 1G", "init neighbour");
    late.expect("only the daemon can reserve");
    host.start_again("");
    assert_eq!(host.await_queue(&["second", "third", "late"])["memory_reserved_bytes"], 50 * GIB);

    let workload = first.child();
    first.signal(Signal::SIGKILL);
    signal(workload, Signal::SIGKILL);
    assert_computes(&second);
    host.await_queue(&["third", "late"]);
    drop(third);
    assert_computes(&late);
}

#[test]
fn a_tenant_that_stays_over_is_warned_and_stopped_safely_with_78() {
    needs_simulator!();
    let host = Host::start(Gpu::setup(), "--hold 0");
    let neighbour = host.worker("0");
    let workers = "for i in 1 2 3; do tenant allocate=2500 stand=20x10 & done; wait";
    let tenant = host.run_script("--gpu-memory 7G", workers);
    assert_eq!(tenant.wait(), 78);
    let log = tenant.stderr();
    let (warning, verdict) = (
        log.find("WARN: the tenant uses"),
        log.find("ERROR: the tenant uses 9042 MiB of GPU memory, over its budget of 7168 MiB: pid"),
    );
    assert!(warning.is_some() && warning < verdict, "{log}");
    assert_eq!(log.matches(r#"how="drained""#).count(), 3, "{log}");
    assert_computes(&neighbour);
}

#[test]
fn under_on_fault_clients_only_the_largest_client_goes() {
    needs_simulator!();
    let host = Host::start(Gpu::setup(), "--hold 0");
    let workers = "tenant allocate=1000 neighbour & tenant allocate=3000 stand=20x10; echo ended with $?; wait";
    let tenant = host.run_script("--name notebooks --gpu-memory 4G --on-fault clients", workers);
    tenant.expect_stdout("ended with 137");
    assert_computes(&tenant);
    let listed = host.tenant_once("notebooks", |it| list(&it["clients"]).len() == 1);
    assert_eq!(listed["peak_memory_bytes"], 5028u64 << 20);
    eventually("its drain is logged", || tenant.stderr().contains(r#"how="drained""#));
}

#[test]
fn the_daemon_s_default_budget_binds_a_tenant_that_names_none_even_with_an_old_shim() {
    needs_simulator!();
    let host = Host::start(Gpu::setup(), "--default-gpu-memory 2G");
    let capped = host.run("--name capped", "memory idle");
    assert!(capped.expect_number("memory free=") < 2048);
    assert_eq!(host.tenant_once("capped", |_| true)["budget_bytes"], 2 * GIB);
    assert!(host.run("--gpu-memory 8G", "memory").expect_number("memory free=") > 7000);

    let Some(last) = last_release() else { return };
    let mut old = host.gpu.command(last.join("mps-shim"));
    old.args("run --mps require -- tenant allocate=4000 idle".split(' '));
    let old = host.attach("0", old);
    assert!(old.wait() == 143 && old.stderr().contains("over its budget of 2048 MiB"));
}

#[test]
fn frameworks_get_a_fraction_that_fits_unless_their_user_has_set_one() {
    needs_simulator!();
    let host = Host::start(Gpu::setup(), "");
    let script = "echo $MPS_SHIM_GPU_MEMORY_FRACTION/$XLA_PYTHON_CLIENT_MEM_FRACTION";
    for (budget, own, expected) in
        [("8G", "", "0.0843/0.0843"), ("8G", "0.05", "0.0843/"), ("", "", "/")]
    {
        let mut run = host.gpu.command(stage().shim());
        run.args(["run", "--", "sh", "-c", script])
            .env("MPS_SHIM_GPU_MEMORY", budget)
            .env("XLA_CLIENT_MEM_FRACTION", own);
        assert_eq!(host.attach("0", run).finish().stdout.trim(), expected);
    }
}

#[test]
fn under_another_control_daemon_only_the_cap_applies_and_the_shim_says_so() {
    needs_simulator!();
    let gpu = Gpu::start();
    let done = gpu.shim("run --gpu-memory 2G --priority high -- tenant memory").finish();
    // The agent's heartbeat takes a few MiB, and may or may not have begun.
    assert!(["free=152", "free=153"].iter().any(|it| done.stdout.contains(it)), "{done:?}");
    assert!(
        done.stderr.contains("only a cap on each process")
            && done.stderr.contains("same MPS server")
    );
}
