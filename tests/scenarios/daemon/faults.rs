//! Servers in FAULT, and the metrics that count them.

use mps_shim_tests::{Gpu, Process, needs_simulator};

use super::{Host, OFTEN, assert_computes};

/// Faults GPU 0 beside an idle client, and gives that client and the culprit's pid.
fn fault_beside_idler(host: &Host) -> (Process, i32) {
    let idler = host.attach("0", host.gpu.tenant("open idle"));
    idler.expect("idle");
    let culprit = host.attach("0", host.gpu.tenant("illegal"));
    culprit.wait();
    (idler, culprit.pid())
}

#[test]
fn clients_that_hold_a_fault_are_named_and_left_alive() {
    let host = Host::start(Gpu::setup(), &format!("--gpu 0 {OFTEN} --on-wedge replace"));
    let first = host.control_pid();
    let (idler, culprit) = fault_beside_idler(&host);
    assert!(
        host.daemon.expect("the server's log names").contains(&format!("blamed_pid={culprit}"))
    );
    host.daemon.expect(&format!("{} (tenant)", idler.pid()));
    assert_eq!(host.reaches("faulted")["blamed_pid"], culprit);
    assert_eq!(host.ask("health").status, 1);
    assert!(idler.is_running());

    drop(idler);
    let mended = host.reaches("ready");
    assert_eq!([&mended["pid"], &mended["faults"], &mended["evictions"]], [first, 1, 0]);
    host.worker("0");
}

#[test]
fn on_request_they_are_evicted() {
    let host = Host::start(Gpu::setup(), &format!("--gpu 0 {OFTEN} --evict-faulted-after 300ms"));
    let (idler, _) = fault_beside_idler(&host);
    assert_eq!(idler.wait(), 137);
    host.daemon.expect("killed a client");
    host.reaches("ready");
    host.worker("0");
}

#[test]
fn metrics_and_routes_tell_the_gpus_apart() {
    needs_simulator!();
    let host = Host::start(
        Gpu::setup().gpus(2),
        &format!("{OFTEN} --on-wedge report --listen 127.0.0.1:0"),
    );
    host.daemon.expect("address=");
    let get = |route| host.get(route);
    assert!(get("/readyz").starts_with("HTTP/1.1 200"));

    let bystander = host.worker("1");
    let _held = fault_beside_idler(&host);
    host.until(0, "the fault is counted", |status| {
        status["state"] == "faulted" && status["faults"] == 1
    });
    assert!(get("/readyz").starts_with("HTTP/1.1 503"));
    assert!(get("/livez").starts_with("HTTP/1.1 200"));
    host.until(1, "the bystander is listed", |status| {
        status["servers"][0]["clients"][0]["pid"] == bystander.pid()
    });
    let (metrics, uuids) = (get("/metrics"), host.gpu.uuids());
    for (name, gpu, rest) in [
        ("state", 0, ",state=\"faulted\"} 1"),
        ("state", 1, ",state=\"faulted\"} 0"),
        ("faults_total", 0, "} 1"),
        ("faults_total", 1, "} 0"),
        ("clients", 1, "} 1"),
        ("evictions_total", 0, "} 0"),
        ("replacements_total", 0, ",reason=\"wedged\"} 0"),
    ] {
        let sample = format!("mps_shim_daemon_{name}{{gpu=\"{}\"{rest}\n", uuids[gpu]);
        assert!(metrics.contains(&sample), "{sample} in {metrics}");
    }
    assert_computes(&bystander);
}
