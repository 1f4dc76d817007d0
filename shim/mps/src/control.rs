//! Commands to a control daemon, through `nvidia-cuda-mps-control`.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use mps_shim_protocol::INJECTION_VARIABLE;
use nix::unistd::geteuid;
use tokio::process::Command;
use tokio::time::{Instant, sleep};

use super::greeting::{Greeting, SOCKET, greet};
use super::limits::Defaults;
use super::protocol3::{self, CSV, Listed, SERVER};
use super::tool::ask;

pub use super::tool::ToolError;

pub const TOOL: &str = "nvidia-cuda-mps-control";
/// The state of a server on driver 535, which has no command to tell it.
pub const UNTOLD: &str = "UNKNOWN";
const POLL: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct Control {
    pub directory: PathBuf,
    /// The time limit for each command.
    pub deadline: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Server {
    pub pid: i32,
    /// In the daemon's words, such as `ACTIVE`, `FAULT` or `Ready`; or [`UNTOLD`].
    pub state: String,
    pub clients: Vec<i32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Servers(Vec<Server>),
    /// How the control daemon failed to answer.
    Missed(String),
    /// What kept the question from reaching the control daemon.
    NotAsked(String),
}

impl Server {
    pub fn is_faulted(&self) -> bool {
        self.state.to_ascii_uppercase().starts_with("FAULT")
    }
}

impl Control {
    /// The tool exits 0 even where the daemon refuses the command, so callers read the answer.
    pub async fn send(&self, line: &str) -> Result<String, ToolError> {
        let mut command = Command::new(TOOL);
        ask(point_at(&mut command, &self.directory), &format!("{line}\n"), self.deadline).await
    }

    pub async fn server_pids(&self) -> Result<Vec<i32>, ToolError> {
        if protocol3::is_used_in(&self.directory) {
            return Ok(self.named_servers().await?.iter().filter_map(|it| it.pid).collect());
        }
        let said = self.send("get_server_list").await?;
        pids(&said).ok_or(ToolError::Refused { tool: TOOL.into(), said })
    }

    pub async fn servers(&self) -> Result<Vec<Server>, ToolError> {
        if protocol3::is_used_in(&self.directory) {
            return self.running_named_servers().await;
        }
        let mut servers = Vec::new();
        for pid in self.server_pids().await? {
            let said = self.send(&format!("get_server_status {pid}")).await?;
            let state = if said.starts_with("Unknown command") { UNTOLD.into() } else { said };
            // If the server has ended since it was listed, the answer is an error sentence instead
            // of pids.
            if let Some(clients) = pids(&self.send(&format!("get_client_list {pid}")).await?) {
                servers.push(Server { pid, state, clients });
            }
        }
        Ok(servers)
    }

    /// Like `servers`, but distinguishes a failure of the control daemon from a failure on our
    /// side.
    pub async fn check(&self) -> Answer {
        let error = match self.servers().await {
            Ok(servers) => return Answer::Servers(servers),
            Err(error @ ToolError::Silent { .. }) => return Answer::Missed(error.to_string()),
            Err(error @ ToolError::Start { .. }) => return Answer::NotAsked(error.cause()),
            Err(refusal) => refusal,
        };
        // The tool fails too when it lacks a library or a descriptor.
        match greet(&self.directory, self.deadline).await {
            Greeting::Silent => Answer::Missed(error.to_string()),
            Greeting::Dead if self.directory.join(SOCKET).exists() => {
                Answer::Missed(error.to_string())
            }
            _ => Answer::NotAsked(error.to_string()),
        }
    }

    /// Sets the limits for clients that attach later, on each of the control daemon's first `gpus`
    /// GPUs.
    pub async fn limit(&self, limits: Defaults, gpus: usize) -> Result<(), ToolError> {
        if protocol3::is_used_in(&self.directory) {
            return self.limit_named_server(limits).await;
        }
        self.set(limits, gpus, "set_default", "").await?;
        // Defaults apply only to later servers, and an adopted control daemon has a server already.
        for server in self.server_pids().await? {
            self.set(limits, gpus, "set", &format!(" {server}")).await?;
        }
        Ok(())
    }

    async fn set(
        &self,
        limits: Defaults,
        gpus: usize,
        verb: &str,
        server: &str,
    ) -> Result<(), ToolError> {
        let memory = (0..gpus).filter_map(|gpu| {
            Some(format!("{verb}_device_pinned_mem_limit{server} {gpu} {}M", limits.memory_limit?))
        });
        let threads = (limits.thread_percentage)
            .map(|share| format!("{verb}_active_thread_percentage{server} {share}"));
        for command in memory.chain(threads) {
            // The tool prints nothing or a number on success, and a sentence on refusal.
            let said = self.send(&command).await?;
            if said.starts_with(|first: char| !first.is_ascii_digit()) {
                let tool = format!("{TOOL}, given `{command}`,");
                return Err(ToolError::Refused { tool, said });
            }
        }
        Ok(())
    }
}

/// Protocol 3, whose commands are arguments, and whose tool fails when one is refused.
impl Control {
    async fn call(&self, words: &[&str]) -> Result<String, ToolError> {
        let mut command = Command::new(TOOL);
        ask(
            point_at(&mut command, &self.directory).args(["-p", "3"]).args(words),
            "",
            self.deadline,
        )
        .await
    }

    async fn named_servers(&self) -> Result<Vec<Listed>, ToolError> {
        let said = self.call(&["server", "list", CSV]).await?;
        protocol3::servers(&said).ok_or(ToolError::Refused { tool: TOOL.into(), said })
    }

    async fn running_named_servers(&self) -> Result<Vec<Server>, ToolError> {
        let mut servers = Vec::new();
        for Listed { name, pid, status } in self.named_servers().await? {
            let Some(pid) = pid else { continue };
            let said = self.call(&["client", "list", &format!("--server={name}"), CSV]).await?;
            let clients = pids(&protocol3::client_column(&said));
            let clients = clients.ok_or(ToolError::Refused { tool: TOOL.into(), said })?;
            servers.push(Server { pid, state: status, clients });
        }
        Ok(servers)
    }

    /// Under protocol 3 limits belong to a server, so the server is created first.
    async fn limit_named_server(&self, limits: Defaults) -> Result<(), ToolError> {
        if !self.named_servers().await?.iter().any(|server| server.name == SERVER) {
            self.call(&["server", "create", SERVER, &format!("--uid={}", geteuid())]).await?;
            self.await_named_server().await?;
        }
        let memory = limits.memory_limit.map(|size| format!("--pinned-memory-limit={size}M"));
        let threads = limits.thread_percentage.map(|it| format!("--active-thread-percentage={it}"));
        let server = format!("--server={SERVER}");
        for limit in memory.into_iter().chain(threads) {
            self.call(&["namespace", "set", "default", &server, &limit]).await?;
        }
        Ok(())
    }

    async fn await_named_server(&self) -> Result<(), ToolError> {
        let end = Instant::now() + self.deadline;
        loop {
            let said = self.call(&["server", "get", SERVER, "status"]).await?;
            if said.eq_ignore_ascii_case("ready") {
                return Ok(());
            } else if Instant::now() >= end {
                let tool = format!("{TOOL}, asked whether its new server is ready,");
                return Err(ToolError::Refused { tool, said });
            }
            sleep(POLL).await;
        }
    }
}

pub fn pids(answer: &str) -> Option<Vec<i32>> {
    let mut pids: Vec<i32> =
        answer.split_whitespace().map(|word| word.parse().ok()).collect::<Option<_>>()?;
    pids.sort_unstable();
    // Processes outside the daemon's pid namespace all have the pid 0.
    pids.dedup_by(|one, other| one == other && *one > 0);
    Some(pids)
}

/// Makes a command use the daemon in `directory`, with none of this process's MPS or shim settings.
pub fn point_at<'a>(command: &'a mut Command, directory: &Path) -> &'a mut Command {
    let inherited =
        ["CUDA_MPS_", "MPS_SHIM_", "CUDA_VISIBLE_DEVICES", "NOTIFY_SOCKET", INJECTION_VARIABLE];
    for (name, _) in env::vars_os() {
        if inherited.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes())) {
            command.env_remove(name);
        }
    }
    command.env("CUDA_MPS_PIPE_DIRECTORY", directory)
}
