//! A drill that is interrupted or killed, or whose neighbour is hurt.

use std::fs::{self, File};
use std::time::{Duration, Instant};

use mps_shim_tests::{
    Gpu, Process, Signal, Spawn, descendants, eventually, harmless, is_alive, name,
    needs_simulator, signal, uses_gpu,
};

use super::idle_gpu;

fn start(gpu: &Gpu, options: &str) -> Process {
    gpu.shim(&format!("drill {options}")).env("TMPDIR", gpu.directory()).start()
}

/// Waits for a process in that role to have attached.
fn find(drill: &Process, role: &str) -> i32 {
    let is_wanted = |pid: &i32| {
        let words = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        words.contains(&format!("--role={role}"))
            && !words.contains("--crash-hold")
            && uses_gpu(*pid)
    };
    let mut found = None;
    eventually(&format!("a {role} runs"), || {
        found = descendants(drill.pid()).into_iter().find(is_wanted);
        found.is_some()
    });
    found.unwrap()
}

fn assert_no_files_are_left(gpu: &Gpu) {
    let names: Vec<_> =
        fs::read_dir(gpu.directory()).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert!(!names.iter().any(|name| name.to_string_lossy().starts_with("mps-shim")), "{names:?}");
}

#[test]
fn an_interrupted_drill_cleans_up() {
    harmless();
    let gpu = idle_gpu().start();
    let drill = start(&gpu, "--way kill --control-rounds 0 --rounds 1000");
    find(&drill, "victim");
    let below = descendants(drill.pid());
    let witness = below.iter().find(|&&pid| name(pid) == "mps-witness").unwrap();
    for pid in [drill.pid(), *witness] {
        assert!(!fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().contains("libcuda"));
    }
    drill.signal(Signal::SIGINT);
    assert_eq!(drill.wait(), 130);
    assert!(!below.into_iter().any(is_alive));
    assert_no_files_are_left(&gpu);
}

#[test]
fn all_that_a_killed_drill_started_ends_by_itself() {
    harmless();
    let gpu = idle_gpu().start();
    let drill = start(&gpu, "--way kill --control-rounds 0 --rounds 1000");
    find(&drill, "victim");
    let below = descendants(drill.pid());
    drill.signal(Signal::SIGKILL);
    eventually("all that it started has gone", || !below.iter().any(|&pid| is_alive(pid)));
    assert_no_files_are_left(&gpu);
}

/// The blow comes just after a bare victim has died with a second and a half of work queued.
#[test]
fn the_hold_and_the_server_outlive_the_drill() {
    needs_simulator!();
    for blow in [Signal::SIGKILL, Signal::SIGINT] {
        let (gpu, began) = (idle_gpu().start(), Instant::now());
        let drill = start(&gpu, "--way exit --queue 1500ms --control-rounds 1000");
        let (witness, below) = (find(&drill, "witness"), descendants(drill.pid()));
        let victim = find_victim_of(&below);
        eventually("the victim has died", || !victim.is_some_and(is_alive));
        // As one more of the drill's processes, this keeps the server up to tell of any fault.
        let input = File::options().write(true).open(format!("/proc/{witness}/fd/0")).unwrap();
        drill.signal(blow);
        signal(witness, Signal::SIGTERM);
        eventually("the hold has ended", || !uses_gpu(witness));
        assert!(began.elapsed() > Duration::from_millis(1500));

        // A fault would have poisoned the observer, which would keep newcomers out.
        let mut entries = fs::read_dir(gpu.directory()).unwrap().map(|entry| entry.unwrap().path());
        let pipes = entries.find(|path| path.join("witness").exists()).unwrap();
        let newcomer =
            gpu.tenant("init queue=1x1 sync").env("CUDA_MPS_PIPE_DIRECTORY", pipes).finish();
        assert!(newcomer.status == 0 && newcomer.stdout.contains("mps=true"), "{newcomer:?}");
        drop(input);
        eventually("all that it started has gone", || !below.iter().any(|&pid| is_alive(pid)));
    }
}

fn find_victim_of(below: &[i32]) -> Option<i32> {
    let words = |pid| fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    below.iter().copied().find(|&pid| words(pid).contains("--role=victim"))
}

#[test]
fn a_hurt_neighbour_ends_the_drill() {
    needs_simulator!();
    let gpu = idle_gpu().start();
    let drill = start(&gpu, "--way exit --control-rounds 1000");
    find(&drill, "witness");
    signal(find(&drill, "neighbour"), Signal::SIGKILL);
    let done = drill.finish();
    assert!(done.status == 69 && done.stderr.contains("a neighbour was hurt"), "{done:?}");
    assert!(done.stdout.contains("Verdict: incomplete"), "{done:?}");
}
