//! A GPU's memory, who has it, and whether the GPU is healthy.

use mps_shim_protocol::Gpu;
use serde::{Deserialize, Serialize};

pub use super::reader::Reader;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub gpu: Gpu,
    /// None on a GPU that has no memory of its own, and on a MIG instance.
    pub used_bytes: Option<u64>,
    pub total_bytes: Option<u64>,
    /// Its compute mode allows no second server.
    pub is_exclusive: bool,
    /// Every compute process, MPS servers and their clients included.
    pub users: Vec<User>,
    /// Such as `Reset` or `Reboot`. None if the GPU needs none, or if the driver cannot say.
    pub recovery_action: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    /// 0 if the driver does not give it.
    pub pid: i32,
    pub program: String,
    pub bytes: Option<u64>,
    pub is_server: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum ReadError {
    /// The driver says that the card is gone.
    #[error("{0}")]
    Lost(String),
    /// The read hung, or its tool is missing or failed. The card itself may be healthy.
    #[error("{0}")]
    Unreadable(String),
}

impl Usage {
    pub fn without_figures(gpu: Gpu) -> Self {
        Self {
            gpu,
            used_bytes: None,
            total_bytes: None,
            is_exclusive: false,
            users: Vec::new(),
            recovery_action: None,
        }
    }

    pub fn free_bytes(&self) -> Option<u64> {
        Some(self.total_bytes?.saturating_sub(self.used_bytes?))
    }
}

impl User {
    /// None for `nvidia-smi`, which some drivers list while it runs.
    pub(crate) fn new(pid: i32, path: &str, bytes: Option<u64>) -> Option<Self> {
        let program = path.rsplit('/').next().filter(|&program| program != "nvidia-smi")?;
        let is_server = program == "nvidia-cuda-mps-server";
        Some(Self { pid, program: program.into(), bytes, is_server })
    }
}
