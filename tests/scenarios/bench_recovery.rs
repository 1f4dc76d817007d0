//! Idle tenants come back by themselves when their control daemon is lost.

use std::time::Instant;

use mps_shim_tests::{Gpu, Process, Signal, check_kernel_log, harmless, publish, setting, signal};

use crate::daemon::Host;

const TENANTS: usize = 6;

#[test]
#[ignore = "a measurement"]
fn six_idle_tenants_come_back() {
    harmless();
    let host = Host::start(Gpu::setup(), "--gpu 0");
    let run = "run --mps require --on-fault restart -- tenant init queue=1x1 sync idle";
    let tenants = [(); TENANTS].map(|()| host.attach("0", host.gpu.shim(run)));
    let has_computed = |tenant: &Process| {
        assert!(tenant.expect_stdout("initialized").contains("mps=true"));
        tenant.expect_stdout("idle");
    };
    tenants.iter().for_each(has_computed);
    for _ in 0..setting("ROUNDS", 2) {
        let (lost, struck) = (host.control_pid(), Instant::now());
        signal(lost, Signal::SIGKILL);
        host.replaces(lost);
        let replaced = struck.elapsed();
        tenants.iter().for_each(has_computed);
        publish(format_args!(
            "control daemon killed: replaced after {replaced:.2?}; {TENANTS} of {TENANTS} tenants \
             had run a kernel under MPS again after {:.2?}",
            struck.elapsed()
        ));
        check_kernel_log();
    }
    tenants.iter().for_each(|tenant| tenant.signal(Signal::SIGTERM));
    tenants.iter().for_each(|tenant| assert_eq!(tenant.wait(), 143));
    host.daemon.signal(Signal::SIGTERM);
    host.daemon.wait();
    check_kernel_log();
}
