//! However a client ends under the shim, its neighbours keep running. `driver` has the controls.

use std::process::Command;

use mps_shim_tests::{Gpu, Process, Signal, Spawn, in_pid_namespace, needs_root, signal, wrapped};

/// Runs `end` on a tenant beside neighbours, and gives its status and its log.
pub fn beside_neighbours(
    gpu: &Gpu,
    mut tenant: Command,
    end: impl FnOnce(&Process),
) -> (i32, String) {
    let neighbours = gpu.neighbours(2);
    let shim = tenant.start();
    end(&shim);
    let status = shim.wait();
    neighbours.assert_unhurt();
    (status, shim.stderr())
}

/// Waits until the supervisor knows that its client is in escrow.
pub fn await_escrow(gpu: &Gpu, shim: &Process) {
    mps_shim_tests::eventually("the client is in escrow", || {
        let status = gpu.shim(&format!("status --json --shim {}", shim.pid())).finish().stdout;
        serde_json::from_str::<serde_json::Value>(&status)
            .is_ok_and(|status| status["clients"][0]["in_escrow"] == true)
    });
}

/// The steps run once the client is in escrow, which a loaded machine can delay.
pub fn ends_by_itself(options: &str, steps: &str) -> (i32, String) {
    let gpu = Gpu::start();
    beside_neighbours(
        &gpu,
        gpu.shim(&format!("run {options} -- tenant open wait {steps}")),
        |shim| {
            await_escrow(&gpu, shim);
            shim.send("go");
        },
    )
}

fn container_is_killed(steps: &str) {
    let gpu = Gpu::start();
    let container = in_pid_namespace(&gpu.shim(&format!("run -- tenant {steps}")));
    beside_neighbours(&gpu, container, |container| {
        container.expect("standing");
        signal(container.child(), Signal::SIGKILL);
    });
}

#[test]
fn a_client_whose_main_thread_has_ended_is_in_escrow() {
    let gpu = Gpu::start();
    let shim = gpu.shim("run --crash-hold 0 -- tenant pid thread:cue=stand=40x5 end-thread");
    beside_neighbours(&gpu, shim, |shim| {
        let pid = shim.expect_number("pid ");
        mps_shim_tests::eventually("the main thread has ended", || !mps_shim_tests::is_alive(pid));
        shim.send("go");
        shim.expect_stdout("standing");
        await_escrow(&gpu, shim);
        signal(pid, Signal::SIGKILL);
    });
}

#[test]
fn an_exit_waits_for_the_queue() {
    let (status, log) = ends_by_itself("", "queue=2x300 exit=7");
    assert_eq!(status, 7);
    assert!(log.contains(r#"how="exited""#), "{log}");
}

#[test]
fn an_exit_from_a_second_thread_waits_too() {
    assert_eq!(ends_by_itself("", "queue=2x300 thread:exit=7 idle").0, 7);
}

#[test]
fn an_exit_beside_a_thread_that_keeps_launching_is_held() {
    // Loading the heartbeat would empty the queue.
    let options = "--crash-hold 1s --heartbeat-interval off";
    let (status, log) = ends_by_itself(options, "thread:stand=4x100 exit=0");
    assert_eq!(status, 0);
    assert!(log.contains(r#"how="abrupt""#), "{log}");
}

#[test]
fn an_exit_waits_for_a_context_that_is_not_primary() {
    let (_, log) = ends_by_itself("--crash-hold 0", "create-context queue=2x300 exit=0");
    assert!(log.contains(r#"how="exited""#), "{log}");
}

#[test]
fn the_wait_on_exit_is_bounded() {
    let gpu = Gpu::start();
    let shim = gpu.shim("run --stop-timeout 300ms --heartbeat-interval off -- tenant open wait queue=15x100 exit=0").start();
    await_escrow(&gpu, &shim);
    shim.send("go");
    shim.expect(r#"how="abrupt""#);
}

#[test]
fn escrow_alone_covers_a_segfault() {
    let (status, log) = ends_by_itself("--crash-hold 0", "queue=50x5 segfault");
    assert_eq!(status, 139);
    assert!(log.contains(r#"how="abrupt""#), "{log}");
}

#[test]
fn the_hold_covers_a_crash_during_a_long_kernel() {
    assert_eq!(ends_by_itself("--crash-hold 1500ms", "queue=2x400 segfault").0, 139);
}

#[test]
fn a_worker_s_long_kernels_are_covered_whatever_its_parent_does_next() {
    let cases = [
        ("stand=2x200", "kill -9 $!; exit 0"),
        ("stand=2x900", "kill -9 $!; wait; exit 0"),
        ("stand=2x500", "kill -9 $!; sleep 2"),
        ("queue=1x1000 say=standing _exit=0", "wait"),
    ];
    for (steps, next) in cases {
        let gpu = Gpu::start();
        let script = format!("tenant open sleep=300 {steps} & read line; {next}");
        let shim = crate::init::script(&gpu, "--heartbeat-interval off", &script);
        let (status, log) = beside_neighbours(&gpu, shim, |shim| {
            shim.expect_stdout("standing");
            shim.send("go");
        });
        assert_eq!(status, 0, "{steps}: {log}");
    }
}

#[test]
fn the_hold_does_not_delay_a_job_that_succeeded() {
    // With a hold this long, the whole of it would outlast the harness's patience.
    assert_eq!(ends_by_itself("--crash-hold 5m --stop-timeout 5m", "_exit=0").0, 0);
}

#[test]
fn an_exec_with_work_in_flight_is_covered() {
    assert_eq!(ends_by_itself("--crash-hold 500ms", "queue=50x5 exec tenant open exit=4").0, 4);
}

#[test]
fn a_killed_container_is_covered() {
    container_is_killed("stand=50x5");
}

#[test]
fn a_killed_container_with_a_forked_child_is_covered() {
    container_is_killed("open fork stand=50x5");
}

#[test]
fn a_client_that_outlives_its_supervisor_is_covered() {
    let gpu = Gpu::start();
    let neighbours = gpu.neighbours(2);
    let shim = gpu.shim("run -- tenant pid stand=50x5").start();
    let client = shim.expect_number("pid ");
    await_escrow(&gpu, &shim);
    shim.expect("standing");
    shim.signal(Signal::SIGKILL);
    shim.wait();
    signal(client, Signal::SIGKILL);
    mps_shim_tests::eventually("the client has gone", || !mps_shim_tests::is_alive(client));
    neighbours.assert_unhurt();
}

#[test]
fn a_workload_that_changes_its_uid_is_covered_on_a_read_only_root() {
    needs_root!();
    let gpu = Gpu::start();
    // As in a read-only container: of the agent's directories, only /dev can take it.
    let lock_down = r#"for d in /tmp /var/tmp /run; do mount --rbind $d $d; mount -o remount,bind,ro $d; done
        mount -o remount,bind,noexec /dev/shm; mount -o remount,bind,exec /dev
        mount --bind "$0" "$0"; mount -o remount,bind,rw "$0"; exec "$@""#;
    let directory = gpu.directory().to_str().unwrap();
    let shim = gpu.shim("run --on-unprotected exit -- tenant setuid=1000 exec tenant stand=50x5");
    let mut tenant = wrapped(&["unshare", "--mount", "sh", "-ec", lock_down, directory], &shim);
    tenant.env_remove("TMPDIR");
    let (status, log) = beside_neighbours(&gpu, tenant, |shim| {
        shim.expect("standing");
        await_escrow(&gpu, shim);
        shim.signal(Signal::SIGTERM);
    });
    assert_eq!(status, 143);
    assert!(log.contains(r#"how="drained""#), "{log}");
}

#[test]
fn a_user_with_no_writable_directory_gets_the_agent_from_memory() {
    needs_root!();
    let gpu = Gpu::start();
    let lock_down = r#"for d in /tmp /var/tmp /dev/shm; do mount --rbind $d $d; done
        mount --bind "$0" "$0"; for d in /tmp /var/tmp /dev/shm; do mount -o remount,bind,ro $d; done
        exec setpriv --reuid 1000 --regid 1000 --clear-groups "$@""#;
    let directory = gpu.directory().to_str().unwrap();
    let mut shim = gpu.shim("run --on-unprotected exit -- sh -c");
    shim.arg("echo agent=$CUDA_INJECTION64_PATH; exec tenant stand=50x5").env_remove("TMPDIR");
    let tenant = wrapped(&["unshare", "--mount", "sh", "-ec", lock_down, directory], &shim);
    let (status, log) = beside_neighbours(&gpu, tenant, |shim| {
        shim.expect("agent=/proc/");
        shim.expect("client attached");
        shim.expect("standing");
        shim.signal(Signal::SIGTERM);
    });
    assert_eq!(status, 143);
    assert!(log.contains(r#"how="drained""#), "{log}");
}
