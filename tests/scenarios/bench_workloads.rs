//! Real workloads, each through a stop, a SIGKILL and a neighbour's fault. `bench_pytorch` has the control.

use mps_shim_tests::{Gpu, Signal, setting};

use crate::faults::fault;
use crate::frameworks::{PYTHON_WORKLOADS, Workload, gpu_with_scripts};

const RESETS: &str = "reset loop";
const OPTIONS: &str = "--crash-hold 500ms";
/// Gives a driver-API program the cues of the Python ones. Its queue is 200 ms.
const CUES: &str = "say=warm\\ digest=none wait say=queued_ms=200";

fn workloads() -> Vec<(&'static str, &'static str, String)> {
    let python = |(name, options, script)| (name, options, format!("exec python {script}"));
    let tenant = |name, before: &str, after: &str| {
        (name, "", format!("exec tenant {before} {CUES} {after}"))
    };
    let stand = "thread:stand=40x5 say=queued_ms=200 idle";
    let mut all = PYTHON_WORKLOADS.map(python).to_vec();
    all.extend([
        tenant("non-primary", "create-context", stand),
        tenant(RESETS, "open", "thread:reset-loop say=queued_ms=20 idle"),
        tenant("exec, then fork", "open queue=40x5 exec tenant open fork", stand),
        (
            "parent kills",
            "",
            format!(
                "exec 3<&0; tenant open {CUES} {stand} <&3 & trap 'kill $!; kill -9 $!; wait; exit 0' TERM; wait"
            ),
        ),
    ]);
    let only = setting("ONLY", String::new());
    all.retain(|(name, ..)| only.split(',').any(|word| name.contains(word.trim())));
    assert!(!all.is_empty(), "MPS_SHIM_TEST_ONLY names no workload: {only:?}");
    all
}

fn start(gpu: &Gpu, options: &str, line: &str) -> Workload {
    Workload::under_shim(gpu, &format!("{OPTIONS} {options}"), line)
}

fn start_all(gpu: &Gpu) -> Vec<Workload> {
    workloads().iter().map(|(_, options, line)| start(gpu, options, line)).collect()
}

fn newest_client(workload: &Workload) -> Option<i32> {
    let log = workload.process.stderr();
    log.rsplit_once("client attached pid=")?.1.split_whitespace().next()?.parse().ok()
}

#[test]
#[ignore = "needs a real GPU, PyTorch, JAX and CuPy"]
fn real_workloads() {
    let gpu = gpu_with_scripts();
    let names: Vec<_> = workloads().iter().map(|(name, ..)| *name).collect();
    let mut failures = Vec::new();
    let mut record = |name: &str, is_good: bool, finding: String, workload: &Workload| {
        println!("{name:15} {finding}");
        if !is_good {
            println!("{}{}", workload.process.stdout(), workload.process.stderr());
            failures.push(format!("{name}: {finding}"));
        }
    };

    let neighbours = gpu.neighbours(2);
    let crowd = Workload::bare(&gpu, "exec python cupy_steps.py");
    let python = workloads().into_iter().filter(|(.., line)| line.contains("python"));
    let bare: Vec<_> =
        python.map(|(.., line)| Workload::bare(&gpu, &format!("unset GO; {line}"))).collect();
    let (stopped, killed) = (start_all(&gpu), start_all(&gpu));
    let digests: Vec<_> = stopped.iter().map(Workload::warm).collect();
    killed.iter().for_each(|workload| drop(workload.warm()));
    for (index, bare) in bare.iter().enumerate() {
        let (without, with) = (bare.warm(), &digests[index]);
        bare.process.wait();
        record(
            names[index],
            without.is_some() && without == *with,
            format!("digest {with:?}, bare {without:?}"),
            bare,
        );
    }

    for (index, name) in names.iter().enumerate() {
        let is_crowded = *name == "JAX" && crowd.go().is_some();
        for (workload, signal) in
            [(&stopped[index], Signal::SIGTERM), (&killed[index], Signal::SIGKILL)]
        {
            let target = if signal == Signal::SIGTERM {
                Some(workload.process.pid())
            } else {
                newest_client(workload)
            };
            let Some(ending) = target.and_then(|pid| workload.end(pid, signal)) else {
                record(name, false, "did not run".into(), workload);
                continue;
            };
            let (hurt, how) = (neighbours.were_hurt(), workload.logged("client left", "how"));
            let finding = format!(
                "{signal}: status {}, {how}, queued {} ms, took {} ms, hurt {hurt}",
                ending.status, ending.queued_ms, ending.took_ms
            );
            record(
                name,
                !hurt && !workload.process.stderr().contains("run out") && how != "forced",
                finding,
                workload,
            );
        }
        if is_crowded {
            crowd.dismiss();
        }
    }

    // Not the reset loop: a fault beside it was followed by Xid 109. See docs/limits.md.
    let poisoned: Vec<_> = workloads()
        .into_iter()
        .filter(|(name, ..)| *name != RESETS)
        .map(|(name, options, line)| (name, start(&gpu, options, &line)))
        .collect();
    poisoned.iter().for_each(|(_, workload)| drop(workload.warm()));
    poisoned.iter().for_each(|(_, workload)| drop(workload.start_working()));
    fault(&gpu);
    for (name, workload) in &poisoned {
        let status = workload.process.wait_at_most(std::time::Duration::from_secs(5));
        record(name, status == Some(75), format!("fault: status {status:?}"), workload);
    }
    assert!(failures.is_empty(), "{failures:#?}");
}
