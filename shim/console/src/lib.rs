//! How a command reads its values, logs and fails.
//!
//! It knows nothing of CUDA, MPS or containers, and its log never makes the caller wait.
#![forbid(unsafe_code)]

pub mod exit;
pub mod log;
pub mod values;
