//! `run` on a terminal, which `script` provides.

use mps_shim_tests::{Gpu, Process, Spawn};

use crate::init::no_gpu;

const CONTROL_C: &str = "\x03";
const CONTROL_Z: &str = "\x1a";

pub fn on_a_terminal(place: &Gpu, line: &str) -> Process {
    let mut script = place.command("script");
    script
        .args(["--quiet", "--return", "--command", line, "/dev/null"])
        .env("SHELL", "/bin/sh")
        .env("TERM", "dumb")
        .start()
}

#[test]
fn control_c_reaches_the_workload_once() {
    let place = no_gpu();
    let terminal = on_a_terminal(
        &place,
        "exec mps-shim -- tenant handle=INT say=up await-signal sleep=200 exit=8",
    );
    terminal.expect("up");
    terminal.send(CONTROL_C);
    assert_eq!(terminal.wait(), 8);
    assert_eq!(terminal.stdout().matches("handled INT").count(), 1);
}

#[test]
fn a_shell_below_the_shim_has_job_control() {
    let place = no_gpu();
    let terminal =
        on_a_terminal(&place, "exec unshare -rpf --mount-proc mps-shim -- bash --norc -i");
    suspend_job_and_resume(&terminal, "tenant");
}

#[test]
fn the_shim_is_one_job_to_the_shell_above_it() {
    let place = no_gpu();
    suspend_job_and_resume(&on_a_terminal(&place, "exec bash --norc -i"), "mps-shim -- tenant");
}

/// The typed line is echoed too, so each cue differs from the words that cause it.
fn suspend_job_and_resume(terminal: &Process, tenant: &str) {
    terminal.send(&format!("{tenant} handle=CONT say=u''p await-signal wait exit=6"));
    terminal.expect("up\r");
    terminal.send(CONTROL_Z);
    terminal.expect("Stopped");
    terminal.send("fg; exit");
    terminal.expect("waiting");
    terminal.send("a line, which only the foreground may read");
    assert_eq!(terminal.wait(), 6);
}

#[test]
fn a_workload_gets_the_terminal_when_it_needs_it_and_the_caller_gets_it_back() {
    let place = no_gpu();
    let line =
        "mps-shim -- sh -c 'read a </dev/tty; echo first=$a' </dev/null; read b; echo second=$b";
    let terminal = on_a_terminal(&place, line);
    terminal.send("one");
    terminal.expect("first=one");
    terminal.send("two");
    terminal.expect("second=two");
}
