//! `--method fault`, which lets departures do their harm.

use mps_shim_tests::{Spawn, needs_simulator};

use super::{ONCE, idle_gpu, report};

#[test]
fn every_way_hurts_without_the_shim_and_none_with_it() {
    needs_simulator!();
    // The user's own settings reach none of its processes.
    let gpu = idle_gpu()
        .env("MPS_SHIM_STOP_TIMEOUT", "soon")
        .env("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "0=1M")
        .start();
    let (status, report) = report(&mut gpu.shim(&format!("drill --method fault --json {ONCE}")));
    assert_eq!((status, &report["verdict"]), (0, &"protected".into()), "{report:#}");
    let ways = report["ways"].as_array().unwrap();
    assert_eq!(ways.len(), 6);
    for way in ways.iter().filter(|way| way["skipped"].is_null()) {
        assert_eq!([&way["without_shim"]["hurt"], &way["with_shim"]["hurt"]], [1, 0], "{way:#}");
        assert_eq!(way["with_shim"]["departures"], 1);
    }
}

#[test]
fn a_control_that_hurts_nobody_is_inconclusive() {
    needs_simulator!();
    let gpu = idle_gpu().env("MPS_SIM_HARMLESS", "1").start();
    let done = gpu.shim("drill --method fault --way Exit --rounds 1 --control-rounds 1").finish();
    assert_eq!(done.status, 1, "{done:?}");
    for text in ["Simulated GPU", "driver 580", "the control hurt nobody", "Verdict: inconclusive"]
    {
        assert!(done.stdout.contains(text), "{text}: {done:?}");
    }
}

#[test]
fn a_driver_that_loads_no_agent_is_unprotected() {
    needs_simulator!();
    let gpu = idle_gpu().env("MPS_SIM_NO_INJECTION", "1").start();
    let (status, report) =
        report(&mut gpu.shim(&format!("drill --method fault --json --way kill {ONCE}")));
    assert_eq!((status, &report["verdict"]), (1, &"unprotected".into()), "{report:#}");
}

#[test]
fn it_warns_that_the_gpu_may_need_a_reset() {
    let gpu = idle_gpu().start();
    for command in ["drill --help", "drill --method fault --way exit --rounds 1 --control-rounds 1"]
    {
        let done = gpu.shim(command).finish();
        assert!((done.stdout + &done.stderr).contains("Xid 109"), "{command}");
    }
}

#[test]
fn it_leaves_other_gpus_alone() {
    needs_simulator!();
    let gpu = idle_gpu().gpus(2).start();
    let bystander = gpu.tenant("open=0 neighbour").start();
    bystander.expect("progress");
    let (status, report) =
        report(&mut gpu.shim(&format!("drill --method fault --json --gpu 1 --way stop {ONCE}")));
    assert_eq!(
        (status, &report["gpu"]["uuid"]),
        (0, &gpu.uuids()[1].as_str().into()),
        "{report:#}"
    );
    bystander.skip_output();
    bystander.expect("progress");
}
