//! A Nomad agent of the scenario's own, on loopback.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use mps_shim_tests::{Process, Signal, Spawn, eventually, stage};
use serde_json::Value;

use crate::engine::{Host, repository, succeed};
use crate::runtime::node::Node;

/// The host's hold would cover the controls too.
const NO_HOLD: &str = "MPS_SHIM_HOLD = \"0\"";

pub struct Agent<'host> {
    host: &'host Host,
    /// Its sandbox and its Docker, unless it has the machine's.
    node: Option<&'host Node>,
    address: String,
    rpc_port: u16,
    command: Command,
    pub process: Process,
    earlier: Vec<Process>,
    _alone: Option<File>,
}

/// What an agent is in its cluster.
pub enum Role<'first> {
    /// Server and client in development mode, which forgets everything when it ends.
    Development,
    /// Server and client. Its tasks outlive it, so it belongs in a sandbox.
    Lasting,
    ClientOf(&'first Agent<'first>),
}

fn nomad(node: Option<&Node>, words: &str) -> Command {
    let mut command = node.map_or_else(|| Command::new("nomad"), |node| node.command("nomad"));
    let given =
        command.get_envs().filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned())));
    let given: Vec<_> = given.collect();
    // No variable of the developer's may lead to a real cluster.
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).envs(given);
    command.env("CHECKPOINT_DISABLE", "1").args(words.split_whitespace());
    command
}

impl<'host> Agent<'host> {
    pub fn start(host: &'host Host) -> Self {
        Self::launch(host, None, Role::Development, &[repository("nomad/client.hcl")]).registered()
    }

    pub fn start_on(node: &'host Node) -> Self {
        let settings = [repository("nomad/client.hcl")];
        Self::launch(&node.host, Some(node), Role::Development, &settings).registered()
    }

    /// It does not wait for the agent to come up.
    pub fn launch(
        host: &'host Host,
        node: Option<&'host Node>,
        role: Role,
        settings: &[PathBuf],
    ) -> Self {
        // Agents on one machine share their cgroups.
        let alone = (!matches!(role, Role::ClientOf(_))).then(|| {
            let lock = std::env::temp_dir().join("mps-shim-test-nomad.lock");
            File::create(lock).inspect(|file| file.lock().unwrap()).unwrap()
        });
        let listeners = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [http, rpc, serf] = listeners.map(|listener| listener.local_addr().unwrap().port());
        let own = host.gpu.directory().join("agent.hcl");
        let text = format!(
            r#"name = "{}"
            ports {{ http = {http}, rpc = {rpc}, serf = {serf} }}
            advertise {{ http = "127.0.0.1", rpc = "127.0.0.1", serf = "127.0.0.1" }}
            client {{ cpu_total_compute = 4000 }}"#,
            host.name
        );
        fs::write(&own, text).unwrap();

        let role = match role {
            Role::Development => "-dev".into(),
            Role::Lasting => "-server -bootstrap-expect 1 -client".into(),
            Role::ClientOf(first) => format!("-client -servers 127.0.0.1:{}", first.rpc_port),
        };
        let mut command = nomad(node, &format!("agent {role} -data-dir"));
        command.arg(host.gpu.directory().join("nomad"));
        for file in [repository("nomad/dev.hcl"), own].iter().chain(settings) {
            command.arg("-config").arg(file);
        }
        let (address, process) = (format!("http://127.0.0.1:{http}"), command.start());
        Self {
            host,
            node,
            address,
            rpc_port: rpc,
            command,
            process,
            earlier: Vec::new(),
            _alone: alone,
        }
    }

    pub fn registered(self) -> Self {
        self.process.expect("node registration complete");
        self
    }

    pub fn pid(&self) -> i32 {
        if self.node.is_some() { self.process.child() } else { self.process.pid() }
    }

    pub fn restart(&mut self, signal: Signal) {
        mps_shim_tests::signal(self.pid(), signal);
        self.process.wait();
        let ended = std::mem::replace(&mut self.process, self.command.start());
        // Dropping it would kill its descendants, which run the tasks.
        self.earlier.push(ended);
        self.process.expect("node registration complete");
    }

    pub fn nomad(&self, words: &str) -> Command {
        let mut command = nomad(self.node, words);
        command.env("NOMAD_ADDR", &self.address);
        command
    }

    pub fn get(&self, path: &str) -> Value {
        serde_json::from_str(&succeed(self.nomad("operator api -X GET").arg(path))).unwrap()
    }

    /// Runs a job that is given as in Nomad's API.
    pub fn run(&self, job: &Value) {
        let file = self.host.gpu.directory().join("job.json");
        fs::write(&file, serde_json::json!({ "Job": job }).to_string()).unwrap();
        succeed(self.nomad("job run -detach -json").arg(file));
    }

    /// Runs one of the jobs in nomad/, or a variant of it, on the simulator.
    pub fn run_shipped(&self, file: &Path, variables: &[(&str, &str)]) {
        let (directory, shim) = (self.host.directory(), stage().shim());
        let mut common = vec![("directory", directory.to_str().unwrap()), ("memory", "512")];
        let simulator = format!(
            "{{ PATH = \"{0}:{1}:/bin\", LD_LIBRARY_PATH = {2:?}, MPS_SIM_DIRECTORY = {3:?}, {NO_HOLD} }}",
            stage().root().display(),
            stage().bin().display(),
            stage().lib(),
            self.host.gpu.directory().join("sim"),
        );
        let text = fs::read_to_string(file).unwrap();
        let no_hold = format!("{{ {NO_HOLD} }}");
        match text.contains("raw_exec") {
            true => common.push(("env", &simulator)),
            false => common.extend([("runtime", "runc"), ("env", &no_hold)]),
        }
        common.extend(text.contains("var.binary").then_some(("binary", shim.to_str().unwrap())));

        let mut command = self.nomad("job run -detach");
        for (name, value) in common.iter().chain(variables) {
            command.arg(format!("-var={name}={value}"));
        }
        succeed(command.arg(file));
    }

    /// The job's newest allocation, once there is one.
    pub fn allocation(&self, job: &str) -> Value {
        let mut newest = None;
        eventually("the job is placed", || {
            let all = self.get(&format!("/v1/job/{job}/allocations"));
            newest = all
                .as_array()
                .unwrap()
                .iter()
                .max_by_key(|one| one["CreateIndex"].as_u64())
                .cloned();
            newest.is_some()
        });
        newest.unwrap()
    }

    pub fn task(&self, job: &str) -> Value {
        self.allocation(job)["TaskStates"][job].take()
    }

    pub fn await_output(&self, job: &str, text: &str, count: usize) {
        let logs = format!("alloc logs {}", self.allocation(job)["ID"].as_str().unwrap());
        let has_it = || self.nomad(&logs).finish().stdout.matches(text).count() >= count;
        eventually(&format!("{job} has printed {text:?}"), has_it);
    }

    pub fn await_passing_check(&self, job: &str) {
        let id = self.allocation(job)["ID"].as_str().unwrap().to_owned();
        let checks = format!("/v1/client/allocation/{id}/checks");
        eventually(&format!("{job}'s check passes"), || {
            let found = self.nomad("operator api -X GET").arg(&checks).finish().stdout;
            found.contains(r#""Status":"success""#)
        });
    }

    /// Gives the status with which its task ended.
    pub fn stop(&self, job: &str) -> i64 {
        succeed(self.nomad("job stop -detach").arg(job));
        eventually("the task has ended", || self.task(job)["State"] == "dead");
        *self.exit_statuses(job).last().unwrap()
    }

    pub fn exit_statuses(&self, job: &str) -> Vec<i64> {
        let task = self.task(job);
        let ends =
            task["Events"].as_array().unwrap().iter().filter(|event| event["Type"] == "Terminated");
        ends.map(|event| event["ExitCode"].as_i64().unwrap()).collect()
    }
}

impl Drop for Agent<'_> {
    /// In development mode the agent takes its tasks with it.
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = Command::new("sh")
                .args(["-c", "tail -n 20 nomad/alloc/*/alloc/logs/*.0 >&2"])
                .current_dir(self.host.gpu.directory())
                .status();
        }
        if self.process.is_running() {
            mps_shim_tests::signal(self.pid(), Signal::SIGINT);
            self.process.wait_at_most(mps_shim_tests::deadline());
        }
    }
}
