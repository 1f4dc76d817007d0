//! The daemon as an operator and its tenants use it.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;

use mps_shim_tests::{Finished, Process, Setup, Signal, Spawn, deadline, eventually};
use nix::sys::signal::kill;
use nix::unistd::Pid;
use serde_json::Value;

use super::{Host, bare, daemon, root};

/// Ends the servers that outlive a scenario's daemons. Their tenants are dropped before it is.
pub struct KeptServers(PathBuf);

impl KeptServers {
    pub fn of(gpu: &mps_shim_tests::Gpu) -> Self {
        Self(root(gpu))
    }

    /// Control daemons and their servers.
    pub fn pids(&self) -> Vec<i32> {
        let label = format!("MPS_SHIM_SERVER={}/", self.0.display());
        let is_labelled = |pid: &i32| {
            let variables = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            variables.split(|&byte| byte == 0).any(|it| it.starts_with(label.as_bytes()))
        };
        let all = fs::read_dir("/proc").unwrap().flatten();
        all.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .filter(is_labelled)
            .collect()
    }
}

impl Drop for KeptServers {
    fn drop(&mut self) {
        self.pids().into_iter().for_each(|pid| _ = kill(Pid::from_raw(pid), Signal::SIGKILL));
    }
}

impl Host {
    pub fn keeping(setup: Setup, options: &str) -> (KeptServers, Self) {
        let gpu = bare(setup);
        let kept = KeptServers(root(&gpu));
        (kept, Self::once_ready(daemon(&gpu, &format!("--keep-servers {options}")).start(), gpu))
    }

    /// Ends the daemon with this signal, and starts another.
    pub fn restart(&mut self, signal: Signal, options: &str) {
        self.daemon.signal(signal);
        self.daemon.wait();
        self.start_again(options);
    }

    pub fn start_again(&mut self, options: &str) {
        self.daemon = daemon(&self.gpu, &format!("--keep-servers {options}")).start();
        eventually("the daemon answers", || self.operate("ps").status == 0);
    }

    pub fn operator(&self, words: &str) -> Command {
        let mut command = self.gpu.shim(words);
        command.env("MPS_SHIM_DIRECTORY", root(&self.gpu));
        command
    }

    pub fn operate(&self, words: &str) -> Finished {
        self.operator(words).finish()
    }

    /// Gives what it prints.
    #[track_caller]
    pub fn order(&self, words: &str) -> String {
        let done = self.operate(words);
        assert_eq!(done.status, 0, "{words}: {done:?}");
        done.stdout
    }

    #[track_caller]
    pub fn json(&self, verb: &str) -> Value {
        serde_json::from_str(&self.order(&format!("{verb} --json"))).unwrap()
    }

    /// The first GPU in `ps`.
    pub fn card(&self) -> Value {
        self.json("ps")["gpus"][0].clone()
    }

    #[track_caller]
    pub fn card_once(&self, what: &str, is_true: impl Fn(&Value) -> bool) -> Value {
        let mut card = Value::Null;
        eventually(what, || {
            card = self.card();
            is_true(&card)
        });
        card
    }

    #[track_caller]
    pub fn tenant_once(&self, name: &str, is_true: impl Fn(&Value) -> bool) -> Value {
        let find = |card: &Value| {
            list(&card["tenants"]).iter().find(|it| it["name"] == name && is_true(it)).cloned()
        };
        find(&self.card_once(&format!("ps shows {name} so"), |card| find(card).is_some())).unwrap()
    }

    #[track_caller]
    pub fn await_cover(&self, pid: i32) {
        self.card_once("the client is covered", |card| {
            clients(card).any(|client| client["pid"] == pid && client["covered"] == true)
        });
    }

    #[track_caller]
    pub fn await_servers(&self, count: usize) -> Vec<Value> {
        let card =
            self.card_once("so many servers are left", |it| list(&it["servers"]).len() == count);
        list(&card["servers"]).into()
    }

    /// Waits until the history has so many.
    #[track_caller]
    pub fn faults(&self, count: usize) -> Vec<Value> {
        eventually("the fault is recorded", || {
            list(&self.json("history")["faults"]).len() >= count
        });
        list(&self.json("history")["faults"]).into()
    }

    /// A tenant of the first GPU, as in `run("--name web", "open idle")`.
    pub fn run(&self, options: &str, steps: &str) -> Process {
        self.attach("0", self.gpu.shim(&format!("run --mps require {options} -- tenant {steps}")))
    }

    /// One that has begun to compute under MPS.
    #[track_caller]
    pub fn computing(&self, options: &str) -> Process {
        let tenant = self.run(options, "init neighbour");
        assert!(tenant.expect_stdout("initialized").contains("mps=true"));
        tenant.expect_stdout("progress");
        tenant
    }

    /// How many UVM descriptors the daemon has.
    pub fn descriptors_held(&self) -> usize {
        let open = fs::read_dir(format!("/proc/{}/fd", self.daemon.pid())).unwrap().flatten();
        let paths = open.filter_map(|entry| fs::read_link(entry.path()).ok());
        paths.filter(|path| path.to_string_lossy().contains("dev/nvidia-uvm")).count()
    }

    /// For a daemon that was given `--listen`.
    pub fn get(&self, route: &str) -> String {
        get(&self.daemon, route)
    }

    /// The log of the first GPU's first server.
    pub fn server_log(&self) -> PathBuf {
        root(&self.gpu).join(format!("servers/{}.log", self.card()["servers"][0]["id"]))
    }

    /// Runs a script as a tenant's entrypoint would, with the first GPU's directory writable.
    pub fn script(&self, text: &str) -> Process {
        let mut shell = self.gpu.command("sh");
        shell.args(["-c", &format!("cd $CUDA_MPS_PIPE_DIRECTORY; {text}")]);
        self.attach("0", shell)
    }

    /// Changes the first simulated GPU, as tests/README.md lists.
    pub fn set(&self, condition: &str, value: &str) {
        fs::write(self.gpu.directory().join(format!("sim/{condition}-0")), value).unwrap();
    }
}

pub fn get(daemon: &Process, route: &str) -> String {
    let log = daemon.stderr();
    let address = log.split_once("address=").and_then(|(_, rest)| rest.lines().next());
    let mut stream = TcpStream::connect(address.expect("the daemon listens")).unwrap();
    stream.set_read_timeout(Some(deadline())).unwrap();
    write!(stream, "GET {route} HTTP/1.1\r\nHost: here\r\nConnection: close\r\n\r\n").unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    response
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn clients(card: &Value) -> impl Iterator<Item = &Value> {
    list(&card["tenants"]).iter().flat_map(|tenant| list(&tenant["clients"]))
}

#[track_caller]
pub fn pid(value: &Value) -> i32 {
    value.as_i64().expect("a pid") as i32
}
