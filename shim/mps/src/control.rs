//! Commands to a control daemon, through `nvidia-cuda-mps-control`.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use mps_shim_protocol::INJECTION_VARIABLE;
use tokio::process::Command;

use super::tool::ask;

pub use super::tool::ToolError;

pub const TOOL: &str = "nvidia-cuda-mps-control";

#[derive(Clone)]
pub struct Control {
    pub directory: PathBuf,
    /// For each command.
    pub deadline: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Server {
    pub pid: i32,
    /// `ACTIVE`, `FAULT` or `INITIALIZING`.
    pub state: String,
    pub clients: Vec<i32>,
}

impl Server {
    pub fn is_faulted(&self) -> bool {
        self.state == "FAULT"
    }
}

impl Control {
    /// The tool exits 0 even where the daemon refuses the command, so callers read the answer.
    pub async fn send(&self, line: &str) -> Result<String, ToolError> {
        let mut command = Command::new(TOOL);
        ask(point_at(&mut command, &self.directory), &format!("{line}\n"), self.deadline).await
    }

    pub async fn server_pids(&self) -> Result<Vec<i32>, ToolError> {
        let said = self.send("get_server_list").await?;
        pids(&said).ok_or(ToolError::Refused { tool: TOOL.into(), said })
    }

    pub async fn servers(&self) -> Result<Vec<Server>, ToolError> {
        let mut servers = Vec::new();
        for pid in self.server_pids().await? {
            let state = self.send(&format!("get_server_status {pid}")).await?;
            // A server that has ended since the list was made is answered with a sentence.
            if let Some(clients) = pids(&self.send(&format!("get_client_list {pid}")).await?) {
                servers.push(Server { pid, state, clients });
            }
        }
        Ok(servers)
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
