//! `--listen`: its routes, its limits and the metrics.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use mps_shim_tests::{Daemon, Gpu, Process, Signal, Spawn, deadline, eventually, needs_simulator};
use serde_json::{Value, json};

pub struct Server {
    pub shim: Process,
    address: String,
}

impl Server {
    pub fn start(command: &mut Command) -> Self {
        let shim = command.env("MPS_SHIM_LISTEN", "0").start();
        let line = shim.expect_stderr("address=127.0.0.1:");
        Self { address: line.split_once("address=").unwrap().1.into(), shim }
    }

    fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(deadline())).unwrap();
        stream
    }

    /// Gives the status and the body. A refused request may be cut off half sent.
    fn send(&self, request: &str) -> (u16, String) {
        let (mut stream, mut answer) = (self.connect(), Vec::new());
        let _ = stream.write_all(request.as_bytes());
        let _ = stream.read_to_end(&mut answer);
        let answer = String::from_utf8(answer).unwrap();
        let (head, body) = answer.split_once("\r\n\r\n").expect("an HTTP answer");
        (head.split(' ').nth(1).unwrap().parse().unwrap(), body.into())
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        self.send(&format!("GET {path} HTTP/1.1\r\nHost: shim\r\n\r\n"))
    }

    fn live_and_ready(&self) -> (u16, u16) {
        (self.get("/livez").0, self.get("/readyz").0)
    }

    /// The sum of the series that begin so, of which there must be one.
    #[track_caller]
    fn metric(&self, start: &str) -> f64 {
        let (_, metrics) = self.get("/metrics");
        let series = metrics.lines().filter(|line| line.starts_with(start));
        let values = series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        values.reduce(|sum, value| sum + value).unwrap_or_else(|| panic!("no {start} in {metrics}"))
    }
}

#[test]
fn the_routes_follow_a_tenant_from_its_start_to_its_stop() {
    let mut gpu = Gpu::setup().daemon(Daemon::NotStarted).start();
    let run = "run --heartbeat-interval 50ms --stop-timeout 600s -- tenant handle=TERM open wait";
    let server = Server::start(gpu.shim(run).env("MPS_SHIM_START_TIMEOUT", "forever"));
    assert_eq!(server.live_and_ready(), (200, 503));
    assert_eq!(server.metric("mps_shim_state{state=\"starting\"}"), 1.0);

    gpu.start_daemon(Daemon::MultiUser);
    server.shim.expect_stdout("waiting");
    assert_eq!(server.live_and_ready(), (200, 200));
    eventually("a beat is counted", || server.metric("mps_shim_beat_duration_seconds_count") > 0.0);
    assert_eq!(server.metric("mps_shim_clients "), 1.0);
    assert_eq!(server.metric("mps_shim_clients_"), 0.0);

    server.shim.signal(Signal::SIGTERM);
    server.shim.expect("handled TERM");
    assert_eq!(server.live_and_ready(), (200, 503));
    let status: Value = serde_json::from_str(&server.get("/status").1).unwrap();
    assert!(status["stop"]["reason"].as_str().unwrap().contains("SIGTERM"), "{status}");
    assert_eq!(status["command"], json!(["tenant"]));
    assert_eq!(status["clients"][0]["command"], "tenant");
    assert!(server.metric("mps_shim_stop_duration_seconds") > 0.0);
    assert_eq!(server.shim.finish().status, 0);
}

#[test]
fn a_fault_fails_both_checks() {
    let gpu = Gpu::start();
    let server = Server::start(&mut gpu.shim("run --on-fault report -- tenant open assert idle"));
    eventually("/livez fails", || server.live_and_ready() == (503, 503));
    assert!(server.get("/livez").1.contains("710"));
    assert_eq!(server.metric("mps_shim_state{state=\"faulted\"}"), 1.0);
}

#[test]
fn faults_departures_and_restarts_count_up_from_zero() {
    let gpu = Gpu::start();
    let run = "run --on-fault restart --fault-grace 0 -- tenant open wait assert idle";
    let server = Server::start(&mut gpu.shim(run));
    let counters = ["faults_total{code=\"710\"}", "departures_total", "restarts_total"];
    let counts = || counters.map(|name| server.metric(&format!("mps_shim_{name}")));
    server.shim.expect_stdout("waiting");
    assert_eq!(counts(), [0.0; 3]);

    server.shim.send("");
    server.shim.expect_stdout("waiting");
    assert_eq!(counts(), [1.0; 3]);
    assert_eq!(server.live_and_ready(), (200, 200));
}

#[test]
fn only_small_reads_are_served() {
    let gpu = Gpu::start();
    let server = Server::start(&mut gpu.shim("run -- tenant idle"));
    server.shim.expect_stdout("idle");
    let with_headers = |headers: String| format!("GET /livez HTTP/1.1\r\n{headers}\r\n");
    for (request, status) in [
        ("GET /readyz?verbose HTTP/1.0\r\n\r\n".into(), 200),
        ("GET /stop HTTP/1.1\r\n\r\n".into(), 404),
        ("POST /status HTTP/1.1\r\nContent-Length: 999999999999\r\n\r\n".into(), 405),
        ("\"stop\"\n".into(), 400),
        (with_headers(format!("X: {}\r\n", "x".repeat(8000))), 200),
        (with_headers(format!("X: {}\r\n", "x".repeat(8200))), 431),
        (with_headers("X: x\r\n".repeat(101)), 431),
    ] {
        assert_eq!(server.send(&request).0, status, "{request:.60}");
    }
    assert_eq!(server.send("HEAD /readyz HTTP/1.1\r\n\r\n"), (200, String::new()));
}

#[test]
fn slow_peers_are_cut_off_and_hold_up_neither_a_check_nor_a_stop() {
    needs_simulator!();
    let gpu = Gpu::start();
    let server = Server::start(&mut gpu.shim("run -- tenant idle"));
    server.shim.expect_stdout("idle");
    let mut slow = server.connect();
    slow.write_all(b"GET /livez HTTP/1.1\r\nX: ").unwrap();
    eventually("a peer that trickles is cut off", || slow.write_all(b"x").is_err());

    let descriptors = || fs::read_dir(format!("/proc/{}/fd", server.shim.pid())).unwrap().count();
    let before = descriptors();
    let _idle: Vec<_> = (0..200).map(|_| server.connect()).collect();
    assert_eq!(server.live_and_ready(), (200, 200));
    assert!(descriptors() <= before + 64);
    server.shim.signal(Signal::SIGTERM);
    assert_eq!(server.shim.wait(), 143);
}

#[test]
fn a_taken_port_or_a_bad_address_is_refused_before_the_workload_starts() {
    let gpu = Gpu::start();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    for (address, remedy) in [(port.as_str(), "a port that is free"), ("99999", "like 9400")] {
        let run = gpu.shim(&format!("run --listen {address} -- tenant say=started")).finish();
        assert!(
            run.status == 125 && run.stdout.is_empty() && run.stderr.contains(remedy),
            "{run:?}"
        );
    }
}
