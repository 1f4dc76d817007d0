//! What ordinary images and their entrypoints do below the shim.

use std::os::unix::net::UnixDatagram;
use std::process::Command;

use mps_shim_tests::{Gpu, Signal, Spawn, deadline, needs_root, wrapped};

use crate::engine::has;
use crate::init::{no_gpu, script};

#[test]
fn another_user_can_reopen_the_standard_streams_and_has_a_home_of_its_own() {
    needs_root!();
    let place = no_gpu();
    let logs = "echo home=$HOME >/dev/stdout; echo logged >/dev/stderr; cat /dev/stdin";
    let homes = [("54321", "/root", "/"), ("daemon", "/root", "/usr/sbin"), ("54321", "/w", "/w")];
    for (user, before, after) in homes {
        let run = script(&place, &format!("--user {user}"), logs).env("HOME", before).finish();
        assert_eq!((run.status, run.stdout), (0, format!("home={after}\n")), "{}", run.stderr);
        assert!(run.stderr.contains("logged"));
    }
}

#[test]
fn a_user_given_with_no_group_has_its_supplementary_ones() {
    needs_root!();
    let place = no_gpu();
    let groups = place.directory().join("group");
    std::fs::write(&groups, "daemon:x:1:\nvideo:x:44:daemon\n").unwrap();
    let mount = ["unshare", "--mount", "sh", "-ec", r#"mount --bind "$0" /etc/group; exec "$@""#];
    let wrapper = [&mount[..], &[groups.to_str().unwrap()]].concat();
    for (user, expected) in [("daemon", "1 44\n"), ("daemon:1", "1\n")] {
        let shim = place.shim(&format!("run --user {user} -- id -G"));
        assert_eq!(wrapped(&wrapper, &shim).finish().stdout, expected);
    }
}

#[test]
fn another_user_is_signalled_without_the_kill_capability() {
    needs_root!();
    let place = no_gpu();
    let cases = [
        ("--user 1000 --stop-timeout 50s -- tenant handle=TERM,5 idle", 5),
        ("--stop-timeout 300ms -- tenant setuid=1000 ignore=TERM idle", 137),
    ];
    for (words, status) in cases {
        let shim = place.shim(&format!("run {words}"));
        let shim = wrapped(&["setpriv", "--bounding-set", "-kill"], &shim).start();
        shim.expect_stdout("idle");
        shim.signal(Signal::SIGTERM);
        assert_eq!(shim.wait(), status);
        assert!(!shim.stderr().contains("ERROR"), "{}", shim.stderr());
    }
}

#[test]
fn a_program_below_an_init_and_a_shell_gets_the_stop_signal_once() {
    if !has(&["tini --version"]) {
        return;
    }
    let place = no_gpu();
    for init in ["tini -s -g --", "tini -s --", "timeout 10m"] {
        let mut shim = place.shim(&format!("run --stop-timeout 50s -- {init} sh -c"));
        let shim = shim.arg("tenant handle=TERM say=up await-signal sleep=700; true").start();
        shim.expect_stdout("up");
        shim.signal(Signal::SIGTERM);
        assert_eq!(shim.wait(), 143);
        assert_eq!(shim.stdout().matches("handled TERM").count(), 1, "{init}");
    }
}

#[test]
fn every_signal_that_can_be_caught_is_forwarded() {
    let uncatchable = [libc::SIGKILL, libc::SIGSTOP, 32, 33];
    let own = [libc::SIGTERM, libc::SIGCHLD];
    let signals = (1..=64).filter(|it| !uncatchable.contains(it) && !own.contains(it));
    let signals: Vec<_> = signals.map(|signal| signal.to_string()).collect();
    let traps =
        r#"for s; do trap "echo got $s." $s; done; echo up; sleep 600 & while :; do wait; done"#;
    let place = no_gpu();
    let shim = script(&place, "--stop-on TERM", traps).arg("sh").args(&signals).start();
    shim.expect_stdout("up");
    for signal in signals {
        Command::new("sh").arg("-c").arg(format!("kill -{signal} {}", shim.pid())).finish();
        shim.expect_stdout(&format!("got {signal}."));
    }
}

#[test]
fn readiness_can_wait_for_the_workload_s_own_word() {
    let place = no_gpu();
    let path = place.directory().join("manager");
    let manager = UnixDatagram::bind(&path).unwrap();
    manager.set_read_timeout(Some(deadline())).unwrap();
    let next_message = || {
        let mut message = [0; 100];
        let length = manager.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..length]).into_owned()
    };
    let steps = "notify=STATUS=loading wait notify=READY=1 idle";
    let mut shim = place.shim(&format!("run --wait-for-ready -- tenant {steps}"));
    let shim = shim.env("NOTIFY_SOCKET", &path).start();
    let health = || place.shim(&format!("health --shim {}", shim.pid())).finish().status;
    assert_eq!((next_message().as_str(), health()), ("STATUS=loading", 1));
    shim.send("go");
    assert_eq!((next_message().as_str(), health()), ("READY=1", 0));
}

#[test]
fn an_entrypoint_that_spoils_the_memory_limit_is_warned_of() {
    const LIMIT: &str = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT";
    let gpu = Gpu::start();
    let changes =
        [("export $0=2G", 1), ("export $0=9=2G", 1), ("unset $0", 1), ("export $0=0=3G", 0)];
    for (change, warnings) in changes {
        let mut shim = script(&gpu, "", &format!("{change}; exec tenant open"));
        let log = shim.arg(LIMIT).env(LIMIT, "0=4G").finish().stderr;
        let is_warning = |line: &&str| line.contains("WARN") && line.contains(LIMIT);
        assert_eq!(log.lines().filter(is_warning).count(), warnings, "{change}: {log}");
    }
}
