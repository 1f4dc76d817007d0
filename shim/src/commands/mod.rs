//! A file for each verb.

pub mod daemon;
pub mod docker;
pub mod doctor;
pub mod drill;
pub mod exec;
pub mod generate;
pub mod gpu;
pub mod health;
pub mod history;
pub mod ps;
pub mod run;
pub mod runtime;
pub mod status;
pub mod stop;
pub mod tenant;

use std::io::{self, Write};

use mps_shim_console::exit::{Failure, Outcome};

/// Runs a verb's future on this thread alone, where `tokio::task::spawn_local` works.
pub fn block_on(verb: impl Future<Output = Outcome>) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let tasks = tokio::task::LocalSet::new();
    // Runs when the verb first waits, by which time it has installed its handlers.
    tasks.spawn_local(async { mps_shim_linux::inherited::release_signals(None) });
    let outcome = tasks.block_on(&runtime, verb);
    runtime.block_on(async {
        // The verb's tasks may own probes, which must not be killed in their MPS handshake.
        drop(tasks);
        mps_shim_preflight::probe::dropped_probes_ended().await;
    });
    outcome
}

/// Whether anyone still reads. A reader that has had enough is no error.
fn print(text: &str) -> Result<bool, Failure> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        written => Ok(written.is_ok()),
    }
}
