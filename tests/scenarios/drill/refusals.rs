//! When the drill does not begin, or does not go on.

use std::fs;

use mps_shim_tests::{Gpu, Spawn, harmless, needs_simulator};

use super::{ONCE, idle_gpu, path_with_dmesg, report};

#[test]
fn it_refuses_a_gpu_in_use() {
    harmless();
    let gpu = Gpu::start();
    let neighbours = gpu.neighbours(1);
    let done = gpu.shim("drill").finish();
    assert_eq!(done.status, 69);
    assert!(done.stderr.contains("is in use"), "{done:?}");
    neighbours.assert_unhurt();
}

#[test]
fn a_neighbour_that_cannot_attach_ends_the_drill_with_the_cause() {
    needs_simulator!();
    let gpu = idle_gpu().env("MPS_SIM_FAIL", "cuInit=805").start();
    let done = gpu.shim("drill").finish();
    assert_eq!((done.status, done.stdout.as_str()), (69, ""));
    assert!(done.stderr.contains("805"), "{done:?}");
}

#[test]
fn a_victim_that_cannot_be_held_or_watched_is_never_set_to_work() {
    needs_simulator!();
    for (name, value, cause) in [
        ("MPS_SIM_NO_UVM", "1", "cannot be held"),
        ("MPS_SIM_FAIL", "cuIpcGetMemHandle=801", "cuIpcGetMemHandle"),
    ] {
        let gpu = idle_gpu().env(name, value).start();
        let done = gpu.shim("drill --way kill").finish();
        assert_eq!((done.status, done.stdout.as_str()), (69, ""));
        assert!(done.stderr.contains("did not start") && done.stderr.contains(cause), "{done:?}");
    }
}

#[test]
fn bad_options_are_refused() {
    harmless();
    let gpu = idle_gpu().start();
    for (options, status) in [
        ("--way gently", 125),
        ("--method gently", 125),
        ("--queue 1h", 125),
        ("--kernel 0", 125),
        ("--kernel 150ms --queue 200ms", 125),
        ("--rounds 0", 125),
        ("--gpu 99", 78),
    ] {
        assert_eq!(gpu.shim(&format!("drill {options}")).finish().status, status, "{options}");
    }
}

#[test]
fn it_stops_at_a_new_xid() {
    needs_simulator!();
    for (method, xid, departures) in [("witness", 31, 1), ("fault", 109, 1), ("fault", 31, 2)] {
        let gpu = idle_gpu().start();
        let script = format!(
            "echo '[1.0] NVRM: Xid (PCI:0000:53:00): 79, from long ago'
            [ -e $0.read ] && echo '[2.0] NVRM: Xid (PCI:0000:53:00): {xid}, pid=9'; touch $0.read"
        );
        let mut drill = gpu.shim(&format!("drill --json --method {method} --way kill {ONCE}"));
        let (status, report) = report(drill.env("PATH", path_with_dmesg(&gpu, &script)));
        let count = |side: &str| report["ways"][0][side]["departures"].as_u64().unwrap();
        assert_eq!(count("without_shim") + count("with_shim"), departures, "{report:#}");
        let (expected, verdict) =
            if departures == 1 { (69, "incomplete") } else { (0, "protected") };
        assert_eq!((status, &report["verdict"]), (expected, &verdict.into()));
        assert_eq!(report["health"]["new_xids"].as_array().unwrap().len(), 1);
    }
}

#[test]
fn it_says_when_it_cannot_read_the_kernel_log() {
    needs_simulator!();
    let gpu = idle_gpu().start();
    let path = path_with_dmesg(&gpu, "echo Operation not permitted >&2; exit 1");
    let done = gpu.shim(&format!("drill --way exit {ONCE}")).env("PATH", path).finish();
    assert_eq!(done.status, 0, "{done:?}");
    for text in ["Kernel log: could not be read", "not permitted", "Recovery action: None"] {
        assert!(done.stdout.contains(text), "{text}: {done:?}");
    }
}

#[test]
fn it_reads_the_recovery_action_before_and_after() {
    needs_simulator!();
    let gpu = idle_gpu().start();
    let action = gpu.directory().join("sim/recovery-action-0");
    let script = format!("[ -e $0.read ] && echo Reset >{}; touch $0.read", action.display());
    let mut drill = gpu.shim(&format!("drill --json --way exit {ONCE}"));
    let (status, report) = report(drill.env("PATH", path_with_dmesg(&gpu, &script)));
    assert_eq!((status, &report["health"]["recovery_action"]), (69, &"Reset".into()));

    assert!(fs::exists(action).unwrap());
    let done = gpu.shim("drill").finish();
    assert_eq!((done.status, done.stdout.as_str()), (69, ""));
    assert!(done.stderr.contains("recovery action"), "{done:?}");
}
