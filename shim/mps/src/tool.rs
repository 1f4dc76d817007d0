//! Runs a command-line tool under a deadline.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use mps_shim_console::exit::{Exit, Failure};
use mps_shim_console::values::Brief;
use mps_shim_linux::child::die_with_parent;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::time::timeout;

#[derive(Debug, thiserror::Error)]
pub enum ToolError {
    #[error(
        "cannot run {tool}: {cause}; install the NVIDIA driver's utilities, or give this \
         container a GPU with NVIDIA_DRIVER_CAPABILITIES=compute,utility"
    )]
    Start { tool: String, cause: io::Error },
    #[error("{tool} gave no answer within {}", Brief(*.deadline))]
    Silent { tool: String, deadline: Duration },
    #[error("{tool} said {said:?}")]
    Refused { tool: String, said: String },
}

impl ToolError {
    /// What went wrong, without the advice that suits NVIDIA's tools alone.
    pub fn cause(&self) -> String {
        match self {
            Self::Start { tool, cause } => format!("cannot run {tool}: {cause}"),
            other => other.to_string(),
        }
    }

    pub fn unavailable(self) -> Failure {
        Failure::new(Exit::MpsUnavailable, self)
    }
}

/// Gives the tool's standard output.
pub async fn ask(
    command: &mut Command,
    input: &str,
    deadline: Duration,
) -> Result<String, ToolError> {
    let tool = command.as_std().get_program().to_string_lossy().into_owned();
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let exchange = async {
        let mut child = die_with_parent(command).kill_on_drop(true).spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            // A tool that leaves without reading explains itself in its output.
            let _ = stdin.write_all(input.as_bytes()).await;
        }
        child.wait_with_output().await
    };
    match timeout(deadline, exchange).await {
        Err(_) => Err(ToolError::Silent { tool, deadline }),
        Ok(Err(cause)) => Err(ToolError::Start { tool, cause }),
        Ok(Ok(output)) if output.status.success() => {
            Ok(String::from_utf8_lossy(&output.stdout).trim().into())
        }
        Ok(Ok(output)) => {
            let said =
                String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            Err(ToolError::Refused { tool, said: said.trim().into() })
        }
    }
}
