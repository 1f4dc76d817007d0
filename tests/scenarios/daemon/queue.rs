//! Crowds at a cordon.

use mps_shim_tests::{Gpu, Process, Signal, needs_simulator};

use super::operator::list;
use super::{Host, assert_computes};

fn waiting(host: &Host, name: &str, steps: &str) -> Process {
    let tenant = host.run(&format!("--name {name} --heartbeat-interval off"), steps);
    tenant.expect("cordoned");
    tenant
}

#[test]
fn three_hundred_wait_at_a_cordon_and_all_run_after_it() {
    needs_simulator!();
    let host = Host::start(Gpu::setup(), "");
    host.order("gpu cordon 0");
    let crowd: Vec<_> = (0..300).map(|it| waiting(&host, &format!("job{it}"), "open")).collect();
    assert_eq!(list(&host.card()["tenants"]).len(), crowd.len());
    assert!(crowd.iter().all(|tenant| tenant.stdout().is_empty()));
    host.order("gpu uncordon 0");
    for tenant in &crowd {
        assert_eq!(tenant.wait(), 0, "{}", tenant.stderr());
    }
}

#[test]
fn those_that_find_no_slot_after_a_cordon_stay_in_the_queue_and_start_in_order() {
    needs_simulator!();
    let host = Host::start(Gpu::setup(), "");
    let idle = |_| {
        let client = host.attach("0", host.gpu.tenant("open idle"));
        client.expect("idle");
        client
    };
    let _residents: Vec<_> = (0..47).map(idle).collect();
    host.order("gpu cordon 0");
    let mut queue =
        Vec::from(["first", "second"].map(|name| (name, waiting(&host, name, "neighbour"))));
    host.order("gpu uncordon 0");
    queue.push(("latecomer", host.run("--name latecomer", "neighbour")));
    while !queue.is_empty() {
        let (_, next) = queue.remove(0);
        assert_computes(&next);
        for (name, tenant) in &queue {
            host.tenant_once(name, |it| it["waiting"].to_string().contains("in the queue"));
            assert_eq!(tenant.stdout(), "");
        }
        next.signal(Signal::SIGTERM);
        next.wait();
    }
}
