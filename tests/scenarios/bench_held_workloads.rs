//! Python workloads, each stopped while the witness holds every one of its clients.

use std::fs;

use mps_shim_tests::{
    Gpu, Signal, Targets, Witness, descendants, harmless, is_real_gpu, publish, setting,
};

use crate::frameworks::{PYTHON_WORKLOADS, Workload, gpu_with_scripts};

/// So long that the shim never has to kill.
const OPTIONS: &str = "--start-timeout 2m --stop-timeout 40s --drain-timeout 20s --crash-hold 2s";
/// The simulator can run no framework.
const STAND_INS: [(&str, &str, &str); 2] =
    [("driver calls", "", "driver_calls.py"), ("SIGINT", "--stop-signal INT", "driver_calls.py")];

fn stop_each() {
    harmless();
    let (gpu, mut targets) = (gpu_with_scripts(), Targets::default());
    let (neighbours, witness) = (gpu.neighbours(2), gpu.witness());
    let only = setting("ONLY", String::new());
    let mut chosen = if is_real_gpu() { PYTHON_WORKLOADS.to_vec() } else { STAND_INS.to_vec() };
    chosen.retain(|(name, ..)| only.split(',').any(|word| name.contains(word.trim())));
    assert!(!chosen.is_empty(), "MPS_SHIM_TEST_ONLY names no workload: {only:?}");

    let python = if is_real_gpu() { "python" } else { "python3" };
    let start = |&(name, options, script): &(&'static str, &str, &str)| {
        let line = format!("WITNESS={} exec {python} {script}", witness.socket().display());
        let bare = Workload::bare(&gpu, &format!("unset GO; {line}"));
        (name, bare, Workload::under_shim(&gpu, &format!("{OPTIONS} {options}"), &line))
    };
    let started: Vec<_> = chosen.iter().map(start).collect();
    for (name, bare, protected) in &started {
        let (without, with) = (bare.warm(), protected.warm());
        let is_same = without.is_some() && without == with && bare.process.wait() == 0;
        targets.judge(
            is_same,
            format_args!("{name}: digest {with:?} under the shim, {without:?} bare"),
        );
        if !is_same {
            publish(bare.process.stderr() + &protected.process.stderr());
        }
    }
    neighbours.assert_unhurt();

    for (name, _, workload) in &started {
        let (is_met, finding) =
            stop(&gpu, &witness, workload).unwrap_or((false, "not stopped".into()));
        targets.judge(is_met, format_args!("{name}: {finding}"));
        if !is_met {
            publish(workload.process.stderr());
        }
        neighbours.assert_unhurt();
    }
    drop(started);
    drop(witness);
    neighbours.assert_unhurt();
    drop((neighbours, gpu));
    targets.assert_met();
}

/// Gives nothing, and sets it no work, unless all of its clients are held.
fn stop(gpu: &Gpu, witness: &Witness, workload: &Workload) -> Option<(bool, String)> {
    let (shim, mut clients) = (&workload.process, gpu.clients());
    let below = descendants(shim.pid());
    // A launcher such as torchrun may call `cuInit` and no more, and so can have no work.
    clients.retain(|&client| {
        below.contains(&client) && (witness.has_held(client) || has_context(client))
    });
    clients.sort_unstable();
    clients.dedup();
    if clients.is_empty() || !clients.iter().all(|&client| witness.has_held(client)) {
        publish(format_args!("  not all of the clients {clients:?} are held"));
        return None;
    }
    // The first has been waited for, but further ranks may still be warming up.
    (1..clients.len()).try_for_each(|_| workload.warm().map(drop))?;
    let ending = workload.end(shim.pid(), Signal::SIGTERM)?;
    let (log, hows) = (shim.stderr(), workload.all_logged("client left", "how"));
    let finding = format!(
        "{} held, left as {hows:?}, status {}, about {} ms queued, gone after {} ms",
        clients.len(),
        ending.status,
        ending.queued_ms,
        ending.took_ms
    );
    // Python dies of a SIGINT by its own hand, which is abrupt.
    let is_orderly = hows.iter().all(|how| ["drained", "exited", "abrupt"].contains(&how.as_str()));
    Some((is_orderly && hows.len() >= clients.len() && !log.contains("run out"), finding))
}

/// The driver starts a thread of this name for each context.
fn has_context(pid: i32) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let mut names =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("comm")).ok());
    names.any(|name| name.starts_with("cuda-EvtHandlr"))
}

#[test]
#[ignore = "a measurement, which on a real GPU needs PyTorch, JAX and CuPy"]
fn each_is_stopped_under_a_hold() {
    stop_each();
}
