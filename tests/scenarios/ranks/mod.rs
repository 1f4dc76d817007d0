//! Jobs whose kernels wait for each other's. `daemon::ranks` has those that need a daemon.

mod bench;
pub mod job;

use std::path::Path;

use mps_shim_tests::{Gpu, Signal, Spawn, eventually, is_alive, needs_simulator, signal, stage};

use self::job::{Job, Launch, Referee, count_departures};
use crate::init::script;
use crate::last_release::last_release;

/// The signal gets little time, and the drain all that a loaded machine needs.
pub const PATIENT: &str = "--stop-timeout 40300ms --drain-timeout 40s";
/// For a stop that is expected to run out of time.
pub const HASTY: &str = "--stop-timeout 2300ms --drain-timeout 2s --crash-hold 0";
/// A release that ends ranks one by one strands a peer in every few stops.
pub const CONTROL_TRIES: usize = 100;

/// Gives whether a kernel was stranded, and how many ranks were called drained.
fn stop(gpu: &Gpu, referee: &Referee, job: &Job, launch: Launch, shim: &Path) -> (bool, usize) {
    let options = if shim == stage().shim() { PATIENT } else { HASTY };
    let tenant = job.command(gpu, shim, options, launch).start();
    job.await_meeting(&tenant);
    tenant.signal(Signal::SIGTERM);
    tenant.wait();
    (referee.was_stranded(job), count_departures(&tenant, "drained"))
}

fn assert_stopped_together(launch: Launch) {
    needs_simulator!();
    for gpus in [1, 2] {
        let gpu = Gpu::setup().gpus(gpus).start();
        let (neighbours, referee) = (gpu.neighbours(1), Referee::start(gpu.tenant("")));
        let stop_job = |ranks, shim: &Path| {
            let mut job = referee.new_job(&gpu, ranks);
            job.gpus = gpus;
            stop(&gpu, &referee, &job, launch, shim)
        };
        for ranks in 2..=8 {
            assert_eq!(stop_job(ranks, &stage().shim()), (false, ranks), "on {gpus} GPUs");
        }
        neighbours.assert_unhurt();

        // The control's harm must not reach the referee.
        let Some(last) = last_release().map(|it| it.join("mps-shim")) else { continue };
        let gpu = Gpu::setup().gpus(gpus).env("MPS_SIM_HARMLESS", "1").start();
        let referee = Referee::start(gpu.tenant(""));
        let strands = |_| {
            let mut job = referee.new_job(&gpu, 4);
            job.gpus = gpus;
            stop(&gpu, &referee, &job, launch, &last).0
        };
        assert!((0..CONTROL_TRIES).any(strands), "the control stranded nobody");
    }
}

#[test]
fn ranks_stop_together_when_their_parent_dies() {
    assert_stopped_together(Launch::ParentDies);
}

#[test]
fn ranks_stop_together_when_a_launcher_signals_each() {
    assert_stopped_together(Launch::Launcher);
}

#[test]
fn ranks_stop_together_when_one_is_the_parent_of_the_others() {
    assert_stopped_together(Launch::RankIsParent);
}

#[test]
fn ranks_stop_together_at_the_deadline() {
    assert_stopped_together(Launch::Deaf);
}

#[test]
fn ranks_stop_together_when_their_launcher_answers_another_signal_with_sigterm() {
    needs_simulator!();
    let gpu = Gpu::start();
    let (neighbours, referee) = (gpu.neighbours(1), Referee::start(gpu.tenant("")));
    let job = referee.new_job(&gpu, 4);
    let tenant = job.command(&gpu, &stage().shim(), PATIENT, Launch::Launcher).start();
    job.await_meeting(&tenant);
    tenant.signal(Signal::SIGINT);
    tenant.wait();
    assert_eq!((referee.was_stranded(&job), count_departures(&tenant, "drained")), (false, 4));
    neighbours.assert_unhurt();
}

#[test]
fn with_no_daemon_the_peers_of_a_killed_rank_are_stuck_and_the_stop_is_called_unsafe() {
    needs_simulator!();
    for launch in Launch::ALL {
        let gpu = Gpu::start();
        let (neighbours, job) = (gpu.neighbours(1), Job::new(&gpu, 3));
        let tenant = job.command(&gpu, &stage().shim(), "--stop-timeout 4s", launch).start();
        job.await_meeting(&tenant);
        job.crash_a_rank(&tenant);
        tenant.signal(Signal::SIGTERM);
        tenant.wait();
        let log = tenant.stderr();
        assert_eq!(count_departures(&tenant, "stuck"), 2, "{launch:?}: {log}");
        assert!(log.contains("the stop was unsafe") && log.contains("No daemon holds"), "{log}");
        neighbours.assert_hurt();
    }
}

#[test]
fn a_signal_to_one_worker_ends_that_worker_and_disturbs_no_other() {
    let gpu = Gpu::start();
    let workers = "for i in 1 2; do tenant pid stand=4x20 & done; tenant neighbour; wait";
    let (neighbours, tenant) = (gpu.neighbours(1), script(&gpu, PATIENT, workers).start());
    let pids = [(); 2].map(|()| tenant.expect_number("pid "));
    for cue in ["standing", "standing", "progress"] {
        tenant.expect_stdout(cue);
    }
    // The first departure arms the other clients, so the second signal is one that an agent catches.
    for worker in pids {
        signal(worker, Signal::SIGTERM);
        eventually("the worker has gone", || !is_alive(worker));
        tenant.expect("client left");
        tenant.skip_output();
        tenant.expect_stdout("progress");
    }
    assert!(tenant.is_running() && !tenant.stderr().contains("stuck"), "{}", tenant.stderr());
    neighbours.assert_unhurt();
}
