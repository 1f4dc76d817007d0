//! The checks behind the gate, `doctor` and the daemon, and the embedded agent that they hand over.
//!
//! Only `probe_main` loads CUDA, in a child that is expendable.
#![forbid(unsafe_code)]

pub mod agent_library;
mod attempt;
pub mod check;
mod diagnosis;
mod driver;
pub mod gate;
pub mod memory_limit;
mod pipe;
pub mod probe;
pub mod probe_main;
pub mod progress;
mod protection;
mod server;
pub mod share;
pub mod share_checks;
pub mod survey;
pub mod thread_percentage;
mod visible_devices;
pub mod wait;

pub use pipe::{PipeDirectory, VARIABLE as PIPE_VARIABLE};
pub use visible_devices::hides_all_gpus;

/// A variable's value, unless it is blank: templates give an unset value as an empty one.
pub fn setting(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().into_owned();
    (!value.trim().is_empty()).then_some(value)
}
