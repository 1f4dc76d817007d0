//! `run` as an init, with no CUDA.

use std::fs;
use std::process::Command;

use mps_shim_tests::{
    Daemon, Gpu, Signal, Spawn, children, eventually, in_pid_namespace, is_alive, needs_root,
    needs_simulator, signal, wrapped,
};

pub fn no_gpu() -> Gpu {
    Gpu::setup().daemon(Daemon::NotStarted).env("MPS_SHIM_MPS", "off").start()
}

pub fn script(place: &Gpu, options: &str, script: &str) -> Command {
    let mut command = place.shim(&format!("run {options} -- sh -c"));
    command.arg(script);
    command
}

#[test]
fn the_status_is_the_workloads() {
    let place = no_gpu();
    assert_eq!(script(&place, "", "exit 42").finish().status, 42);
    assert_eq!(script(&place, "", "kill -USR1 $$").finish().status, 138);
    assert_eq!(script(&place, "", "kill -40 $$").finish().status, 168);
    assert_eq!(place.shim("-- no-such-program").finish().status, 127);
    assert_eq!(place.shim("-- /etc/passwd").finish().status, 126);
}

#[test]
fn standard_output_is_the_workloads_alone() {
    assert_eq!(
        no_gpu().shim("run --log-level debug echo own --mps").finish().stdout,
        "own --mps\n"
    );
}

#[test]
fn the_workload_inherits_what_the_shim_did() {
    let place = no_gpu();
    let unusual = ["env", "--ignore-signal=PIPE,HUP,CHLD", "--block-signal=USR2,TERM"];
    let signals = "grep -E ^Sig(Blk|Ign) /proc/self/status";
    for wrapper in [&unusual[..], &["env"]] {
        let bare = wrapped(wrapper, place.command("env").args(signals.split(' '))).finish();
        let shimmed = wrapped(wrapper, &place.shim(&format!("-- {signals}"))).finish();
        assert_eq!((shimmed.status, shimmed.stdout), (0, bare.stdout));
    }

    let rearranged = ["sh", "-c", r#"exec "$@" 7</dev/null <&-"#, "sh"];
    let bare = wrapped(&rearranged, place.command("ls").arg("/proc/self/fd")).finish();
    assert_eq!(
        wrapped(&rearranged, &place.shim("-- ls /proc/self/fd")).finish().stdout,
        bare.stdout
    );

    let (bare, shimmed) =
        (place.command("env").finish().stdout, place.shim("-- env").finish().stdout);
    let added = shimmed.lines().filter(|line| !bare.lines().any(|known| known == *line));
    let mut added: Vec<_> = added.filter_map(|line| line.split('=').next()).collect();
    added.sort_unstable();
    assert_eq!(added, ["CUDA_INJECTION64_PATH", "MPS_SHIM_LINK", "MPS_SHIM_PID", "NOTIFY_SOCKET"]);
}

#[test]
fn other_signals_are_forwarded_and_the_stop_signal_is_sent_once() {
    let place = no_gpu();
    let steps = "handle=HUP handle=USR1,9 handle=QUIT idle";
    let shim =
        place.shim(&format!("run --stop-signal quit --stop-timeout 50s -- tenant {steps}")).start();
    shim.expect_stdout("idle");
    shim.signal(Signal::SIGHUP);
    shim.expect("handled HUP");
    shim.signal(Signal::SIGTERM);
    shim.expect("handled QUIT");
    shim.signal(Signal::SIGINT);
    shim.signal(Signal::SIGHUP);
    shim.expect("handled HUP");
    shim.signal(Signal::SIGUSR1);
    let run = shim.finish();
    assert_eq!((run.status, run.stdout.matches("handled QUIT").count()), (9, 1));
}

#[test]
fn orphans_are_reaped_as_pid_1_and_as_a_subreaper() {
    let place = no_gpu();
    let command = script(&place, "", "for i in 1 2 3; do (tenant idle &); done; read line");
    for (mut command, is_init) in [(in_pid_namespace(&command), true), (command, false)] {
        let process = command.start();
        (0..3).for_each(|_| drop(process.expect_stdout("idle")));
        let shim = if is_init { process.child() } else { process.pid() };
        eventually("the shim has adopted them", || children(shim).len() == 4);
        let is_orphan = |pid: &i32| fs::read(format!("/proc/{pid}/comm")).unwrap() == b"tenant\n";
        children(shim)
            .into_iter()
            .filter(is_orphan)
            .for_each(|orphan| signal(orphan, Signal::SIGKILL));
        eventually("no zombie is left", || children(shim).len() == 1);
    }
}

#[test]
fn every_descendant_is_asked_and_waited_for() {
    let place = no_gpu();
    let daemon =
        "setsid tenant handle=TERM say=up await-signal sleep=200 say=finished & read line; exit 4";
    let command = script(&place, "--stop-timeout 50s", daemon);
    // The last keeps the outer namespace's /proc, whose pids are not the shim's.
    let foreign_proc =
        wrapped(&["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"], &command);
    for mut command in [in_pid_namespace(&command), command, foreign_proc] {
        let shim = command.start();
        shim.expect_stdout("up");
        let run = shim.finish();
        assert_eq!((run.status, run.stdout.lines().last()), (4, Some("finished")));
    }
}

#[test]
fn the_stop_signal_spares_the_main_processs_workers() {
    let place = no_gpu();
    let shim = place
        .shim("run --stop-timeout 50s -- tenant fork handle=TERM say=up await-signal wait")
        .start();
    let worker = shim.expect_number("forked ");
    shim.expect_stdout("up");
    shim.signal(Signal::SIGTERM);
    shim.expect_stdout("waiting");
    assert!(is_alive(worker));
    assert_eq!(shim.finish().status, 0);
    assert!(!is_alive(worker));
}

#[test]
fn what_ignores_the_signal_is_killed_at_the_deadline() {
    let shim = no_gpu().shim("run --stop-timeout 200ms -- tenant ignore=TERM fork idle").start();
    let child = shim.expect_number("forked ");
    shim.signal(Signal::SIGTERM);
    assert_eq!(shim.wait(), 137);
    assert!(!is_alive(child));
}

#[test]
fn a_blocked_log_does_not_stall_a_stop() {
    let place = no_gpu();
    let shim = script(
        &place,
        "--stop-timeout 200ms",
        "trap '' TERM; timeout 0.3 yes >&2; echo $PPID; yes >&2",
    );
    let fifo = place.directory().join("log-pipe");
    let unread = r#"mkfifo "$0"; exec "$@" 2<>"$0""#;
    let shim = wrapped(&["sh", "-c", unread, fifo.to_str().unwrap()], &shim).start();
    shim.expect_stdout(&shim.pid().to_string());
    shim.signal(Signal::SIGTERM);
    assert_eq!(shim.wait(), 137);
}

#[test]
fn the_workload_runs_as_the_user_given() {
    needs_root!();
    assert_eq!(script(&no_gpu(), "--user 1234:99", "id -u; id -G").finish().stdout, "1234\n99\n");
}

#[test]
fn a_stop_signal_is_not_lost_while_pid_1_starts() {
    needs_simulator!();
    let place = no_gpu();
    let daemon = format!("daemon --directory {}", place.directory().join("own").display());
    for (words, status) in [("run -- tenant idle", 143), (&daemon, 0)].repeat(5) {
        let container = in_pid_namespace(&place.shim(words)).start();
        let children = format!("/proc/{0}/task/{0}/children", container.pid());
        // The first sign that `main` runs. A look that comes late only proves less.
        let has_begun = |pid: &i32| {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
            let is_untouched = status.contains("SigBlk:\t0000000000000000")
                && status.contains("Threads:\t1\n")
                && !status.contains("S (sleeping)");
            status.starts_with("Name:\tmps-shim") && !is_untouched
        };
        let shim = loop {
            assert!(container.is_running());
            let pid = fs::read_to_string(&children).unwrap().trim().parse().ok();
            if let Some(pid) = pid.filter(has_begun) {
                break pid;
            }
        };
        signal(shim, Signal::SIGTERM);
        assert_eq!(container.wait(), status, "{words}");
    }
}
