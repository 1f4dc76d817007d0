//! NVIDIA's programs: a control daemon's process, its commands and its log, and the GPUs and their use.
//!
//! It never loads CUDA and never sends `terminate_client`. It loads NVML only in a child process.
//! Every call has a deadline.
#![forbid(unsafe_code)]

pub mod abilities;
pub mod card;
pub mod control;
pub mod gpus;
pub mod greeting;
pub mod limits;
pub mod log;
pub mod log_file;
mod naming;
mod nodes;
pub mod nvml;
pub mod process;
pub mod protocol3;
mod reader;
mod smi;
pub mod tool;
pub mod usage;

/// NVIDIA's default pipe directories. The second is the default under control protocol 3.
pub const DEFAULT_DIRECTORIES: [&str; 2] = ["/tmp/nvidia-mps", "/run/nvidia-mps"];
