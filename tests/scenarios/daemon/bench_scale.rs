//! The daemon with 16 simulated GPUs and 480 tenants that have budgets.

use std::time::{Duration, Instant};
use std::{fs, thread};

use mps_shim_tests::{
    Footprint, Gpu, Process, Signal, Targets, descendants, eventually, in_pid_namespace,
    needs_root, needs_simulator, publish, setting, signal,
};

use super::Host;
use super::operator::{clients, list};

const GPUS: usize = 16;
const REST: Duration = Duration::from_secs(10);

/// Of one core: the process's own, and that of the children that it has reaped.
fn cpu_percent(pid: i32) -> [f64; 2] {
    let ticks = || {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        let fields = stat.rsplit(')').next().unwrap().split_whitespace().skip(11).take(4);
        let fields: Vec<f64> = fields.map(|field| field.parse().unwrap()).collect();
        [fields[0] + fields[1], fields[2] + fields[3]]
    };
    let before = ticks();
    thread::sleep(REST);
    let after = ticks();
    [0, 1].map(|which| (after[which] - before[which]) / REST.as_secs_f64())
}

#[test]
#[ignore = "measures"]
fn sixteen_gpus() {
    needs_simulator!();
    needs_root!();
    let (host, mut targets) = (Host::start(Gpu::setup().gpus(GPUS), ""), Targets::default());
    let (count, mut names) = (setting("TENANTS", 480).max(GPUS) / GPUS * GPUS, 0..);
    let mut one_for_each_gpu = || {
        let start = |(gpu, name): (usize, usize)| {
            let run = format!(
                "run --mps require --heartbeat-interval off --gpu-memory 2G --name tenant{name} -- tenant open idle"
            );
            // A shim scans its /proc when any process opens the GPU, so each gets a small one.
            host.attach(&gpu.to_string(), in_pid_namespace(&host.gpu.shim(&run)))
        };
        let tenants: Vec<Process> = (0..GPUS).zip(&mut names).map(start).collect();
        for tenant in &tenants {
            tenant.expect_stdout("idle");
            // Hundreds of agents that look for faults would leave a small machine no CPU.
            signal(*descendants(tenant.pid()).last().unwrap(), Signal::SIGSTOP);
        }
        tenants
    };
    let settled = || {
        eventually("all are covered, and none is held", || {
            let listing = host.json("ps");
            let covered =
                list(&listing["gpus"]).iter().flat_map(clients).filter(|it| it["covered"] == true);
            covered.count() == count && list(&listing["gpus"]).iter().all(|it| it["holds"] == 0)
        });
        Footprint::of(host.daemon.pid())
    };
    let mut tenants: Vec<_> = (0..count / GPUS).flat_map(|_| one_for_each_gpu()).collect();
    let mut footprints = vec![settled()];
    let [own, tools] = cpu_percent(host.daemon.pid());
    publish(format_args!(
        "at rest: {own:.1}% of a core, and {tools:.1}% in the simulated tools that it runs"
    ));
    let time = |_| {
        let began = Instant::now();
        host.order("ps");
        began.elapsed()
    };
    let mut times: Vec<_> = (0..20).map(time).collect();
    times.sort();
    targets.judge(
        times[19].as_millis() < 200,
        format_args!("ps: median {:.0?}, slowest of 20 {:.0?}", times[10], times[19]),
    );

    for _ in 0..setting("ROUNDS", 4) {
        for blow in [Signal::SIGTERM, Signal::SIGKILL].repeat(4) {
            let leaving: Vec<_> = tenants.drain(..GPUS).collect();
            leaving.iter().for_each(|tenant| signal(tenant.child(), blow));
            tenants.extend(one_for_each_gpu());
        }
        footprints.push(settled());
    }
    let resident: Vec<_> = footprints.iter().map(|it| it.resident_kib).collect();
    let descriptors: Vec<_> = footprints.iter().map(|it| it.descriptors).collect();
    let (last, halfway) = (resident[resident.len() - 1], resident[resident.len() / 2]);
    targets.judge(
        last < 50 << 10 && last < halfway + 512,
        format_args!(
            "after each 128 departures: KiB resident {resident:?}, descriptors {descriptors:?}"
        ),
    );
    drop(tenants);
    drop(host);
    targets.assert_met();
}
