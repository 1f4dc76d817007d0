//! What the witness makes of departures.

use std::os::unix::process::CommandExt;

use mps_shim_tests::{Spawn, harmless, is_real_gpu, needs_root, needs_simulator, wrapped};

use super::{ONCE, idle_gpu, path_with_dmesg, report};

#[test]
fn every_way_is_exposed_without_the_shim_and_none_with_it() {
    harmless();
    // The user's own settings reach none of its processes.
    let gpu = idle_gpu()
        .env("MPS_SHIM_STOP_TIMEOUT", "soon")
        .env("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "0=1M")
        .start();
    let ways = if is_real_gpu() { "" } else { "--way stop,kill,segfault,exit" };
    let (status, report) = report(&mut gpu.shim(&format!("drill --json {ONCE} {ways}")));
    assert_eq!((status, &report["verdict"]), (0, &"protected".into()), "{report:#}");
    assert_eq!(report["method"], "witness");
    for way in report["ways"].as_array().unwrap().iter().filter(|way| way["skipped"].is_null()) {
        let [bare, shim] = [&way["without_shim"], &way["with_shim"]];
        assert_eq!([&bare["exposed"], &shim["exposed"]], [1, 0], "{way:#}");
        assert_eq!([&bare["hurt"], &shim["hurt"]], [0, 0], "{way:#}");
        let [bare, shim] = [bare, shim].map(|side| side["least_margin_seconds"].as_f64().unwrap());
        assert!((-0.85..0.0).contains(&bare) && shim > 0.0, "{way:#}");
    }
}

/// A simulated exit does not block, so there the shim's own death exposes the victim.
#[test]
fn exposed_containers_hurt_nobody() {
    needs_simulator!();
    let gpu = idle_gpu().start();
    let (status, report) =
        report(&mut gpu.shim(&format!("drill --json --way container,container-fork {ONCE}")));
    assert_eq!(status, 1, "{report:#}");
    for way in report["ways"].as_array().unwrap().iter().filter(|way| way["skipped"].is_null()) {
        for side in [&way["without_shim"], &way["with_shim"]] {
            assert_eq!([&side["exposed"], &side["hurt"]], [1, 0], "{way:#}");
        }
    }
}

#[test]
fn a_driver_that_loads_no_agent_is_unprotected_and_unharmed() {
    needs_simulator!();
    let gpu = idle_gpu().env("MPS_SIM_NO_INJECTION", "1").start();
    let (status, report) = report(&mut gpu.shim(&format!("drill --json --way kill {ONCE}")));
    assert_eq!((status, &report["verdict"]), (1, &"unprotected".into()), "{report:#}");
    let shim = &report["ways"][0]["with_shim"];
    assert_eq!([&shim["exposed"], &shim["hurt"]], [1, 0]);

    let done = gpu.shim("drill --way stop --queue 2s").finish();
    assert!(done.status == 69 && done.stderr.contains("did not load the shim's agent"), "{done:?}");
}

#[test]
fn nothing_is_killed_with_a_long_queue() {
    harmless();
    let gpu = idle_gpu().start();
    let (status, report) =
        report(&mut gpu.shim("drill --json --queue 2s --kernel 100ms --rounds 1"));
    assert_eq!((status, &report["verdict"]), (1, &"inconclusive".into()), "{report:#}");
    assert_eq!(report["kernel_seconds"], 0.1);
    for way in report["ways"].as_array().unwrap() {
        let is_drained = way["way"] == "stop" || way["way"] == "exit";
        let reason = &way[if is_drained { "control_skipped" } else { "skipped" }];
        assert!(reason.as_str().unwrap().contains("over 1.5s"), "{way:#}");
        assert_eq!(way["without_shim"]["departures"], 0);
        assert_eq!(way["with_shim"]["departures"], u8::from(is_drained));
        assert!(if is_drained {
            way["with_shim"]["exposed"] == 0
        } else {
            way["verdict"] == "skipped"
        });
    }
}

#[test]
fn a_terminal_gets_progress_and_a_timeline() {
    needs_simulator!();
    let gpu = idle_gpu().start();
    let line = format!("stty cols 100 rows 40; mps-shim drill --way kill {ONCE}");
    let mut script = gpu.command("script");
    script.args(["--quiet", "--return", "--command", &line, "/dev/null"]);
    script.env("TERM", "xterm").env("SHELL", "/bin/sh").env_remove("NO_COLOR");
    let terminal = script.env("PATH", path_with_dmesg(&gpu, "true")).start();
    assert_eq!(terminal.wait(), 0);
    let shown = terminal.stdout();
    for text in ["1/2", "SIGKILL, with the shim", "xxxx", "━━━━", "●", "\x1b[32m", "no new Xid"]
    {
        assert!(shown.contains(text), "{text}: {shown}");
    }
    assert!(!shown.contains("Xid 109"), "{shown}");
}

#[test]
fn container_ways_are_skipped_where_namespaces_are_forbidden() {
    harmless();
    needs_root!();
    let gpu = idle_gpu().start();
    let drill = gpu.shim("drill --json --way container,container-fork");
    let (status, report) = report(&mut wrapped(&["setpriv", "--bounding-set=-sys_admin"], &drill));
    assert_eq!((status, &report["verdict"]), (1, &"inconclusive".into()));
    for way in [&report["ways"][0], &report["ways"][1]] {
        assert!(way["skipped"].as_str().unwrap().contains("not permitted"), "{way:#}");
    }
}

#[test]
fn container_ways_are_skipped_where_no_memory_is_shared_with_them() {
    needs_simulator!();
    let gpu = idle_gpu().env("MPS_SIM_FAIL", "cuIpcOpenMemHandle_v2=1").start();
    let (_, report) = report(&mut gpu.shim("drill --json --way container"));
    assert!(report["ways"][0]["skipped"].as_str().unwrap().contains("pid namespace"), "{report:#}");
}

#[test]
fn it_needs_no_root() {
    needs_simulator!();
    needs_root!();
    let gpu = idle_gpu().env("TMPDIR", "/tmp").start();
    for options in ["--way kill", "--method fault --way kill,container"] {
        let mut drill = gpu.shim(&format!("drill --json {options} {ONCE}"));
        let (status, report) = report(drill.uid(1000).gid(1000));
        assert_eq!(status, 0, "{report:#}");
    }
}
