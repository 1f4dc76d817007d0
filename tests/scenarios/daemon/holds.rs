//! The daemon's hold on dead clients' memory.

use mps_shim_tests::{
    Gpu, Signal, Spawn, eventually, in_pid_namespace, needs_root, needs_simulator, signal, wrapped,
};

use super::operator::list;
use super::{Host, assert_computes, bare, daemon};

/// Whether a neighbour is hurt when a client with no shim ends so, with a second of work queued.
fn hurts(hold: &str, ending: &str) -> bool {
    let host = Host::start(Gpu::setup(), &format!("--gpu 0 --hold {hold}"));
    let neighbours = mps_shim_tests::Neighbours(vec![host.worker("0")]);
    let victim = host.attach("0", host.gpu.tenant(&format!("open cue=queue=2x700 {ending}")));
    victim.expect("waiting");
    if hold != "0" {
        host.await_cover(victim.pid());
    }
    victim.send("");
    victim.expect("queued");
    if ending == "idle" {
        victim.signal(Signal::SIGKILL);
    }
    eventually("it has been let go", || {
        !list(&host.json("history")["departures"]).is_empty() && host.card()["holds"] == 0
    });
    neighbours.were_hurt()
}

#[test]
fn a_client_with_no_shim_is_covered_however_it_ends() {
    for ending in ["idle", "segfault", "exit=0", "exec sleep 600"] {
        assert!(!hurts("3s", ending), "{ending}");
    }
    assert!(hurts("0", "idle"), "the control hurt nobody");
}

#[test]
fn a_killed_container_is_covered_in_a_long_kernel() {
    needs_root!();
    let host = Host::start(Gpu::setup(), "--gpu 0");
    let neighbour = host.worker("0");
    let run = host.gpu.shim("run --name victim -- tenant stand=2x1000");
    let victim = host.attach("0", in_pid_namespace(&run));
    victim.expect_stdout("standing");
    host.tenant_once("victim", |it| it["clients"][0]["covered"] == true);
    signal(victim.child(), Signal::SIGKILL);
    eventually("it has been let go", || host.descriptors_held() == 2);
    assert_computes(&neighbour);
    let departure = &host.json("history")["departures"][0];
    assert!(
        departure["tenant"] == "victim"
            && departure["how"] == "abrupt"
            && departure["covered"] == true
    );
}

#[test]
fn a_clean_end_gives_the_next_job_its_memory() {
    let host = Host::start(Gpu::setup(), "--gpu 0 --hold 1h");
    let drained = host.run("", "open pid wait");
    host.await_cover(drained.expect_number("pid "));
    drained.send("");
    eventually("a drained client is let go", || host.descriptors_held() == 0);

    let bare = host.attach("0", host.gpu.tenant("open wait"));
    host.await_cover(bare.pid());
    bare.send("");
    host.card_once("one that cannot say so is held", |card| card["holds"] == 1);
    let next = host.worker("0");
    host.await_cover(next.pid());
    eventually("it has made way", || host.descriptors_held() == 2 && host.card()["holds"] == 0);

    next.signal(Signal::SIGKILL);
    host.card_once("a killed one is held", |card| card["holds"] == 1);
    host.await_cover(host.worker("0").pid());
    assert!(host.descriptors_held() >= 4);
}

#[test]
fn a_client_that_execs_into_the_next_job_is_let_go() {
    let host = Host::start(Gpu::setup(), "--gpu 0 --hold 1h");
    let client = host.attach("0", host.gpu.tenant("open wait exec tenant open idle"));
    host.await_cover(client.pid());
    client.send("");
    client.expect("idle");
    eventually("only its new descriptors are held", || {
        list(&host.json("history")["departures"]).len() == 1 && host.descriptors_held() == 2
    });
    host.await_cover(client.pid());
}

#[test]
fn no_hold_outlasts_a_fault() {
    needs_simulator!();
    let host = Host::start(Gpu::setup(), "--hold 1h --on-wedge report");
    let [dead, victim] = [(); 2].map(|()| host.worker("0"));
    [&dead, &victim].iter().for_each(|client| host.await_cover(client.pid()));
    dead.signal(Signal::SIGKILL);
    host.card_once("it is held", |card| card["holds"] == 1);
    host.attach("0", host.gpu.tenant("illegal")).wait();
    victim.wait();
    eventually("all are let go", || host.descriptors_held() == 0);
    host.worker("0");
}

#[test]
fn without_the_right_it_says_so_once_and_ps_shows_who_is_not_covered() {
    needs_root!();
    let gpu = bare(Gpu::setup());
    let powerless = wrapped(
        &["setpriv", "--bounding-set=-sys_ptrace"],
        &daemon(&gpu, "--gpu 0 --check-interval 100ms"),
    )
    .start();
    let host = Host::once_ready(powerless, gpu);
    let _bare = [host.worker("0"), host.worker("0")];
    let _shim = host.computing("--name web");
    host.daemon.expect("CAP_SYS_PTRACE");
    host.tenant_once("web", |it| it["clients"][0]["covered"] == true);
    let uncovered = host.tenant_once("tenant", |it| list(&it["clients"]).len() == 2);
    assert!(list(&uncovered["clients"]).iter().all(|client| client["covered"] == false));
    assert!(host.order("ps").contains(" no "));
    assert_eq!(host.daemon.stderr().matches("CAP_SYS_PTRACE").count(), 1);
}

#[test]
fn a_fault_on_one_gpu_of_a_group_ends_no_hold_on_the_other() {
    needs_simulator!();
    let host = Host::start(Gpu::setup().gpus(2), "--gpu 0,1 --hold 1h --on-wedge report");
    let [neighbour, doomed, idle_on_0, culprit] =
        ["open=1 neighbour", "open=1 stand=2x30000", "open idle", "open cue=illegal"]
            .map(|steps| host.attach("0", host.gpu.tenant(steps)));
    doomed.expect("standing");
    [&idle_on_0, &culprit].iter().for_each(|client| _ = client.expect("opened"));
    for client in [&doomed, &idle_on_0] {
        host.await_cover(client.pid());
        client.signal(Signal::SIGKILL);
    }
    host.card_once("both are held", |card| card["holds"] == 2);
    culprit.send("");
    culprit.wait();
    assert_eq!(host.faults(1)[0]["victims"], serde_json::json!([]));
    host.card_once("only the hold on GPU 1 is left", |card| card["holds"] == 1);
    assert_computes(&neighbour);
    assert_eq!(host.status(0)["faults"], 1);
}
