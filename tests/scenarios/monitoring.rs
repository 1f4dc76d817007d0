//! The shipped alerts and dashboard, against the metrics that are really served.

use std::fs;
use std::process::Command;

use mps_shim_tests::{Daemon, Gpu, Spawn, eventually, needs_simulator};
use serde_json::{Value, json};

use crate::http::Server;
use crate::watch::has_tool;

const ALERTS: &str = include_str!("../../monitoring/alerts.yml");
const ALERT_TESTS: &str = include_str!("../../monitoring/alerts.test.yml");
const DASHBOARD: &str = include_str!("../../monitoring/dashboard.json");

fn is_separator(character: char) -> bool {
    !character.is_alphanumeric() && character != '_'
}

fn metrics_in(text: &str) -> impl Iterator<Item = &str> {
    text.split(is_separator).filter(|word| word.starts_with("mps_shim_"))
}

#[track_caller]
fn assert_promtool_accepts(words: &str, files: &[(&str, &str)]) {
    let directory = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| fs::write(directory.path().join(name), text).unwrap());
    let line = format!("promtool {words}");
    let run = Command::new("sh").args(["-c", &line]).current_dir(&directory).finish();
    assert_eq!(run.status, 0, "{run:?}");
}

#[test]
fn metrics_pass_promtool_and_have_what_the_alerts_and_the_dashboard_read() {
    needs_simulator!();
    if !has_tool("promtool") {
        return;
    }
    let gpu = Gpu::setup().daemon(Daemon::NotStarted).start();
    let root = gpu.directory().join("run");
    let shim = |words| {
        let mut command = gpu.shim(words);
        command.env("MPS_SHIM_DIRECTORY", &root).env("CUDA_MPS_PIPE_DIRECTORY", root.join("0"));
        command
    };
    let daemon = Server::start(&mut shim("daemon"));
    // Series by tenant exist only once there are tenants, and a culprit among them.
    assert_eq!(shim("run --name culprit -- tenant illegal idle").finish().status, 75);
    eventually("it is blamed", || daemon.get("/metrics").1.contains("tenant_faults_total{"));
    assert_eq!(shim("tenant isolate culprit").finish().status, 0);
    let tenant = Server::start(shim("run -- tenant open idle").env("MPS_SHIM_NAME", "a\"} 1\nb\\"));
    tenant.shim.expect_stdout("idle");
    eventually("its memory is known", || daemon.get("/metrics").1.contains("tenant_memory_bytes{"));

    let pages = [&tenant, &daemon].map(|server| server.get("/metrics").1);
    for page in &pages {
        assert_promtool_accepts("check metrics <page", &[("page", page)]);
    }
    assert!(pages[0].contains(r#"name="a\"} 1\nb\\""#), "{}", pages[0]);
    let lines = pages.iter().flat_map(|page| page.lines());
    let served: Vec<_> = lines.flat_map(|line| line.split(is_separator).next()).collect();
    for name in metrics_in(ALERTS).chain(metrics_in(DASHBOARD)) {
        assert!(served.contains(&name), "a query reads {name}, which is not served");
    }
}

#[test]
fn the_alert_rules_pass_their_tests() {
    if has_tool("promtool") {
        let files = [("alerts.yml", ALERTS), ("tests.yml", ALERT_TESTS)];
        assert_promtool_accepts("test rules tests.yml", &files);
    }
}

#[test]
fn each_query_of_the_dashboard_is_valid_and_reads_our_metrics() {
    if !has_tool("promtool") {
        return;
    }
    let expanded = DASHBOARD.replace("$__rate_interval", "1m").replace("$__range", "1h");
    let dashboard: Value = serde_json::from_str(&expanded).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    let targets = panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rule = |(index, target): (usize, &Value)| {
        assert!(metrics_in(target["expr"].as_str().unwrap()).count() > 0, "{target}");
        json!({"record": format!("query{index}"), "expr": target["expr"]})
    };
    let rules: Vec<_> = targets.enumerate().map(rule).collect();
    let file = json!({"groups": [{"name": "dashboard", "rules": rules}]}).to_string();
    assert_promtool_accepts("check rules rules.yml", &[("rules.yml", &file)]);
}
