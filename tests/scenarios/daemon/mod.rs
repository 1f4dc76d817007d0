//! `mps-shim daemon`.

mod absence;
mod accidents;
mod bench_budgets;
mod bench_holds;
mod bench_scale;
mod bench_servers;
mod binding;
mod blame;
mod blindness;
mod budgets;
mod cards;
mod chaos;
mod debian;
mod dialects;
mod faults;
mod gate;
mod history;
mod holds;
mod host_doctor;
mod layout;
mod leftovers;
mod life;
mod maintenance;
mod on_call;
mod operator;
mod peers;
mod projects;
mod queue;
mod ranks;
mod releases;
mod speed;
mod succession;
mod tenants;
mod trouble;
mod upgrades;
mod watchdog;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use mps_shim_tests::{Daemon, Finished, Gpu, Process, Setup, Spawn, eventually};
use serde_json::Value;

/// Checks come often, but keep their deadlines, which a loaded machine needs.
const OFTEN: &str = "--check-interval 100ms";

pub struct Host {
    pub daemon: Process,
    pub gpu: Gpu,
}

fn bare(setup: Setup) -> Gpu {
    setup.daemon(Daemon::NotStarted).start()
}

fn root(gpu: &Gpu) -> PathBuf {
    gpu.directory().join("run")
}

fn daemon(gpu: &Gpu, options: &str) -> Command {
    let mut command = gpu.shim(&format!("daemon {options}"));
    command.env("MPS_SHIM_DIRECTORY", root(gpu));
    command
}

/// A `PATH` on which the control tool first runs `prelude`.
fn path_with_prelude(gpu: &Gpu, prelude: &str) -> String {
    let path = gpu.command("printenv").arg("PATH").finish().stdout;
    let (directory, path) = (gpu.directory().join("tools"), path.trim());
    let script = directory.join("nvidia-cuda-mps-control");
    fs::create_dir(&directory).unwrap();
    // A child writes it, since a file that another test's fork holds open cannot be executed.
    let text = format!("#!/bin/sh\n{prelude}\nPATH='{path}' exec nvidia-cuda-mps-control \"$@\"");
    gpu.command("sh").args(["-c", "printf %s \"$0\" >\"$1\"", &text]).arg(&script).finish();
    fs::set_permissions(script, fs::Permissions::from_mode(0o755)).unwrap();
    format!("{}:{path}", directory.display())
}

impl Host {
    pub fn start(setup: Setup, options: &str) -> Self {
        let gpu = bare(setup);
        Self::once_ready(daemon(&gpu, options).start(), gpu)
    }

    fn once_ready(daemon: Process, gpu: Gpu) -> Self {
        let host = Self { daemon, gpu };
        eventually("the daemon is healthy", || {
            assert!(host.daemon.is_running(), "the daemon has ended");
            host.ask("health").status == 0
        });
        host
    }

    fn ask(&self, verb: &str) -> Finished {
        self.gpu.shim(&format!("{verb} --shim {}", self.daemon.pid())).finish()
    }

    /// The status of the control daemon at this position.
    pub fn status(&self, position: usize) -> Value {
        let status: Value = serde_json::from_str(&self.ask("status --json").stdout).unwrap();
        status["daemons"][position].clone()
    }

    #[track_caller]
    fn until(&self, position: usize, what: &str, is_true: impl Fn(&Value) -> bool) -> Value {
        let mut status = Value::Null;
        eventually(what, || {
            status = self.status(position);
            is_true(&status)
        });
        status
    }

    #[track_caller]
    fn reaches(&self, state: &str) -> Value {
        self.until(0, state, |status| status["state"] == state)
    }

    #[track_caller]
    pub fn replaces(&self, control_pid: i32) -> Value {
        self.until(0, "a successor is ready", |status| {
            status["pid"] != control_pid && status["state"] == "ready"
        })
    }

    pub fn control_pid(&self) -> i32 {
        self.status(0)["pid"].as_i64().unwrap() as i32
    }

    /// Waits for a server, which the first trial starts.
    fn server_pid(&self) -> i32 {
        let status = self.until(0, "a server runs", |status| status["servers"][0].is_object());
        status["servers"][0]["pid"].as_i64().unwrap() as i32
    }

    /// Starts the command as a client of the daemon with this alias.
    pub fn attach(&self, alias: &str, command: Command) -> Process {
        self.at(alias, command).start()
    }

    fn at(&self, alias: &str, mut command: Command) -> Command {
        command.env("CUDA_MPS_PIPE_DIRECTORY", root(&self.gpu).join(alias));
        command
    }

    /// A tenant that is computing under MPS.
    #[track_caller]
    fn worker(&self, alias: &str) -> Process {
        let worker = self.attach(alias, self.gpu.tenant("init neighbour"));
        assert!(worker.expect("initialized").contains("mps=true"));
        worker.expect("progress");
        worker
    }
}

#[track_caller]
fn assert_computes(worker: &Process) {
    worker.skip_output();
    for _ in 0..3 {
        worker.expect("progress");
    }
}
