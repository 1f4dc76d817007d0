//! What an operator on call does: stop one tenant, close a GPU with a reason, and look at limits.

use mps_shim_tests::{Gpu, Signal, Spawn};
use serde_json::Value;

use super::operator::list;
use super::{Host, bare, root};
use crate::terminal::on_a_terminal;

const LIMIT: &str = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT";

#[test]
fn tenant_stop_ends_one_tenant_safely_and_no_other() {
    let host = Host::start(Gpu::setup(), "--hold 0");
    let (web, neighbour) = (host.run("--name Web", "stand=40x10"), host.computing("--name other"));
    web.expect("standing");
    assert!(host.order("tenant stop web").contains(r#""Web" has stopped, with status 143"#));
    assert_eq!(web.wait(), 143);
    assert!(web.stderr().contains("the operator ran `mps-shim tenant stop`"));
    neighbour.skip_output();
    neighbour.expect_stdout("progress");
}

#[test]
fn tenant_stop_takes_a_waiting_tenant_out_of_the_queue() {
    let host = Host::start(Gpu::setup(), "");
    host.order("gpu cordon 0");
    let waiting = host.run("--name late --evacuated-status 9", "say=started");
    waiting.expect("is cordoned");
    host.order("tenant stop late");
    assert_eq!((waiting.wait(), waiting.stdout()), (9, String::new()));
    assert!(list(&host.card()["waiting"]).is_empty());
}

#[test]
fn tenant_stop_says_when_it_finds_several_tenants_or_none_or_no_shim() {
    let host = Host::start(Gpu::setup(), "");
    let twins = [(); 2].map(|()| host.computing("--name twin"));
    let bare_client = host.attach("0", host.gpu.tenant("open idle"));
    host.await_cover(bare_client.pid());
    let refusal = |name: &str| {
        let refused = host.operate(&format!("tenant stop {name}"));
        assert_eq!(refused.status, 78, "{refused:?}");
        refused.stderr
    };
    assert!(refusal("nobody").contains("no tenant is called"));
    assert!(refusal("tenant").contains(&format!("yourself (pid {})", bare_client.pid())));
    let several = refusal("twin");
    assert!(several.contains("matches several") && twins.iter().all(|it| it.is_running()));

    let first = host.tenant_once("twin", |it| it["shim_pid"] == twins[0].pid());
    let id = &first["id"].as_str().unwrap()[..12];
    assert!(several.contains(id), "{several}");
    host.order(&format!("tenant stop {id}"));
    assert_eq!((twins[0].wait(), twins[1].is_running()), (143, true));
}

#[test]
fn the_evacuated_status_is_only_for_a_stop_by_the_operator() {
    let host = Host::start(Gpu::setup(), "");
    let polite = |options: &str| {
        let job = host.run(options, "handle=TERM,0 open idle");
        job.expect("idle");
        job
    };
    let (signalled, stopped) =
        (polite("--evacuated-status 75"), polite("--name b --evacuated-status 75"));
    let (evacuated, plain) = (polite("--evacuated-status 75"), polite(""));
    signalled.signal(Signal::SIGTERM);
    assert_eq!(signalled.wait(), 0);
    host.order("tenant stop b");
    host.order("gpu evacuate 0");
    assert_eq!([stopped.wait(), evacuated.wait(), plain.wait()], [75, 75, 0]);
    let refused = host.gpu.shim("run --evacuated-status 256 -- true").finish();
    assert!(refused.status == 125 && refused.stderr.contains("from 0 to 255"), "{refused:?}");
}

#[test]
fn a_reason_shows_in_ps_and_in_tenants_logs_and_outlives_the_daemon() {
    let (_servers, mut host) = Host::keeping(Gpu::setup(), "");
    let running = host.computing("--name running");
    let close = |host: &Host, verb: &str, reason: &str| {
        host.operator(&format!("gpu {verb} 0 --reason")).arg(reason).finish()
    };
    assert_eq!(close(&host, "cordon", " new fan\n\x1b[2J ").status, 0);
    let waiting = host.run("--name waiting", "say=started");
    waiting.expect("GPU 0 is cordoned (new fan");
    host.restart(Signal::SIGKILL, "");
    host.order("gpu cordon 0");
    let (card, shown) = (host.card(), host.order("ps"));
    assert_eq!(card["cordon_reason"], "new fan\n\x1b[2J");
    assert!(card["cordon_age_seconds"].is_number() && shown.contains("s ago: new fan"), "{shown}");
    assert!(!shown.contains('\x1b') && !waiting.stderr().contains('\x1b'));

    let too_long = close(&host, "cordon", &"x".repeat(201));
    assert!(too_long.status == 125 && too_long.stderr.contains("200 bytes"), "{too_long:?}");
    host.tenant_once("running", |it| it["shim"] == true);
    assert_eq!(close(&host, "evacuate", "ticket 12").status, 0);
    running.expect("the operator is evacuating this GPU (ticket 12)");
    waiting.expect("GPU 0 is cordoned (ticket 12)");
    host.order("gpu uncordon 0");
    waiting.expect("started");
    assert_eq!(host.card()["cordon_reason"], Value::Null);
}

#[test]
fn ps_shows_the_gpus_that_it_is_given() {
    let host = Host::start(Gpu::setup().gpus(3), "");
    let shown = host.order("ps 1");
    assert_eq!((shown.matches("GPU ").count(), shown.starts_with("GPU 1 ")), (1, true), "{shown}");
    let chosen = host.json("ps 2,0");
    assert_eq!(Vec::from_iter(list(&chosen["gpus"]).iter().map(|it| &it["index"])), [0, 2]);
    let unknown = host.operate("ps 7");
    assert!(unknown.status == 78 && unknown.stderr.contains("names no GPU"), "{unknown:?}");
}

#[test]
fn the_limit_that_is_shown_is_the_one_in_force() {
    let (_servers, mut host) = Host::keeping(Gpu::setup(), "--memory-limit 8G");
    let cases = [
        ("greedy", "0=20G", "", "8192M", "8192 MiB"),
        ("modest", "0=3G", "", "0=3G", "3072 MiB"),
        ("budgeted", "0=6G", "--gpu-memory 4G", "4096M", "4096 MiB"),
        ("lowered", "0=6G", "-- env CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=2G", "2048M", "6144 MiB"),
        ("unset", "0=6G", "-- env -u CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "8192M", "6144 MiB"),
    ];
    let _tenants = cases.map(|(name, asked, words, _, logged)| {
        let mut run = host.gpu.shim(&format!("run --name {name} {words} tenant open idle"));
        run.env(LIMIT, asked);
        let tenant = host.attach("0", run);
        let line = tenant.expect_stderr("MPS is ready");
        assert!(line.contains(&format!("memory_limit=\"{logged}")), "{line}");
        tenant.expect_stdout("idle");
        tenant
    });
    for _ in ["before a restart", "after it"] {
        for (name, .., shown, _) in cases {
            host.tenant_once(name, |it| {
                it["memory_limit"] == shown && it["clients"][0].is_object()
            });
        }
        // The next daemon's limit is only for later processes.
        host.restart(Signal::SIGTERM, "--memory-limit 30G");
    }
}

#[test]
fn a_bare_stop_asks_in_a_terminal_before_it_stops_the_daemon() {
    // In a pid namespace of its own, the daemon is the only shim.
    let gpu = bare(Gpu::setup());
    let script = format!(
        "start() {{ mps-shim daemon --directory {} </dev/null & until mps-shim health; do sleep 0.05; done; }}
        start; mps-shim stop; echo declined $?; mps-shim health && echo still healthy
        mps-shim stop; wait; echo stopped on request
        start; mps-shim stop 2>/dev/null; wait
        start; mps-shim stop </dev/null; wait; echo stopped by a script",
        root(&gpu).display()
    );
    let file = gpu.directory().join("script");
    std::fs::write(&file, script).unwrap();
    let terminal =
        on_a_terminal(&gpu, &format!("exec unshare -rpf --mount-proc sh {}", file.display()));
    terminal.expect("This stops the daemon");
    terminal.send("");
    terminal.expect("declined 1");
    terminal.expect("still healthy");
    terminal.expect("mps-shim tenant stop NAME");
    terminal.send(" Y ");
    terminal.expect("stopped on request");
    terminal.expect("stopped by a script");
    assert_eq!(terminal.stdout().matches("Stop the daemon?").count(), 2);
}
