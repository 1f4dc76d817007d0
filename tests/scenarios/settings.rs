//! The options of `run`, as people type and mistype them.

use mps_shim_tests::Spawn;

use crate::init::no_gpu;

#[test]
fn bad_input_is_refused_with_its_cause_and_nothing_is_run() {
    let place = no_gpu();
    for (options, cause) in [
        ("--stop-timout 5s", "--stop-timeout"),
        ("--stop-timeout soon", "not a duration"),
        ("--stop-timeout 1e30", "not a duration"),
        ("--stop-on TERM,BOGUS", "\"BOGUS\" is not a signal"),
        ("--stop-on KILL", "cannot stop on SIGKILL"),
        ("--stop-signal 9", "no way to drain"),
        (
            "--stop-timeout 2s --drain-timeout 3s",
            "--drain-timeout (3s) is longer than --stop-timeout (2s)",
        ),
        ("--max-stop-timeout 1s", "--max-stop-timeout (1s)"),
        ("--heartbeat-interval 0", "`off`"),
        ("--on-fault explode", "exit, restart, report"),
    ] {
        let run = place.shim(&format!("run {options} -- echo ran")).finish();
        assert_eq!((run.status, run.stdout.as_str()), (125, ""), "{options}");
        assert!(run.stderr.contains(cause), "{options}: {}", run.stderr);
    }
    assert_eq!(place.shim("run").finish().status, 125);
}

#[test]
fn variables_work_as_people_type_them_and_options_outrank_them() {
    let mut shim = no_gpu().shim("run --drain-timeout 500ms -- true");
    shim.envs([
        ("MPS_SHIM_STOP_TIMEOUT", " 1.5 "),
        ("MPS_SHIM_DRAIN_TIMEOUT", "1s"),
        ("MPS_SHIM_STOP_ON", "sigterm, 1"),
        ("MPS_SHIM_ON_FAULT", " Report "),
        ("MPS_SHIM_RESIDENT_PROBE", "No"),
        ("MPS_SHIM_FAULT_GRACE", ""),
        ("MPS_SHIM_USER", " "),
    ]);
    let run = shim.finish();
    assert_eq!(run.status, 0, "{}", run.stderr);
    assert!(run.stderr.contains(
        "on SIGTERM or SIGHUP: ask the workload at once, drain its GPU work at 1s, kill at 1.5s"
    ));
}

#[test]
fn the_stop_fits_nomads_shorter_grace() {
    let run = no_gpu().shim("-- true").env("NOMAD_ALLOC_ID", "5f2c").finish();
    assert!(run.stderr.contains("kill at 4s"), "{}", run.stderr);
}

#[test]
fn the_json_log_is_json_throughout() {
    let run = no_gpu().shim("run --log-format JSON --").arg("no\nsuch \"program\"").finish();
    let lines: Vec<serde_json::Value> =
        run.stderr.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!((run.status, &lines.last().unwrap()["level"]), (127, &"ERROR".into()));
}

/// A verb's options are built late, when a doc comment on their struct would replace its summary.
#[test]
fn each_verb_s_help_begins_with_its_summary() {
    let gpu = no_gpu();
    let help = gpu.shim("--help").env("COLUMNS", "300").finish().stdout;
    let verbs = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let verbs: Vec<_> = verbs.map_while(|line| line.trim().split_once(' ')).collect();
    assert!(verbs.len() > 10, "{help}");
    for (verb, summary) in verbs.into_iter().filter(|(verb, _)| *verb != "help") {
        let own = gpu.shim(&format!("{verb} -h")).env("COLUMNS", "300").finish().stdout;
        assert!(own.starts_with(summary.trim()), "{verb}: {own}");
    }
}
