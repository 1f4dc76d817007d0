//! Priorities and shares. The simulator shows where tenants run and what they are given, and no speed.

use mps_shim_tests::{Gpu, Signal, needs_simulator};
use serde_json::{Value, json};

use super::operator::list;
use super::{Host, assert_computes};

#[test]
fn tenants_of_high_priority_share_a_server_that_a_batch_job_s_fault_does_not_reach() {
    needs_simulator!();
    let (_kept, mut host) = Host::keeping(Gpu::setup(), "");
    let services =
        ["one", "two"].map(|name| host.computing(&format!("--name {name} --priority HIGH")));
    assert_eq!(host.run("--priority low", "illegal idle").wait(), 75);
    services.iter().for_each(assert_computes);
    host.await_servers(2);
    host.restart(Signal::SIGKILL, "");
    for name in ["one", "two"] {
        host.tenant_once(name, |it| it["priority"] == "high" && it["cell"] == "priority:high");
    }
}

#[test]
fn where_high_priority_can_have_no_server_it_runs_with_the_others_and_warns() {
    needs_simulator!();
    let host = Host::start(Gpu::setup(), "");
    let _neighbour = host.worker("0");
    host.set("compute-mode", "Exclusive_Process");
    let service =
        host.run_script("--name web --priority high", "mps-shim doctor; tenant neighbour");
    assert!(service.expect_stdout("priority").starts_with("warn"));
    assert_computes(&service);
    assert!(service.stderr().contains("runs on the same MPS server as the others"));
    assert_eq!(host.tenant_once("web", |_| true)["priority"], "normal");
}

#[test]
fn high_priority_in_a_named_cell_warns() {
    needs_simulator!();
    let host = Host::start(Gpu::setup(), "");
    let service = host.computing("--priority high --cell team");
    assert!(service.stderr().contains("--cell puts it on the server of the cell"));
}

#[test]
fn a_share_holds_whatever_a_script_sets_and_shares_may_exceed_the_gpu() {
    needs_simulator!();
    let host = Host::start(Gpu::setup(), "--listen 127.0.0.1:0");
    let variable = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE";
    let _tenants = [
        (format!("unset {variable};"), 66),
        (format!("{variable}=100"), 66),
        (format!("{variable}=10"), 12),
    ]
    .map(|(script, expected)| {
        let script =
            format!("echo priority=$CUDA_MPS_CLIENT_PRIORITY; {script} tenant memory idle");
        let tenant = host.run_script("--name job --gpu-share 50% --priority low", &script);
        tenant.expect_stdout("priority=1");
        assert!(tenant.expect_stdout("memory").ends_with(&format!("={expected}")), "{script}");
        tenant
    });
    let card = host.card_once("each has a wait", |it| {
        list(&it["tenants"]).iter().all(|it| it["wait_seconds"].is_number())
    });
    assert_eq!(card["share_percent"], 150.0);
    assert!(host.order("ps").contains("shares: 150% in all"));
    assert!(host.get("/metrics").contains(r#"tenant="job",priority="low"} "#));
    for wrong in ["0.5", "0", "101", "half"] {
        assert_eq!(host.run(&format!("--gpu-share {wrong}"), "open").wait(), 125);
    }
}

#[test]
fn doctor_reports_the_share_that_is_in_force() {
    needs_simulator!();
    let host = Host::start(Gpu::setup(), "--default-gpu-memory 4G");
    let done = host.run_script("--priority high --gpu-share 25", "mps-shim doctor --json").finish();
    let report: Value = serde_json::from_str(&done.stdout).unwrap();
    let found = |id: &str| {
        let check = list(&report["checks"]).iter().find(|it| it["id"] == id).unwrap();
        assert_eq!(check["status"], json!("pass"), "{check}");
        check["detail"].as_str().unwrap().to_owned()
    };
    assert!(found("budget").starts_with("4096 MiB for all processes together, reserved"));
    assert!(found("priority").starts_with("high"));
    assert_eq!(found("share"), "25%; a process gets 32 multiprocessors");
}
