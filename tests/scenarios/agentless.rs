//! Clients that the agent does not reach: they are found, and held or frozen.

use std::fs;
use std::process::Command;

use mps_shim_tests::{
    Gpu, Signal, Spawn, children, in_pid_namespace, needs_root, signal, stage, wrapped,
};

use crate::departures::beside_neighbours;
use crate::init::script;

const NO_AGENT: &str = "env -u CUDA_INJECTION64_PATH tenant";

/// As in a Docker container, the shim can then neither list nor take another user's descriptors.
fn without_ptrace(shim: &Command) -> Command {
    wrapped(&["setpriv", "--bounding-set", "-sys_ptrace"], shim)
}

fn stop(gpu: &Gpu, shim: Command) -> (i32, String) {
    beside_neighbours(gpu, shim, |shim| {
        shim.expect_stdout("standing");
        shim.signal(Signal::SIGTERM);
    })
}

#[test]
fn one_that_is_held_may_end_as_it_likes_on_a_stop() {
    needs_root!();
    for (steps, expected) in [("", 143), ("handle=TERM,5", 5)] {
        let gpu = Gpu::start();
        let run = format!("run --crash-hold 1s -- {NO_AGENT} {steps} stand=40x10");
        let (status, log) = stop(&gpu, gpu.shim(&run));
        assert_eq!(status, expected, "{log}");
        assert!(log.contains("keeping its GPU memory"), "{log}");
    }
}

#[test]
fn one_that_is_held_may_be_killed() {
    needs_root!();
    let gpu = Gpu::start();
    let shim = script(&gpu, "--crash-hold 1s", &format!("{NO_AGENT} pid stand=40x10; exit 0"));
    beside_neighbours(&gpu, shim, |shim| {
        shim.expect_stdout("standing");
        shim.expect("it has no agent");
        signal(shim.expect_number("pid "), Signal::SIGKILL);
    });
}

#[test]
fn one_that_cannot_be_held_is_frozen_before_the_signal_can_reach_it() {
    needs_root!();
    let direct = format!("exec {NO_AGENT} stand=40x10");
    let passed_on = format!("trap 'kill $!; wait $!; exit' TERM; {NO_AGENT} stand=40x10 & wait");
    for entrypoint in [direct, passed_on] {
        let gpu = Gpu::start();
        let shim = script(&gpu, "--user 1000 --stop-timeout 50s --drain-timeout 1s", &entrypoint);
        let (status, log) = stop(&gpu, without_ptrace(&shim));
        assert_eq!(status, 143, "{log}");
        assert!(log.contains("client frozen"), "{log}");
    }
}

#[test]
fn another_user_s_process_that_has_no_gpu_is_not_frozen() {
    needs_root!();
    let gpu = Gpu::start();
    let shim = gpu.shim("run --mps off --user 1000 -- tenant thread:idle say=up idle");
    let shim = without_ptrace(&shim).start();
    shim.expect_stdout("up");
    shim.signal(Signal::SIGTERM);
    assert_eq!(shim.wait(), 143);
    assert!(!shim.stderr().contains("frozen"), "{}", shim.stderr());
}

#[test]
fn pid_1_covers_a_client_that_entered_its_namespace_and_waits_for_no_other_process() {
    needs_root!();
    for has_variables in [false, true] {
        let gpu = Gpu::start();
        let neighbours = gpu.neighbours(2);
        let entrypoint = "echo link $MPS_SHIM_LINK $CUDA_INJECTION64_PATH; exec sleep 600";
        let shim = script(&gpu, "--stop-timeout 5m --crash-hold 1s", entrypoint);
        let container = in_pid_namespace(&shim).start();
        let said = container.expect_stdout("link ");
        let target = container.child().to_string();
        let enter = |steps| wrapped(&["nsenter", "-t", &target, "-p", "-m"], &gpu.tenant(steps));
        let variables = ["MPS_SHIM_LINK", "CUDA_INJECTION64_PATH"].into_iter();
        let variables = variables.zip(said.split(' ').skip(1)).filter(|_| has_variables);
        let client = enter("stand=40x10").envs(variables).start();
        let shell = enter("ignore=TERM idle").start();
        client.expect_stdout("standing");
        shell.expect_stdout("idle");
        signal(container.child(), Signal::SIGTERM);
        assert_eq!(container.wait(), 143);
        neighbours.assert_unhurt();
        assert_eq!(container.stderr().contains(r#"how="drained""#), has_variables);
    }
}

#[test]
fn one_that_has_lost_all_its_cuda_variables_is_found_outside_mps() {
    let gpu = Gpu::start();
    let wrapper = "sleep 1.5; unset $(env | grep -o '^CUDA_[^=]*'); exec tenant open idle";
    let run = script(&gpu, "--mps require --crash-hold 100ms", wrapper).finish();
    assert_eq!(run.status, 69);
    assert!(run.stderr.contains("outside MPS"), "{}", run.stderr);
}

#[test]
fn one_is_found_by_polling_where_opens_cannot_be_watched() {
    needs_root!();
    for limit in ["max_inotify_instances", "max_inotify_watches"] {
        let gpu = Gpu::start();
        let shim = script(&gpu, "", &format!("read go; exec {NO_AGENT} open idle"));
        // The limit is that of the new user namespace alone.
        let limited = format!(r#"echo 0 >/proc/sys/user/{limit} && exec "$@""#);
        let mut shim = wrapped(&["unshare", "--map-root-user", "sh", "-c", &limited, "sh"], &shim);
        let shim = shim.start();
        shim.expect_stderr("cannot watch for opens of the GPU");
        shim.send("go");
        shim.expect_stderr("it has no agent");
    }
}

#[test]
fn finding_one_takes_no_second_look_at_strangers_nor_a_read_for_each_open() {
    needs_root!();
    const STRANGERS: usize = 300;
    let gpu = Gpu::start();
    let client = format!("{NO_AGENT} open idle");
    let shim = script(&gpu, "", &format!("{client} & read go; {client}"));
    // In a pid namespace, so that other scenarios add no strangers.
    let crowd = format!(r#"for i in $(seq {STRANGERS}); do sleep 600 & done; "$@"; exit"#);
    let host = in_pid_namespace(&wrapped(&["sh", "-c", &crowd, "sh"], &shim)).start();
    host.expect_stderr("it has no agent");
    let is_shim = |pid: &i32| fs::read(format!("/proc/{pid}/comm")).unwrap() == b"mps-shim\n";
    let shim = children(host.child()).into_iter().find(is_shim).unwrap();
    let reads = || -> usize {
        let counts = fs::read_to_string(format!("/proc/{shim}/task/{shim}/io")).unwrap();
        counts.lines().find_map(|line| line.strip_prefix("syscr: ")).unwrap().parse().unwrap()
    };
    // The simulator has no device node, so the shim watches the driver.
    let driver = stage().lib().join("libcuda.so.1");

    let before = reads();
    for _ in 0..100 * STRANGERS {
        fs::File::open(&driver).unwrap();
    }
    host.send("go");
    host.expect_stderr("it has no agent");
    // A client is looked at twice, and one look at a stranger takes at least two reads.
    let taken = reads() - before;
    assert!(taken < 4 * STRANGERS, "{taken} reads");
}
