//! `history NAME` tells what happened to a job.

use std::fs;

use mps_shim_tests::{Gpu, Signal, Spawn, eventually};
use serde_json::{Value, json};

use super::operator::list;
use super::{Host, bare, daemon, root};

/// Once that many of its runs have ended.
fn runs(host: &Host, name: &str, ended: usize) -> Vec<Value> {
    let mut runs = Vec::new();
    eventually(&format!("{ended} runs of {name} have ended"), || {
        let history = host.operate(&format!("history {name} --json")).stdout;
        runs = list(&serde_json::from_str::<Value>(&history).unwrap()["runs"]).into();
        runs.iter().filter(|run| run["ended_unix_seconds"].is_number()).count() == ended
    });
    runs
}

#[track_caller]
fn assert_ended(run: &Value, status: Value, words: &str) {
    assert_eq!(run["exit_status"], status, "{run:#}");
    assert!(run["ended_by"].as_str().unwrap().contains(words), "{run:#}");
}

#[test]
fn it_gives_a_job_s_wait_start_peak_memory_and_end() {
    let host = Host::start(Gpu::setup(), "");
    let first = host.run("--name first --gpu-memory 60G", "open idle");
    first.expect("idle");
    let job = host.run("--name job --gpu-memory 30G", "allocate=2000 wait exit=7");
    job.expect("waits for its budget");
    first.signal(Signal::SIGTERM);
    host.tenant_once("job", |it| it["memory_bytes"] == 2514u64 << 20);
    job.send("");

    let run = &runs(&host, "JOB", 1)[0];
    assert_ended(run, json!(7), "the main process ended");
    assert!(run["waited_seconds"].as_f64() > Some(0.0), "{run:#}");
    let shown = host.order("history job");
    for words in
        ["waits for its budget", "started", "2514 MiB, of a budget of 30720 MiB", "with status 7"]
    {
        assert!(shown.contains(words), "no {words:?} in {shown}");
    }
    assert!(!shown.contains("first"), "{shown}");
    assert_eq!(runs(&host, &run["id"].as_str().unwrap()[..8], 1)[0], *run);

    let unknown = host.operate("history nobody");
    assert!(unknown.status == 1 && unknown.stderr.contains("no record"), "{unknown:?}");
}

#[test]
fn it_says_who_ended_each_run() {
    let host = Host::start(Gpu::setup(), "");
    let start = |options: &str| host.computing(&format!("--name job {options}"));
    let signalled = start("");
    signalled.signal(Signal::SIGTERM);
    let mut ends = vec![(json!(143), "received SIGTERM")];
    runs(&host, "job", ends.len());

    let killed = start("");
    killed.signal(Signal::SIGKILL);
    ends.push((Value::Null, "it was killed"));
    runs(&host, "job", ends.len());
    drop(killed);

    assert_eq!(host.run("--name job --gpu-memory 900G", "open").wait(), 78);
    ends.push((json!(78), "can never fit"));

    let restarting = start("--on-fault restart");
    host.run("--name culprit", "illegal").wait();
    ends.push((json!(75), "700"));
    restarting.expect_stdout("initialized");
    host.order("tenant stop job");
    ends.push((json!(143), "tenant stop"));

    for (run, (status, words)) in runs(&host, "job", ends.len()).iter().zip(ends) {
        assert_ended(run, status, words);
    }
    host.faults(1);
    assert_eq!(list(&host.json("history job")["faults"]).len(), 1);
}

#[test]
fn it_outlives_the_daemon_and_a_running_job_stays_one_run() {
    let (_servers, mut host) = Host::keeping(Gpu::setup(), "");
    assert_eq!(host.run("--name done", "open exit=3").wait(), 3);
    let lasting = host.computing("--name lasting");
    eventually("the departure is recorded", || host.json("history")["departures"][0].is_object());
    let (done, started) = (host.json("history done"), runs(&host, "lasting", 0));

    host.restart(Signal::SIGTERM, "");
    assert_eq!(host.json("history done"), done);
    host.tenant_once("lasting", |it| it["shim"] == true);
    lasting.signal(Signal::SIGTERM);
    let [run] = &runs(&host, "lasting", 1)[..] else { panic!("it ran once") };
    assert_eq!(run["started_unix_seconds"], started[0]["started_unix_seconds"]);
    assert_ended(run, json!(143), "SIGTERM");

    let file = root(&host.gpu).join("history.json");
    eventually("the end is stored", || fs::read_to_string(&file).unwrap().contains("SIGTERM"));
    host.restart(Signal::SIGKILL, "");
    assert_eq!(runs(&host, "lasting", 1)[0], *run);
}

#[test]
fn a_stop_that_begins_between_two_daemons_keeps_its_cause() {
    let (_servers, mut host) = Host::keeping(Gpu::setup(), "");
    let job = host.run("--name job --stop-timeout 5m", "handle=TERM open say=up await-signal wait");
    job.expect("up");
    host.daemon.signal(Signal::SIGTERM);
    host.daemon.wait();
    job.signal(Signal::SIGTERM);
    job.expect("waiting");
    host.start_again("");
    host.tenant_once("job", |it| it["shim"] == true);
    job.send("");
    assert_ended(&runs(&host, "job", 1)[0], json!(0), "received SIGTERM");
}

#[test]
fn a_history_and_a_cordon_of_version_1_open_whole() {
    let gpu = bare(Gpu::setup());
    let history = include_str!("../../fixtures/history-v1.json");
    fs::create_dir(root(&gpu)).unwrap();
    fs::write(root(&gpu).join("history.json"), history).unwrap();
    fs::write(root(&gpu).join("state.json"), include_str!("../../fixtures/state-v1-reason.json"))
        .unwrap();
    let host = Host::once_ready(daemon(&gpu, "").start(), gpu);
    let (stored, shown) = (serde_json::from_str::<Value>(history).unwrap(), host.json("history"));
    assert_eq!(shown["departures"], stored["state"]["departures"]);
    assert_eq!(shown["runs"][0], stored["state"]["runs"][0]["run"]);
    assert!(shown["runs"][1]["ended_by"].as_str().unwrap().starts_with("unknown"));
    assert_eq!(host.card()["cordon_reason"], "new fan");
}

#[test]
fn a_damaged_history_is_set_aside() {
    let gpu = bare(Gpu::setup());
    fs::create_dir(root(&gpu)).unwrap();
    fs::write(root(&gpu).join("history.json"), "{\"version\": 1, \"sta").unwrap();
    let host = Host::once_ready(daemon(&gpu, "").start(), gpu);
    host.daemon.expect("past runs and departures are forgotten");
    assert!(root(&host.gpu).join("history.json.damaged").exists());
}
