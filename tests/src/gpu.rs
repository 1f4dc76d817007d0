//! A GPU, simulated or real, with a private control daemon.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{Process, Signal, Spawn, eventually, is_alive, kernel_log, safety, stage, wrapped};

const CONTROL: &str = "nvidia-cuda-mps-control";
/// Whatever of these the test runner inherited must not steer a scenario.
const FOREIGN_VARIABLES: [&str; 6] =
    ["CUDA_MPS_", "CUDA_INJECTION", "MPS_SHIM_", "MPS_SIM_", "NOMAD_", "NOTIFY_SOCKET"];

pub fn is_real_gpu() -> bool {
    match env::var("MPS_SHIM_TEST_GPU").unwrap_or_default().as_str() {
        "real" => true,
        "" | "simulated" => false,
        other => panic!("MPS_SHIM_TEST_GPU is real or simulated, not {other:?}"),
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Daemon {
    #[default]
    MultiUser,
    SingleUser,
    NotStarted,
}

#[derive(Default)]
pub struct Setup {
    daemon: Daemon,
    variables: Vec<(OsString, OsString)>,
}

impl Setup {
    pub fn daemon(self, daemon: Daemon) -> Self {
        Self { daemon, ..self }
    }

    /// Only the simulator has several.
    pub fn gpus(self, count: usize) -> Self {
        self.env("MPS_SIM_GPUS", count.to_string())
    }

    /// A variable for the daemon and for every command.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        assert!(!(is_real_gpu() && name.starts_with("MPS_SIM_")), "{name} needs the simulator");
        self.variables.push((name.into(), value.as_ref().into()));
        self
    }

    /// On a real GPU, this skips a scenario that has not called [`crate::harmless`].
    pub fn start(self) -> Gpu {
        safety::skip_unless_allowed();
        kernel_log::check();
        // A socket's path has at most 107 bytes, which TMPDIR may not leave room for.
        let directory = tempfile::Builder::new().prefix("mps-").tempdir_in("/tmp").unwrap();
        let path = directory.path();
        for shared in [path.into(), path.join("pipe"), path.join("log"), path.join("sim")] {
            fs::create_dir_all(&shared).unwrap();
            fs::set_permissions(shared, Permissions::from_mode(0o777)).unwrap();
        }
        let mut variables: Vec<(OsString, OsString)> = vec![
            ("CUDA_MPS_PIPE_DIRECTORY".into(), path.join("pipe").into()),
            ("CUDA_MPS_LOG_DIRECTORY".into(), path.join("log").into()),
        ];
        let mut programs = vec![stage().root().to_owned()];
        if !is_real_gpu() {
            programs.push(stage().bin());
            variables.push(("LD_LIBRARY_PATH".into(), stage().lib().into()));
            variables.push(("MPS_SIM_DIRECTORY".into(), path.join("sim").into()));
        }
        programs.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
        variables.push(("PATH".into(), env::join_paths(programs).unwrap()));
        variables.extend(safety::is_harmless().then(|| (safety::MARK.into(), path.into())));
        variables.extend(self.variables);
        let mut gpu = Gpu { daemon: None, variables, directory };
        gpu.start_daemon(self.daemon);
        gpu
    }
}

pub struct Gpu {
    daemon: Option<Process>,
    variables: Vec<(OsString, OsString)>,
    directory: TempDir,
}

impl Gpu {
    /// One GPU, with a multi-user daemon.
    pub fn start() -> Self {
        Self::setup().start()
    }

    pub fn setup() -> Setup {
        Setup::default()
    }

    /// A directory for the scenario's own files too, which any user can write.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn pipe_directory(&self) -> PathBuf {
        self.directory().join("pipe")
    }

    /// A program in this GPU's environment, whose `PATH` has `mps-shim` and `tenant`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        kernel_log::assert_no_alarm();
        let mut command = Command::new(program);
        for (name, _) in env::vars_os() {
            if FOREIGN_VARIABLES.iter().any(|start| name.to_string_lossy().starts_with(start)) {
                command.env_remove(name);
            }
        }
        if !is_real_gpu() {
            command.env_remove("CUDA_VISIBLE_DEVICES");
        }
        command.envs(self.variables.iter().cloned());
        command
    }

    /// `mps-shim` with these words, as in `shim("run --stop-timeout 2s -- tenant open idle")`.
    pub fn shim(&self, words: &str) -> Command {
        self.with_words(stage().shim(), words)
    }

    /// A tenant with these steps and no shim.
    pub fn tenant(&self, steps: &str) -> Command {
        self.with_words(stage().tenant(), steps)
    }

    fn with_words(&self, program: PathBuf, words: &str) -> Command {
        let mut command = self.command(program);
        command.args(words.split_whitespace());
        command
    }

    /// A value for `LD_LIBRARY_PATH`, with a simulated driver that has only the calls kept.
    pub fn reduced_driver(&self, keep: impl Fn(&str) -> bool) -> PathBuf {
        let directory = TempDir::new_in(self.directory()).unwrap().keep();
        stage().write_reduced_driver(&directory, keep);
        directory
    }

    /// Replaces the fixture's daemon, and returns once the new one answers.
    pub fn start_daemon(&mut self, kind: Daemon) {
        self.daemon = None;
        let options: &[&str] = match kind {
            Daemon::MultiUser => &["-f", "-M"],
            Daemon::SingleUser => &["-f"],
            Daemon::NotStarted => return,
        };
        let mut daemon = self.command(CONTROL);
        daemon.args(options);
        if self.is_harmless() {
            // If the harness is killed, the daemon's next line of log must not end it under its clients.
            daemon = wrapped(&["sh", "-c", r#"trap '' PIPE; exec "$@""#, "sh"], &daemon);
        }
        self.daemon = Some(daemon.start());
        eventually("the control daemon answers", || {
            assert!(self.daemon().is_running(), "the control daemon has ended");
            self.try_control("get_server_list").is_some()
        });
    }

    pub(crate) fn is_harmless(&self) -> bool {
        self.variables.iter().any(|(name, _)| name == safety::MARK)
    }

    /// For its log, or to stop it with a signal.
    pub fn daemon(&self) -> &Process {
        self.daemon.as_ref().expect("the fixture has started a daemon")
    }

    /// Whether a client has died in its handshake, after which the server takes no other.
    pub fn has_lost_a_newcomer(&self) -> bool {
        // The control daemon logs the same words in healthy runs.
        self.daemon()
            .has_said(|line| line.contains(" Server ") && line.ends_with("valid credentials"))
    }

    /// Returns once its server has gone too. The pipe directory keeps its files.
    pub fn kill_daemon(&self) {
        let servers = crate::children(self.daemon().pid());
        self.daemon().signal(Signal::SIGKILL);
        self.daemon().wait();
        eventually("the server has gone", || !servers.iter().any(|&pid| is_alive(pid)));
    }

    /// What the control tool prints for a command, trimmed.
    #[track_caller]
    pub fn control(&self, command: &str) -> String {
        self.try_control(command).expect("the control daemon answers")
    }

    fn try_control(&self, command: &str) -> Option<String> {
        let mut tool = self.command("sh");
        let tool = tool.args(["-c", &format!("echo \"$0\" | {CONTROL}"), command]).finish();
        (tool.status == 0).then(|| tool.stdout.trim().into())
    }

    /// The server starts with the first client.
    #[track_caller]
    pub fn server_pid(&self) -> i32 {
        self.control("get_server_list").parse().expect("the daemon has one server")
    }

    /// `ACTIVE` or `FAULT`.
    #[track_caller]
    pub fn server_status(&self) -> String {
        self.control(&format!("get_server_status {}", self.server_pid()))
    }

    #[track_caller]
    pub fn clients(&self) -> Vec<i32> {
        let list = self.control(&format!("get_client_list {}", self.server_pid()));
        list.lines().map(|pid| pid.parse().expect("a client's pid")).collect()
    }

    /// In the host's order.
    pub fn uuids(&self) -> Vec<String> {
        let query = ["--query-gpu=uuid", "--format=csv,noheader"];
        self.command("nvidia-smi").args(query).finish().stdout.lines().map(Into::into).collect()
    }
}
