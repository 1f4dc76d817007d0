//! What the agent cannot see, it does not take for absent.

use mps_shim_tests::{Gpu, Signal, Spawn, eventually, in_pid_namespace, is_alive, signal};

use crate::departures::{await_escrow, beside_neighbours, ends_by_itself};
use crate::faults::fault;

#[test]
fn an_exit_with_no_free_descriptor_and_a_hidden_context_is_held() {
    let steps = "create-context use-up-fds queue=30x100 pop-context exit=0";
    let (status, log) = ends_by_itself("--crash-hold 4s", steps);
    assert_eq!(status, 0);
    assert!(log.contains(r#"how="abrupt""#) && log.contains("cannot be listed"), "{log}");
}

#[test]
fn a_child_forked_with_no_free_descriptor_does_not_defeat_the_escrow() {
    let gpu = Gpu::start();
    let shim = gpu.shim("run -- tenant open wait use-up-fds fork stand=50x5");
    beside_neighbours(&gpu, in_pid_namespace(&shim), |container| {
        container.expect_stdout("waiting");
        let link = format!("/proc/{}/fd", mps_shim_tests::children(container.child())[0]);
        let sockets = || {
            let links = std::fs::read_dir(&link).unwrap().flatten();
            let targets = links.filter_map(|link| std::fs::read_link(link.path()).ok());
            targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
        };
        eventually("it has the server's socket, the link and the escrow", || sockets() == 3);
        container.send("go");
        container.expect_stdout("child running");
        container.expect_stdout("standing");
        signal(container.child(), Signal::SIGKILL);
    });
}

#[test]
fn a_thread_whose_argument_points_into_the_driver_is_parked() {
    let gpu = Gpu::start();
    let shim = gpu.shim("run --stop-timeout 50s -- tenant open lookalike=stand=40x10 idle");
    let (status, log) = beside_neighbours(&gpu, shim, |shim| {
        shim.expect_stdout("standing");
        await_escrow(&gpu, shim);
        shim.signal(Signal::SIGTERM);
    });
    assert_eq!(status, 143);
    assert!(log.contains(r#"how="drained""#), "{log}");
}

#[test]
fn a_poisoned_client_leaves_by_itself_once_its_supervisor_has_been_killed() {
    let gpu = Gpu::start();
    let shim = gpu.shim("run -- tenant pid open idle").start();
    let client = shim.expect_number("pid ");
    shim.expect_stdout("idle");
    await_escrow(&gpu, &shim);
    shim.signal(Signal::SIGKILL);
    shim.wait();
    fault(&gpu);
    eventually("the client has gone", || !is_alive(client));
    shim.expect_stderr("it has no supervisor");
    gpu.await_recovery();
}

#[test]
fn the_exit_of_a_cloned_child_does_not_speak_for_its_parent() {
    let gpu = Gpu::start();
    let shim = gpu
        .shim("run --stop-timeout 5m --drain-timeout 4m -- tenant open wait clone=0 idle")
        .start();

    await_escrow(&gpu, &shim);
    shim.send("go");
    let child = shim.expect_number("cloned ");
    eventually("the child has gone", || !is_alive(child));
}
