//! `--on-fault clients`: the poisoned clients go, and the rest of the tenant stays.

use mps_shim_tests::{Gpu, Spawn, eventually, needs_simulator};

use crate::faults::fault;

#[test]
fn the_server_runs_on_is_ready_again_and_keeps_its_own_status() {
    needs_simulator!();
    let gpu = Gpu::start();
    let script = "tenant open idle; echo kernel=$?; read go; tenant queue=1x1 sync; exit 4";
    let shim = gpu.shim("run --on-fault clients -- sh -c").arg(script).start();
    shim.expect_stdout("idle");
    fault(&gpu);
    shim.expect_stdout("kernel=137");
    shim.expect("the tenant runs on");
    assert_eq!(gpu.shim(&format!("health --shim {}", shim.pid())).finish().status, 0);
    eventually("the GPU is back", || gpu.server_status() == "ACTIVE");
    shim.send("go");
    shim.expect_stdout("synchronized");
    assert_eq!(shim.wait(), 4);
}

#[test]
fn an_assert_ends_one_client_and_spares_its_sibling() {
    needs_simulator!();
    let gpu = Gpu::start();
    let script = "tenant neighbour & tenant assert idle; echo kernel=$?; wait";
    let shim = gpu.shim("run --on-fault clients -- sh -c").arg(script).start();
    shim.expect_stdout("kernel=137");
    shim.expect("the tenant runs on");
    shim.skip_output();
    shim.expect_stdout("progress");
}

#[test]
fn a_poisoned_main_process_still_gives_75() {
    needs_simulator!();
    let gpu = Gpu::start();
    assert_eq!(gpu.shim("run --on-fault clients -- tenant illegal idle").finish().status, 75);
}
