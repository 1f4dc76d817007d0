//! What the probe tells its parent, one JSON line at a time, so that a hang or crash can be placed.

use std::fmt;
use std::path::PathBuf;

use mps_shim_protocol::{Code, Gpu};
use serde::{Deserialize, Serialize};

/// All that the probe has seen so far. Each line replaces the one before.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    pub step: Step,
    /// Why `step` failed.
    pub error: Option<DriverError>,
    /// The probe's user may not open the control socket.
    pub denied: bool,
    pub library: Option<Library>,
    pub agent_loaded: bool,
    /// The target of each open UVM descriptor.
    pub uvm_descriptors: Vec<PathBuf>,
    pub gpus: Vec<SeenGpu>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    #[default]
    Start,
    Load,
    Init,
    Devices,
    Context,
    Kernel,
    Done,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DriverError {
    /// None for a missing library or symbol.
    pub code: Option<Code>,
    pub text: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Library {
    pub path: Option<String>,
    /// 1000 × major + 10 × minor.
    pub cuda_version: Option<i32>,
    pub records_contexts: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SeenGpu {
    pub uuid: Gpu,
    pub name: String,
    /// None on a driver too old to say.
    pub under_mps: Option<bool>,
    pub context: Option<SeenContext>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SeenContext {
    pub free_bytes: u64,
    pub total_bytes: u64,
    pub multiprocessors: i32,
    /// Why the driver would not compile the kernel's PTX.
    pub no_compiler: Option<Code>,
}

impl Progress {
    /// None until the GPUs are listed, and on a driver too old to say.
    pub fn under_mps(&self) -> Option<bool> {
        self.gpus.iter().filter_map(|gpu| gpu.under_mps).min()
    }

    /// Where the probe was, as in "it hung …".
    pub fn place(&self) -> String {
        match self.gpus.iter().find(|gpu| gpu.context.is_none()) {
            Some(gpu) if self.step >= Step::Context => format!("{} on {}", self.step, gpu.uuid),
            _ => self.step.to_string(),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Start => "while starting",
            Self::Load => "while loading the driver",
            Self::Init => "in cuInit",
            Self::Devices => "while listing the GPUs",
            Self::Context => "while creating a context",
            Self::Kernel => "while running a kernel",
            Self::Done => "while leaving",
        })
    }
}
