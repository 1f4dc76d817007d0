//! Whose fault it was, and what becomes of a tenant that keeps faulting.

use mps_shim_tests::{Gpu, Process, Signal, eventually, needs_simulator, signal};
use serde_json::json;

use super::{Host, assert_computes};

/// It faults once the daemon knows it, and leaves.
fn fault_as(host: &Host, name: &str) -> Process {
    let culprit = host.run(&format!("--name {name}"), "open pid cue=illegal idle");
    host.await_cover(culprit.expect_number("pid "));
    culprit.send("");
    assert_eq!(culprit.wait(), 75);
    culprit
}

#[test]
fn a_bad_kernel_s_tenant_is_named_to_its_victims_and_in_history_and_metrics() {
    let host = Host::start(Gpu::setup(), "--gpu 0 --listen 127.0.0.1:0");
    let victim = host.computing("--name victim --on-fault restart");
    fault_as(&host, "culprit");
    assert!(victim.expect("another tenant caused the fault").contains("culprit=\"culprit\""));
    let (fault, uuid) = (&host.faults(1)[0], &host.gpu.uuids()[0]);
    assert_eq!(
        [&fault["culprit"], &fault["victims"], &fault["gpu"]],
        [&json!("culprit"), &json!(["victim"]), &json!(uuid)]
    );
    assert!(
        host.order("history").lines().any(|row| row.contains("culprit") && row.contains("victim"))
    );
    assert!(host.order("ps").contains("CULPRIT"));

    let _again = host.run("--name culprit", "open idle");
    host.tenant_once("culprit", |it| it["faults_blamed"] == 1 && it["clients"][0].is_object());
    let metrics = host.get("/metrics");
    for sample in [
        "tenant_faults_total{tenant=\"culprit\"} 1\n".into(),
        format!("tenant_last_fault_timestamp_seconds{{gpu=\"{uuid}\",tenant=\"culprit\"}} "),
        format!("tenant_clients{{gpu=\"{uuid}\",tenant=\"culprit\"}} 1\n"),
    ] {
        assert!(metrics.contains(&format!("mps_shim_daemon_{sample}")), "{sample} in {metrics}");
    }
}

#[test]
fn a_death_with_work_in_flight_is_suspected_and_the_bystander_in_the_log_is_not_blamed() {
    for hold in ["0", "200ms"] {
        let host = Host::start(Gpu::setup(), &format!("--gpu 0 --hold {hold}"));
        let bystander = host.run("--name bystander --on-fault restart", "open pid idle");
        let innocent = bystander.expect_number("pid ");
        let dying = host.attach("0", host.gpu.tenant("stand=2x30000"));
        dying.expect("standing");
        host.tenant_once("tenant", |it| it["clients"][0]["covered"] == (hold != "0"));
        dying.signal(Signal::SIGKILL);
        let fault = &host.faults(1)[0];
        assert!(fault["culprit"].is_null() && fault["suspects"] == json!(["tenant"]), "{fault}");
        assert_eq!(host.status(0)["blamed_pid"], innocent);
        bystander.expect("cannot tell who");
        assert!(host.order("history").contains("work in flight: tenant"));
    }
}

#[test]
fn where_it_could_be_either_nobody_is_blamed() {
    let host = Host::start(Gpu::setup(), "--gpu 0 --hold 0");
    let bystander = host.run("--name bystander --on-fault restart", "open idle");
    bystander.expect_stdout("idle");
    let leaver = host.attach("0", host.gpu.tenant("open cue=queue=2x30000 exit=0"));
    host.tenant_once("tenant", |_| true);
    leaver.send("");
    assert_eq!(host.faults(1)[0]["culprit"], json!(null));
    bystander.expect("cannot tell who");
    assert!(host.order("history").contains("unknown"));
}

#[test]
fn a_killed_server_is_logged_and_counted_and_no_tenant_is_blamed() {
    let host = Host::start(Gpu::setup(), "--gpu 0");
    let tenant = host.run("--name web --on-fault restart", "init open pid idle");
    host.await_cover(tenant.expect_number("pid "));
    signal(host.server_pid(), Signal::SIGKILL);
    host.daemon.expect("the MPS server died");
    tenant.expect("no tenant faulted the GPU");
    let fault = &host.faults(1)[0];
    assert_eq!(
        [&fault["culprit"], &fault["victims"], &host.status(0)["faults"]],
        [&json!(null), &json!(["web"]), &json!(1)]
    );
    host.await_cover(tenant.expect_number("pid "));
}

#[test]
fn a_crash_loop_restarts_five_bystanders_twice_and_then_faults_alone() {
    needs_simulator!();
    let host = Host::start(Gpu::setup(), "--on-culprit isolate");
    let start = |number| host.computing(&format!("--name bystander{number} --on-fault restart"));
    let bystanders: Vec<_> = (0..5).map(start).collect();
    for round in 1..=4 {
        fault_as(&host, "looper");
        assert_eq!(host.faults(round)[round - 1]["culprit"], "looper");
        for bystander in &bystanders {
            let starts = || bystander.stdout().matches("initialized").count();
            eventually("the bystander is back", || starts() > round.min(2));
            assert_computes(bystander);
            assert_eq!(starts(), 1 + round.min(2));
        }
    }
    let last = &host.faults(4)[3];
    assert_eq!([&last["cell"], &last["victims"]], [&json!("isolated:looper"), &json!([])]);

    host.order("tenant release looper");
    let _back = host.computing("--name looper");
    host.tenant_once("looper", |it| it["cell"].is_null() && it["faults_blamed"] == 0);
}

#[test]
fn a_refused_culprit_hears_of_its_faults_and_the_way_back() {
    let host = Host::start(Gpu::setup(), "--gpu 0 --on-culprit refuse");
    for count in 1..=2 {
        fault_as(&host, "looper");
        host.faults(count);
    }
    let refused = host.run("--name looper", "open").finish();
    assert_eq!(refused.status, 69);
    for words in ["2 faults", &host.gpu.uuids()[0], "mps-shim tenant release looper"] {
        assert!(refused.stderr.contains(words), "{refused:?}");
    }
    host.computing("--name another");
    host.order("tenant release looper");
    host.computing("--name looper");
}

#[test]
fn a_notebook_loses_only_its_poisoned_kernel() {
    let host = Host::start(Gpu::setup(), "--gpu 0");
    let mut server = host.gpu.shim("run --mps require --name notebook --on-fault clients -- sh -c");
    server.arg("while read -r steps; do tenant $steps </dev/null; echo kernel ended; done");
    let notebook = host.attach("0", server);
    notebook.send("open idle");
    notebook.expect_stdout("idle");
    fault_as(&host, "culprit");
    notebook.expect_stdout("kernel ended");
    let health = format!("health --shim {}", notebook.pid());
    eventually("it is ready again", || host.operate(&health).status == 0);
    host.computing("");
    notebook.send("init neighbour");
    assert!(notebook.expect_stdout("initialized").contains("mps=true"));
    assert_computes(&notebook);
}

/// The log names this tenant after a death, since it is the server's first client.
fn bystander(host: &Host) -> Process {
    let bystander = host.run("--name bystander", "open pid idle");
    host.await_cover(bystander.expect_number("pid "));
    bystander
}

#[track_caller]
fn assert_only_suspected(host: &Host, name: &str) {
    let fault = &host.faults(1)[0];
    assert!(fault["culprit"].is_null() && fault["suspects"] == json!([name]), "{fault}");
    assert_eq!(host.json("ps")["culprits"], json!([]));
}

#[test]
fn a_shim_s_hold_that_outlasts_the_daemon_s_puts_no_blame_on_a_bystander() {
    needs_simulator!();
    for is_restarted in [false, true] {
        let (_kept, mut host) = Host::keeping(Gpu::setup(), "--hold 200ms");
        let _bystander = bystander(&host);
        let options = "--name crasher --crash-hold 5s --stop-timeout 20s";
        let crasher = host.run(options, "open pid cue=queue=1x20000 segfault");
        host.await_cover(crasher.expect_number("pid "));
        crasher.send("");
        crasher.expect("keeping its GPU memory mapped");
        if is_restarted {
            host.restart(Signal::SIGKILL, "--hold 200ms");
            assert_eq!(host.faults(1)[0]["culprit"], json!(null));
        } else {
            assert_only_suspected(&host, "crasher");
        }
    }
}

#[test]
fn nor_does_a_forked_child_that_keeps_a_dead_client_s_memory() {
    needs_simulator!();
    let host = Host::start(Gpu::setup(), "--hold 100ms");
    let _bystander = bystander(&host);
    let parent = host.attach("0", host.gpu.tenant("queue=1x50000 fork idle"));
    let child = parent.expect_number("forked ");
    host.await_cover(parent.pid());
    parent.signal(Signal::SIGKILL);
    // Longer than the daemon remembers a client whose memory has gone.
    std::thread::sleep(std::time::Duration::from_secs(4));
    signal(child, Signal::SIGKILL);
    assert_only_suspected(&host, "tenant");
}

#[test]
fn an_idle_tenant_that_was_killed_just_before_a_bad_kernel_is_not_blamed() {
    needs_simulator!();
    for (steps, could_have_had_work) in [("open idle", true), ("init idle", false)] {
        let host = Host::start(Gpu::setup(), "--hold 0");
        let idle = host.attach("0", host.gpu.tenant(steps));
        let culprit = host.run("--name culprit", "open cue=illegal idle");
        culprit.expect_stdout("waiting");
        idle.expect("idle");
        host.tenant_once("tenant", |_| true);
        drop(idle);
        culprit.send("");
        let expected = if could_have_had_work { json!(null) } else { json!("culprit") };
        assert_eq!(host.faults(1)[0]["culprit"], expected, "{steps}");
    }
}
