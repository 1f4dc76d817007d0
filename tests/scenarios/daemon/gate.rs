//! A gate that the daemon spares its context still waits where a workload would fail.

use mps_shim_tests::{Gpu, Process, fill, needs_simulator};

use super::{Host, OFTEN, assert_computes};

#[track_caller]
fn waiting_for(host: &Host, code: &str) -> Process {
    let newcomer = host.run("--start-timeout 10m", "neighbour");
    newcomer.expect(code);
    assert!(newcomer.stderr().contains("waiting for MPS") && newcomer.stdout().is_empty());
    newcomer
}

#[test]
fn it_waits_for_a_place_on_a_full_server() {
    let host = Host::start(Gpu::setup(), "--gpu 0");
    let mut tenants = fill(|| host.attach("0", host.gpu.tenant("open idle")));
    let newcomer = waiting_for(&host, "808");
    tenants.pop();
    assert_computes(&newcomer);
}

#[test]
fn a_server_that_was_full_early_is_not_trusted_to_have_more_places() {
    needs_simulator!();
    let host = Host::start(Gpu::setup().env("MPS_SIM_CLIENT_LIMIT", "2"), OFTEN);
    let [leaver, _stayer] = [host.worker("0"), host.worker("0")];
    host.attach("0", host.gpu.tenant("open")).wait();
    host.daemon.expect("the control daemon is full");
    host.daemon.expect("the control daemon is ready");
    let newcomer = waiting_for(&host, "808");
    drop(leaver);
    assert_computes(&newcomer);
}

#[test]
fn it_waits_for_a_faulted_server_that_gets_no_successor() {
    let host = Host::start(Gpu::setup(), "--gpu 0 --on-wedge report");
    let lingerer = host.attach("0", host.gpu.tenant("illegal idle"));
    lingerer.expect("idle");
    let newcomer = waiting_for(&host, "807");
    drop(lingerer);
    assert_computes(&newcomer);
}
