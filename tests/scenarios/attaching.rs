//! A client that dies in its handshake leaves the server closed to newcomers for good.
//! A stopped server holds each client there for as long as a scenario needs.

use std::process::Command;
use std::time::{Duration, Instant};

use mps_shim_tests::{
    Gpu, Process, Signal, Spawn, eventually, in_pid_namespace, is_stopped, needs_root, signal,
};

struct Paused {
    gpu: Gpu,
    server: i32,
}

impl Paused {
    /// Returns once `client`, told to go on, has been handed to the stopped server.
    fn with(client: impl FnOnce(&Gpu) -> Command) -> (Self, Process) {
        let paused = Self::ready();
        let client = client(&paused.gpu).start();
        client.expect_stdout("waiting");
        paused.hold(|| client.send("go"));
        (paused, client)
    }

    fn ready() -> Self {
        let gpu = Gpu::start();
        gpu.await_recovery();
        Self { server: gpu.server_pid(), gpu }
    }

    fn hold<T>(&self, attach: impl FnOnce() -> T) -> T {
        // An answer comes after all that the daemon has logged so far.
        self.gpu.server_status();
        self.gpu.daemon().expect("Cmd:get_server_status");
        self.gpu.daemon().skip_output();
        signal(self.server, Signal::SIGSTOP);
        let client = attach();
        self.gpu.daemon().expect("NEW CLIENT");
        client
    }

    /// A client that is going to die in its handshake has the time to do so first.
    fn resume_after(&self, client: &Process) -> i32 {
        client.wait_at_most(Duration::from_millis(200));
        signal(self.server, Signal::SIGCONT);
        client.wait()
    }

    #[track_caller]
    fn assert_open(&self) {
        self.gpu.tenant("open").start().expect("opened");
    }
}

const STEPS: [&str; 2] = ["wait init idle", "init wait open idle"];

#[test]
fn a_bare_client_s_death_closes_the_server() {
    for steps in STEPS {
        let (paused, client) = Paused::with(|gpu| gpu.tenant(steps));
        client.signal(Signal::SIGTERM);
        client.wait();
        signal(paused.server, Signal::SIGCONT);
        let newcomer = paused.gpu.tenant("init").start();
        assert_eq!(newcomer.wait_at_most(Duration::from_secs(1)), None, "{steps}");
        assert!(paused.gpu.has_lost_a_newcomer());
    }
}

#[test]
fn a_stop_lets_a_client_finish_its_handshake() {
    for steps in STEPS {
        let run = format!("run --mps off --stop-timeout 50s --log-level debug -- tenant {steps}");
        let (paused, shim) = Paused::with(|gpu| gpu.shim(&run));
        shim.expect_stderr("an agent connected");
        shim.signal(Signal::SIGTERM);
        assert_eq!(paused.resume_after(&shim), 143);
        paused.assert_open();
    }
}

#[test]
fn a_client_gives_a_slow_supervisor_time_to_learn_of_it_and_then_goes_on() {
    let gpu = Gpu::start();
    gpu.await_recovery();
    let shim = gpu.shim("run --mps off -- tenant wait init").start();
    shim.expect_stdout("waiting");
    shim.signal(Signal::SIGSTOP);
    eventually("the supervisor has stopped", || is_stopped(shim.pid()));
    let began = Instant::now();
    shim.send("go");
    shim.expect_stdout("initialized");
    // Load can only lengthen this.
    assert!(began.elapsed() >= Duration::from_millis(500));
    shim.signal(Signal::SIGCONT);
    assert_eq!(shim.wait(), 0);
}

#[test]
fn a_client_that_ignores_the_stop_is_not_frozen_in_its_handshake() {
    let options = "--mps off --stop-timeout 3s --drain-timeout 3s --log-level debug";
    let run = format!("run {options} -- tenant ignore=TERM wait init idle");
    let (_paused, shim) = Paused::with(|gpu| gpu.shim(&run));
    shim.expect_stderr("an agent connected");
    shim.signal(Signal::SIGTERM);
    assert_eq!(shim.wait(), 137);
    assert!(shim.stderr().contains(r#"how="drained""#), "{}", shim.stderr());
}

#[test]
fn an_exit_lets_another_thread_finish_its_handshake() {
    let steps = "handle=USR1,5 pid wait init idle";
    let (paused, shim) = Paused::with(|gpu| gpu.shim(&format!("run --mps off -- tenant {steps}")));
    signal(shim.expect_number("pid "), Signal::SIGUSR1);
    // Past the time for which an exit waits on a driver that is not up.
    shim.wait_at_most(Duration::from_millis(300));
    assert_eq!(paused.resume_after(&shim), 5);
    paused.assert_open();
}

#[test]
fn a_stop_at_the_gate_lets_the_probe_finish_its_handshake() {
    let paused = Paused::ready();
    let shim = paused.hold(|| paused.gpu.shim("run --mps require -- tenant say=started").start());
    shim.signal(Signal::SIGTERM);
    assert_eq!(paused.resume_after(&shim), 143);
    assert_eq!(shim.stdout(), "");
    paused.assert_open();
}

#[test]
fn pid_1_outlasts_the_handshake_of_its_probe() {
    needs_root!();
    let paused = Paused::ready();
    let shim = paused.gpu.shim("run --mps require -- tenant say=started");
    let container = paused.hold(|| in_pid_namespace(&shim).start());
    signal(container.child(), Signal::SIGTERM);
    assert_eq!(paused.resume_after(&container), 143);
    paused.assert_open();
}

#[test]
fn the_gate_outwaits_a_slow_server_with_the_same_probe() {
    let paused = Paused::ready();
    let run = "run --mps require --start-timeout forever -- tenant open";
    let shim = paused.hold(|| paused.gpu.shim(run).start());
    shim.expect_stderr("waiting for MPS");
    assert_eq!(paused.resume_after(&shim), 0);
    paused.assert_open();
}

#[test]
fn the_resident_probe_finishes_its_handshake_when_the_workload_ends() {
    let paused = Paused::ready();
    let run = "run --mps off --resident-probe -- tenant wait";
    let shim = paused.hold(|| paused.gpu.shim(run).start());
    shim.send("go");
    assert_eq!(paused.resume_after(&shim), 0);
    paused.assert_open();
}
