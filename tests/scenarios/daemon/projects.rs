//! Compose projects that each have a service of the same name.

use mps_shim_tests::{Process, Signal, Spawn, eventually};
use serde_json::{Value, json};

use super::daemon;
use super::operator::{KeptServers, get, list};
use crate::engine::{self, has};

/// A container with the labels that Compose gives it.
fn worker(engine: &engine::Host, project: &str, steps: &str) -> Process {
    let labels = format!(
        "--label com.docker.compose.project={project} --label com.docker.compose.service=worker"
    );
    engine.run(&format!("-i {labels} IMAGE tenant {steps}")).start()
}

#[test]
fn they_are_told_apart_and_a_bare_name_still_means_both() {
    if !has(&["docker info"]) {
        return;
    }
    let engine = engine::Host::without_daemon();
    let _kept = KeptServers::of(&engine.gpu);
    let options = "--keep-servers --on-culprit isolate --listen 127.0.0.1:0";
    let start = || {
        let daemon = daemon(&engine.gpu, options).start();
        daemon.expect("the control daemon is ready");
        daemon
    };
    let running = start();
    let order = |words: &str| {
        engine::succeed(engine.gpu.shim(words).env("MPS_SHIM_DIRECTORY", engine.directory()))
    };
    let ask = |verb| serde_json::from_str::<Value>(&order(&format!("{verb} --json"))).unwrap();
    for (count, project) in (1..).zip(["alpha", "beta", "alpha"]) {
        worker(&engine, project, "open illegal idle").wait();
        eventually("it is judged", || list(&ask("history")["faults"]).len() == count);
    }
    let culprits = ask("ps")["culprits"].take();
    let culprits =
        list(&culprits).iter().map(|it| json!([it["project"], it["name"], it["restriction"]]));
    let expected = json!([["alpha", "worker", "isolated"], ["beta", "worker", null]]);
    assert_eq!(culprits.collect::<Value>(), expected);
    assert!(order("history").contains("alpha/worker") && order("ps").contains("beta/worker"));
    let metrics = get(&running, "/metrics");
    assert!(metrics.contains("tenant_faults_total{tenant=\"worker\"} 3\n"), "{metrics}");

    let are_isolated = || {
        ["alpha", "beta"].map(|project| {
            let done = worker(&engine, project, "open").finish();
            assert_eq!(done.status, 0, "{done:?}");
            done.stderr.contains("is isolated")
        })
    };
    assert_eq!(are_isolated(), [true, false]);
    order("tenant isolate worker");
    assert_eq!(are_isolated(), [true, true]);
    order("tenant release worker");
    assert_eq!(are_isolated(), [false, false]);

    // Between two daemons a new container can't tell its project, so it waits for the next.
    order("tenant isolate beta/worker");
    running.signal(Signal::SIGKILL);
    running.wait();
    let between = worker(&engine, "beta", "open");
    between.expect("waiting for MPS");
    let _next = start();
    assert!(between.finish().stderr.contains("is isolated"));
}
