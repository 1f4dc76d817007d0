//! Budgets with real frameworks. Every client is idle when it is stopped, so none has work in flight.

use std::time::Instant;

use mps_shim_tests::{Gpu, Signal, Targets, check_kernel_log, harmless, is_real_gpu, publish};

use super::Host;

/// Takes so many MiB, waits for the GPU, prints `allocated`, and idles.
fn worker(mib: usize) -> String {
    let python = format!(
        "import time, torch; kept = torch.zeros({mib} << 20, dtype=torch.uint8, device='cuda'); \
         torch.cuda.synchronize(); print('allocated', flush=True); time.sleep(600)"
    );
    if is_real_gpu() {
        format!("python -c \"{python}\"")
    } else {
        format!("tenant allocate={mib} idle")
    }
}

fn three_workers(host: &Host, targets: &mut Targets) {
    let script = |mib| {
        format!(
            "unset CUDA_MPS_PINNED_DEVICE_MEM_LIMIT; for i in 1 2 3; do {} & done; wait",
            worker(mib)
        )
    };
    let within = host.run_script("--name within --gpu-memory 8G", &script(1500));
    let over = host.run_script("--name over --gpu-memory 8G", &script(2800));
    let greedy = host.run_script(
        "--name greedy --gpu-memory 2G",
        &format!("unset CUDA_MPS_PINNED_DEVICE_MEM_LIMIT; {}", worker(3000)),
    );
    (0..3).for_each(|_| drop(over.expect_stdout("allocated")));
    let began = Instant::now();
    let (status, took) = (over.wait(), began.elapsed().as_secs_f64());
    targets.judge(
        status == 78 && took < 3.0,
        format_args!("three workers over 8G: status {status} after {took:.2} s"),
    );
    over.stderr().lines().filter(|it| it.contains("ERROR")).for_each(publish);
    (0..3).for_each(|_| drop(within.expect_stdout("allocated")));
    let used = host.tenant_once("within", |_| true)["memory_bytes"].as_u64().unwrap() >> 20;
    targets.judge(
        within.is_running(),
        format_args!("three workers within 8G run on, with {used} MiB"),
    );
    let refused = greedy.finish();
    targets.judge(
        refused.status != 0 && !refused.stdout.contains("allocated"),
        "one process can't take 3000 MiB under 2G",
    );
    within.signal(Signal::SIGTERM);
    within.wait();
}

fn a_queue_of_three(host: &Host, targets: &mut Targets) {
    let budget = (host.card()["memory_total_bytes"].as_u64().unwrap() >> 20) * 6 / 10;
    let start = |name: &str| {
        host.run(
            &format!("--name {name} --gpu-memory {budget}M"),
            &format!("say=begun allocate={} idle", budget - 1000),
        )
    };
    let mut running = start("first");
    running.expect_stdout("allocated");
    let queue = ["second", "third"].map(|name| {
        let tenant = start(name);
        tenant.expect("waits for its budget");
        tenant
    });
    for next in queue {
        let began = Instant::now();
        running.signal(Signal::SIGTERM);
        next.expect_stdout("begun");
        let took = began.elapsed().as_secs_f64();
        let has_memory = next.try_expect_stdout("allocated").is_some();
        targets.judge(
            took < 1.0 && has_memory,
            format_args!("from a stop until the next tenant of {budget} MiB starts: {took:.2} s"),
        );
        running = next;
    }
    running.signal(Signal::SIGTERM);
    running.wait();
}

fn jax(host: &Host, targets: &mut Targets) {
    let script =
        "python -c 'import jax; ones = jax.numpy.ones((4096, 4096)); print((ones @ ones).sum())'";
    let quiet = "--log-level warn --gpu-memory";
    let runs = ["2G", "4G", "24G"]
        .map(|budget| (budget, host.run_script(&format!("{quiet} {budget}"), script)));
    let control = host.run_script(
        &format!("{quiet} 4G"),
        &format!("unset XLA_PYTHON_CLIENT_MEM_FRACTION; {script}"),
    );
    for (budget, run) in runs {
        let done = run.finish();
        let lines = done.stderr.lines().count();
        targets.judge(
            done.status == 0 && lines == 0,
            format_args!("JAX under {budget}: status {}, {lines} lines of errors", done.status),
        );
        done.stderr.lines().take(3).for_each(publish);
    }
    publish(format_args!(
        "JAX under 4G with no fraction: {} lines",
        control.finish().stderr.lines().count()
    ));
}

#[test]
#[ignore = "a measurement, which on a real GPU needs PyTorch and JAX"]
fn budgets_hold_for_real_frameworks() {
    harmless();
    let (host, mut targets) = (Host::start(Gpu::setup(), "--gpu 0"), Targets::default());
    let parts = [three_workers, a_queue_of_three].into_iter();
    for part in parts.chain(is_real_gpu().then_some(jax as fn(&Host, &mut Targets))) {
        part(&host, &mut targets);
        check_kernel_log();
    }
    drop(host);
    targets.assert_met();
}
