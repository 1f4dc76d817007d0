//! Starts the Python workloads of `tests/workloads`, which need a real GPU.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use mps_shim_tests::{Gpu, Process, Signal, Spawn};

/// Embedded, so that the scenarios stay one file.
const SCRIPTS: [(&str, &str); 8] = [
    ("spin.ptx", include_str!("../../probe/src/spin.ptx")),
    ("driver_calls.py", include_str!("../workloads/driver_calls.py")),
    ("rounds.py", include_str!("../workloads/rounds.py")),
    ("train.py", include_str!("../workloads/train.py")),
    ("full_queue.py", include_str!("../workloads/full_queue.py")),
    ("graphs.py", include_str!("../workloads/graphs.py")),
    ("jax_steps.py", include_str!("../workloads/jax_steps.py")),
    ("cupy_steps.py", include_str!("../workloads/cupy_steps.py")),
];

/// Each one's name, its options for the shim, and its arguments for Python.
pub const PYTHON_WORKLOADS: [(&str, &str, &str); 10] = [
    ("loader workers", "", "train.py workers"),
    ("mid-capture", "", "graphs.py"),
    ("torch.compile", "", "train.py compile"),
    (
        "torchrun",
        "",
        "-m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1 train.py",
    ),
    ("SIGINT", "--stop-signal INT", "train.py"),
    ("profiler", "", "train.py profile"),
    ("full queue", "", "full_queue.py"),
    ("fork and exec", "", "train.py helper"),
    ("JAX", "", "jax_steps.py"),
    ("CuPy", "", "cupy_steps.py"),
];

pub fn gpu_with_scripts() -> Gpu {
    let gpu =
        Gpu::setup().env("OMP_NUM_THREADS", "2").env("TORCHINDUCTOR_COMPILE_THREADS", "1").start();
    for (name, text) in SCRIPTS {
        fs::write(gpu.directory().join(name), text).unwrap();
    }
    gpu
}

/// Warms up at once, beside any others, and then waits for `go`.
pub struct Workload {
    pub process: Process,
    switch: PathBuf,
}

pub struct Ending {
    pub status: i32,
    pub queued_ms: i32,
    pub took_ms: i32,
}

impl Workload {
    pub fn under_shim(gpu: &Gpu, options: &str, line: &str) -> Self {
        Self::start(
            gpu,
            gpu.shim(&format!("run --mps require --log-level debug {options} -- sh -c")),
            line,
        )
    }

    pub fn bare(gpu: &Gpu, line: &str) -> Self {
        let mut shell = gpu.command("sh");
        shell.arg("-c");
        Self::start(gpu, shell, line)
    }

    fn start(gpu: &Gpu, mut shell: Command, line: &str) -> Self {
        static STARTED: AtomicUsize = AtomicUsize::new(0);
        let switch =
            gpu.directory().join(format!("go-{}", STARTED.fetch_add(1, Ordering::Relaxed)));
        Self {
            process: shell.arg(line).env("GO", &switch).current_dir(gpu.directory()).start(),
            switch,
        }
    }

    /// Waits for the warm-up, and gives the digest of its result.
    pub fn warm(&self) -> Option<String> {
        Some(
            self.process
                .try_expect_stdout("warm digest=")?
                .split_once('=')?
                .1
                .chars()
                .take(16)
                .collect(),
        )
    }

    /// Returns once the first round has been queued.
    pub fn start_working(&self) -> Option<String> {
        fs::write(&self.switch, "").unwrap();
        self.process.is_running().then(|| self.process.send("go"))?;
        self.process.try_expect_stdout("queued_ms=")
    }

    /// Returns just as the second round has been queued, with how much of it is left to run.
    pub fn go(&self) -> Option<i32> {
        self.start_working()?;
        let line = self.process.try_expect_stdout("queued_ms=")?;
        line.split_once('=')?
            .1
            .chars()
            .take_while(char::is_ascii_digit)
            .collect::<String>()
            .parse()
            .ok()
    }

    /// Lets a Python workload finish its round and exit.
    pub fn dismiss(&self) {
        fs::remove_file(&self.switch).unwrap();
        self.process.wait();
    }

    pub fn end(&self, pid: i32, signal: Signal) -> Option<Ending> {
        let queued_ms = self.go()?;
        let began = Instant::now();
        mps_shim_tests::signal(pid, signal);
        Some(Ending {
            status: self.process.wait(),
            queued_ms,
            took_ms: began.elapsed().as_millis() as i32,
        })
    }

    /// The value of a field in the shim's first log line with `message`.
    pub fn logged(&self, message: &str, field: &str) -> String {
        self.all_logged(message, field).into_iter().next().unwrap_or_else(|| "-".into())
    }

    pub fn all_logged(&self, message: &str, field: &str) -> Vec<String> {
        let value = |line: &str| {
            let rest = line.split_once(&format!(" {field}="))?.1;
            Some(rest.split_whitespace().next()?.trim_matches('"').into())
        };
        self.process
            .stderr()
            .lines()
            .filter(|line| line.contains(message))
            .filter_map(value)
            .collect()
    }
}
