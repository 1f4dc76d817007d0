//! No tenant with a shim gets past an order, whatever the daemon or its own script does.

mod scripts;
mod unasked;

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use mps_shim_protocol::host::{Admission, Directive, Notice, SOCKET, STANDING_ORDERS};
use mps_shim_protocol::{MAX_FRAME, decode, encode};
use mps_shim_tests::{
    Gpu, Process, Signal, Spawn, deadline, eventually, is_stopped, needs_root, needs_simulator,
};
use nix::sys::socket::{self, AddressFamily, Backlog, MsgFlags, SockFlag, SockType, UnixAddr};
use serde_json::json;

use super::absence::kill_daemon;
use super::{Host, assert_computes, root};

const PATIENT: &str = "--start-timeout 10m";
const REFUSING: &str = "--gpu 0 --on-culprit refuse";

/// Has a daemon that runs with [`REFUSING`] refuse this tenant.
fn earn_refusal(host: &Host, name: &str) {
    for count in 1..=2 {
        let culprit = host.run(&format!("--name {name}"), "open pid cue=illegal idle");
        host.await_cover(culprit.expect_number("pid "));
        culprit.send("");
        assert_eq!(culprit.wait(), 75);
        assert_eq!(host.faults(count)[count - 1]["culprit"], name);
    }
}

fn orders_file(host: &Host) -> PathBuf {
    root(&host.gpu).join("0").join(STANDING_ORDERS)
}

fn pause_daemon(host: &Host) {
    host.daemon.signal(Signal::SIGSTOP);
    eventually("the daemon has stopped", || is_stopped(host.daemon.pid()));
}

/// Its workload must print something as its first step.
#[track_caller]
fn assert_turned_away(tenant: &Process, reason: &str) {
    assert_eq!(tenant.wait(), 69);
    let said = tenant.stderr();
    assert!(said.contains(reason) && tenant.stdout().is_empty(), "{said}");
}

/// Takes the place of the daemon's socket, beside somebody else's control daemon.
struct MockDaemon(UnixListener);

impl MockDaemon {
    fn start(gpu: &Gpu, backlog: i32) -> Self {
        let listener = packet_socket();
        let address = UnixAddr::new(&gpu.pipe_directory().join(SOCKET)).unwrap();
        socket::bind(listener.as_raw_fd(), &address).unwrap();
        socket::listen(&listener, Backlog::new(backlog).unwrap()).unwrap();
        Self(listener.into())
    }

    fn accept(&self) -> Call {
        let mut accepted = None;
        eventually("a shim calls", || {
            accepted = self.0.accept().ok();
            accepted.is_some()
        });
        let (stream, _) = accepted.unwrap();
        stream.set_read_timeout(Some(deadline())).unwrap();
        Call(stream)
    }
}

fn packet_socket() -> OwnedFd {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None).unwrap()
}

struct Call(UnixStream);

impl Call {
    fn await_question(&self) {
        let mut buffer = [0; MAX_FRAME];
        loop {
            let length = socket::recv(self.0.as_raw_fd(), &mut buffer, MsgFlags::empty()).unwrap();
            if decode::<Notice>(&buffer[..length]).unwrap() == Notice::Starting {
                return;
            }
        }
    }

    fn answer(&self, answer: Admission) {
        let mut buffer = [0; MAX_FRAME];
        let frame = encode(&Directive::Admission(answer), &mut buffer).unwrap();
        socket::send(self.0.as_raw_fd(), frame, MsgFlags::MSG_NOSIGNAL).unwrap();
    }
}

fn granted() -> Admission {
    Admission::Granted { directory: None, has_room: false, isolation: None, terms: None }
}

#[test]
fn a_stopped_daemon_is_waited_for_and_its_orders_hold() {
    let host = Host::start(Gpu::setup(), "--gpu 0");
    host.order("tenant isolate suspect");
    host.order("gpu cordon 0");
    pause_daemon(&host);
    let suspect = host.run("--name suspect", "say=started neighbour");
    assert!(suspect.expect("does not answer").contains("cordoned"));
    assert_turned_away(&host.run("--start-timeout 2s", "say=started"), "does not answer");
    host.daemon.signal(Signal::SIGCONT);
    host.tenant_once("suspect", |it| it["waiting"].is_string());
    assert_eq!(suspect.stdout(), "");
    host.order("gpu uncordon 0");
    assert!(suspect.expect("isolated").contains("WARN"));
    assert_computes(&suspect);
    host.tenant_once("suspect", |it| it["cell"].is_string() && it["clients"][0].is_object());
}

#[test]
fn a_connection_that_is_closed_unanswered_is_dialled_again() {
    let gpu = Gpu::start();
    let daemon = MockDaemon::start(&gpu, 8);
    let tenant = gpu.shim(&format!("run {PATIENT} -- tenant say=started")).start();
    while !tenant.has_said(|line| line.contains("stopped, busy or full")) {
        drop(daemon.accept());
    }
    let call = daemon.accept();
    call.await_question();
    call.answer(Admission::Refused { reason: "not today".into(), is_setting_wrong: false });
    assert_turned_away(&tenant, "not today");
}

#[test]
fn a_daemon_whose_queue_of_connections_is_full_is_waited_for() {
    let gpu = Gpu::start();
    let daemon = MockDaemon::start(&gpu, 0);
    let (filler, address) = (packet_socket(), gpu.pipe_directory().join(SOCKET));
    socket::connect(filler.as_raw_fd(), &UnixAddr::new(&address).unwrap()).unwrap();
    let run = |options| gpu.shim(&format!("run {options} -- tenant say=started")).start();
    let patient = run(PATIENT);
    assert_turned_away(&run("--start-timeout 0"), "stopped, busy or full");
    patient.expect("stopped, busy or full");
    let (_filler_s, call) = (daemon.accept(), daemon.accept());
    call.await_question();
    call.answer(granted());
    assert_eq!((patient.wait(), patient.stdout()), (0, "started\n".into()));
}

#[test]
fn an_earlier_grant_is_not_taken_for_the_answer_at_a_restart() {
    needs_simulator!();
    let gpu = Gpu::start();
    let daemon = MockDaemon::start(&gpu, 8);
    let tenant = gpu.shim("run --on-fault restart -- tenant say=started illegal idle").start();
    let call = daemon.accept();
    call.await_question();
    call.answer(granted());
    call.answer(granted());
    call.await_question();
    tenant.expect("does not answer");
    call.answer(Admission::Refused { reason: "once is enough".into(), is_setting_wrong: false });
    assert_eq!((tenant.wait(), tenant.stdout().matches("started").count()), (69, 1));
}

#[test]
fn when_its_daemon_goes_a_tenant_waits_on_only_for_a_cordon() {
    let gpu = Gpu::start();
    let daemon = MockDaemon::start(&gpu, 8);
    let told = |answer| {
        let tenant = gpu.shim("run -- tenant say=started").start();
        let call = daemon.accept();
        call.await_question();
        call.answer(answer);
        tenant.expect("just because");
        (tenant, call)
    };
    let (cordoned, first) = told(Admission::Cordoned { reason: "just because".into() });
    let (ordinary, second) = told(Admission::Wait { reason: "just because".into() });
    drop((daemon, first, second));
    assert_eq!((ordinary.wait(), ordinary.stdout()), (0, "started\n".into()));
    assert!(cordoned.expect("does not answer").contains("just because"));
    assert_eq!(cordoned.stdout(), "");
}

#[test]
fn between_two_daemons_a_cordon_holds() {
    let (_kept, mut host) = Host::keeping(Gpu::setup(), "--gpu 0");
    host.order("gpu cordon 0");
    kill_daemon(&host);
    let waiting = host.run("--name waiting", "say=started neighbour");
    waiting.expect("cordoned");
    assert_turned_away(&host.run("--start-timeout 200ms", "say=started"), "cordoned");
    host.start_again("--gpu 0");
    host.tenant_once("waiting", |it| it["waiting"].is_string());
    assert_eq!(waiting.stdout(), "");
    host.order("gpu uncordon 0");
    assert_computes(&waiting);
}

#[test]
fn between_two_daemons_a_restriction_holds_for_its_tenant_alone() {
    let (_kept, mut host) = Host::keeping(Gpu::setup(), REFUSING);
    host.order("tenant isolate suspect");
    earn_refusal(&host, "culprit");
    kill_daemon(&host);
    assert_turned_away(&host.run(&format!("--name culprit {PATIENT}"), "say=started"), "refuses");
    let hasty = host.run("--name suspect --start-timeout 200ms", "say=started");
    assert_turned_away(&hasty, "isolated");
    let ordinary = host.computing("--name ordinary");
    assert!(!ordinary.stderr().contains("waiting"));

    let suspect = host.run(&format!("--name suspect {PATIENT}"), "neighbour");
    suspect.expect("isolated");
    host.start_again("--gpu 0");
    assert_computes(&suspect);
    host.tenant_once("suspect", |it| it["cell"].is_string() && it["clients"][0].is_object());
}

#[test]
fn orders_that_were_lifted_keep_nobody_from_starting_with_no_daemon() {
    let (_kept, host) = Host::keeping(Gpu::setup(), "--gpu 0");
    for order in ["gpu cordon 0", "tenant isolate web", "gpu uncordon 0", "tenant release web"] {
        host.order(order);
    }
    kill_daemon(&host);
    assert!(!host.computing("--name web").stderr().contains("waiting"));
}

#[test]
fn an_order_that_may_be_the_tenant_s_only_delays_it() {
    let (_kept, host) = Host::keeping(Gpu::setup(), "--gpu 0");
    kill_daemon(&host);
    let namesake = json!({"restricted": [{"name": "web", "project": "shop"}]}).to_string();
    for (orders, options, doubt) in [
        (&*namesake, PATIENT, "may be meant for this one"),
        ("{\"cordon\": ", "--start-timeout 1s", "cannot read the orders"),
    ] {
        fs::write(orders_file(&host), orders).unwrap();
        let tenant = host.computing(&format!("--name web {options}"));
        assert!(tenant.stderr().contains(doubt));
    }
    fs::remove_file(orders_file(&host)).unwrap();
    nix::unistd::mkfifo(&orders_file(&host), nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert_computes(&host.computing("--start-timeout 200ms"));
}

#[test]
fn an_order_that_comes_while_the_probe_runs_is_obeyed() {
    let gpu = Gpu::start();
    gpu.daemon().signal(Signal::SIGSTOP);
    let tenant = gpu.shim(&format!("run {PATIENT} -- tenant say=started")).start();
    tenant.child();
    let orders = gpu.pipe_directory().join(STANDING_ORDERS);
    fs::write(&orders, json!({"cordon": "cordoned just now"}).to_string()).unwrap();
    gpu.daemon().signal(Signal::SIGCONT);
    tenant.expect("cordoned just now");
    assert_eq!(tenant.stdout(), "");
    fs::remove_file(orders).unwrap();
    assert_eq!(tenant.wait(), 0);
}

#[test]
fn a_socket_that_may_not_be_used_leaves_the_orders_in_force() {
    needs_root!();
    let host = Host::start(Gpu::setup(), "--gpu 0");
    host.order("gpu cordon 0");
    // A daemon that runs would replace the socket with one that all may use.
    pause_daemon(&host);
    let socket = root(&host.gpu).join("0").join(SOCKET);
    fs::set_permissions(socket, fs::Permissions::from_mode(0o600)).unwrap();
    let mut command = host.gpu.shim("run --start-timeout 200ms -- tenant say=started");
    command.uid(1000);
    let tenant = host.attach("0", command);
    assert_turned_away(&tenant, "cordoned");
    assert!(tenant.stderr().contains("Permission denied"));
    host.daemon.signal(Signal::SIGCONT);
}

#[test]
fn a_path_too_long_for_the_daemon_s_socket_still_leads_to_it() {
    let host = Host::start(Gpu::setup(), REFUSING);
    earn_refusal(&host, "culprit");
    // The control socket's path has the 107 bytes that fit, and the daemon's one more.
    let length = 107 - "/control".len() - root(&host.gpu).join("").as_os_str().len();
    let alias = "d".repeat(length);
    symlink("0", root(&host.gpu).join(&alias)).unwrap();
    let run = |name| host.gpu.shim(&format!("run --name {name} -- tenant say=started idle"));
    assert_turned_away(&host.attach(&alias, run("culprit")), "refuses");
    host.order("gpu cordon 0");
    let _waiting = host.attach(&alias, run("waiting"));
    host.tenant_once("waiting", |it| it["waiting"].is_string());
}
