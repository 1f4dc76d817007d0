//! What the installed control program can do, from its own help.

use std::env;
use std::time::Duration;

use nix::unistd::geteuid;
use tokio::process::Command;

use super::control::TOOL;
use super::tool::{ToolError, ask};

pub const PROTOCOL_VARIABLE: &str = "CUDA_MPS_PROTOCOL_VERSION";
const DEADLINE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protocol {
    #[default]
    V2,
    V3,
}

impl Protocol {
    pub(crate) fn number(self) -> &'static str {
        match self {
            Self::V2 => "2",
            Self::V3 => "3",
        }
    }

    pub(crate) fn multi_user_flag(self) -> &'static str {
        match self {
            Self::V2 => "-M",
            Self::V3 => "-m",
        }
    }
}

pub struct Abilities {
    pub protocol: Protocol,
    /// Whether one server can take clients of every uid, which needs root and a recent driver.
    pub multi_user: bool,
    /// Why the protocol is not the one that the environment asks for.
    pub complaint: Option<String>,
}

impl Abilities {
    /// Protocol 3 is used only if the environment asks for it and the control program supports it.
    pub async fn find() -> Result<Self, ToolError> {
        let asked = env::var(PROTOCOL_VARIABLE).unwrap_or_default();
        let is_root = geteuid().is_root();
        let why = match asked.trim() {
            "" | "2" => None,
            "3" if help(Protocol::V3).await?.contains("namespace") => {
                return Ok(Self { protocol: Protocol::V3, multi_user: is_root, complaint: None });
            }
            "3" => Some("this driver lacks protocol 3"),
            _ => Some("it is neither 2 nor 3"),
        };
        Ok(Self {
            protocol: Protocol::V2,
            multi_user: help(Protocol::V2).await?.contains("-M") && is_root,
            complaint: why.map(|why| {
                format!("{PROTOCOL_VARIABLE}={asked:?} is ignored, as {why}; using protocol 2")
            }),
        })
    }
}

/// Only `-h` is safe to try. For example, `-q` quits under protocol 3, but means something else to
/// driver 580.
async fn help(protocol: Protocol) -> Result<String, ToolError> {
    let mut command = Command::new(TOOL);
    match ask(command.arg("-h").env(PROTOCOL_VARIABLE, protocol.number()), "", DEADLINE).await {
        Ok(said) | Err(ToolError::Refused { said, .. }) => Ok(said),
        Err(error) => Err(error),
    }
}
