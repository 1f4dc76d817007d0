//! Runs a command-line tool under a deadline.

use std::io::{self, Write};
use std::pin::pin;
use std::process::Stdio;
use std::time::Duration;

use mps_shim_console::exit::{Exit, Failure};
use mps_shim_console::values::Brief;
use mps_shim_linux::child::{Child, die_with_parent};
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

/// Gives the tool's standard output. `input` is a line or two, and so fits in a pipe.
pub async fn ask(
    command: &mut Command,
    input: &str,
    deadline: Duration,
) -> Result<String, ToolError> {
    let tool = command.as_std().get_program().to_string_lossy().into_owned();
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let exchange = async {
        // The tool gets all of its input before it starts. Otherwise, if we were suspended while it
        // waited for input, it would block the control daemon's only connection.
        let (reader, mut writer) = io::pipe()?;
        writer.write_all(input.as_bytes()).map(|()| drop(writer))?;
        Child::spawn(die_with_parent(command).stdin(reader))?.output().await
    };
    match timeout_while_running(deadline, exchange).await {
        None => Err(ToolError::Silent { tool, deadline }),
        Some(Err(cause)) => Err(ToolError::Start { tool, cause }),
        Some(Ok(output)) if output.status.success() => {
            Ok(String::from_utf8_lossy(&output.stdout).trim().into())
        }
        Some(Ok(output)) => {
            let said =
                String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            Err(ToolError::Refused { tool, said: said.trim().into() })
        }
    }
}

/// A timeout that counts only the time during which this process runs. When this process is
/// stopped, frozen or starved, the tool may be too.
pub(crate) async fn timeout_while_running<T>(
    deadline: Duration,
    work: impl Future<Output = T>,
) -> Option<T> {
    const SLICES: u32 = 10;
    let mut work = pin!(work);
    for _ in 0..SLICES {
        if let Ok(result) = timeout(deadline / SLICES, &mut work).await {
            return Some(result);
        }
    }
    None
}
