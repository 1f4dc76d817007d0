//! A file for each verb.

pub mod daemon;
pub mod docker;
pub mod doctor;
pub mod drill;
pub mod exec;
pub mod generate;
pub mod health;
pub mod run;
pub mod status;
pub mod stop;

use mps_shim_console::exit::Outcome;

/// Runs a verb's future on this thread alone, where `tokio::task::spawn_local` works.
pub fn block_on(verb: impl Future<Output = Outcome>) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    tokio::task::LocalSet::new().block_on(&runtime, verb)
}
