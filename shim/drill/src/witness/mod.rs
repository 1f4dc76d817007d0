//! Judges a client's death without letting it do harm.
//!
//! The witness is a process of its own, which outlives whoever started it. It holds each victim's
//! real UVM descriptors until that victim's work has ended, so nothing faults. The victim's kernels
//! write the time to the observer's memory, which tells when they ended. The victim also has a
//! decoy, a FIFO named like the UVM device, whose last close is when its memory would have gone.
//!
//! It loads no CUDA itself, so nothing that happens on the GPU can block it or end it.

mod hold;
mod link;
pub mod observer;
mod protocol;

use std::io::{self, Write};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::thread;

use mps_shim_console::exit::{Exit, Failure, Outcome};
use mps_shim_mps::control::Control;
use mps_shim_mps::process::ControlDaemon;
use mps_shim_protocol::Gpu;
use nix::sys::prctl;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use tempfile::TempDir;
use tokio::task::spawn_blocking;

use self::hold::Holds;
use crate::PATIENCE;

pub use link::Link;
pub use protocol::{Event, now};

/// Writes an [`Event`] on each line, until its input has ended and its last hold has too.
///
/// Given a GPU, it also runs a control daemon for it. A server must not die under computing
/// clients, so that daemon has to last as long as the holds do.
pub async fn run(uuid: Option<String>) -> Outcome {
    // Neither a signal nor a kill by name that is meant for the drill may end a hold.
    prctl::set_name(c"mps-witness")?;
    for signal in [SIGINT, SIGTERM, SIGHUP, SIGQUIT] {
        signal_hook::flag::register(signal, Arc::new(AtomicBool::new(false)))?;
    }
    prctl::set_child_subreaper(true)?;
    let scratch = TempDir::with_prefix("mps-shim-drill-")?;
    let directory = scratch.path();
    let daemon = match uuid.map(Gpu) {
        Some(gpu) => Some(start_daemon(directory, gpu).await?),
        None => None,
    };

    let listener = UnixListener::bind(directory.join(protocol::SOCKET))?;
    let holds = Arc::new(Holds::new(directory, daemon.is_some()));
    let serving = Arc::clone(&holds);
    thread::Builder::new().spawn(move || {
        for connection in listener.incoming().flatten() {
            let holds = Arc::clone(&serving);
            // With no thread the victim is not held, and so does no work.
            let _ = thread::Builder::new().spawn(move || holds.serve(connection));
        }
    })?;
    announce(&Event::Ready { directory: directory.into() });

    spawn_blocking(move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        holds.close();
    })
    .await?;
    if let Some(daemon) = daemon {
        daemon.end().await;
    }
    Ok(Exit::SUCCESS)
}

async fn start_daemon(directory: &Path, gpu: Gpu) -> Result<ControlDaemon, Failure> {
    let unavailable = |error| Failure::new(Exit::MpsUnavailable, error);
    let daemon = ControlDaemon::spawn(directory, &[gpu], false, |_| {}).map_err(unavailable)?;
    let control = Control { directory: directory.into(), deadline: PATIENCE };
    daemon.answers(&control).await.map_err(unavailable)?;
    Ok(daemon)
}

/// The reader may have been killed, which changes nothing.
fn announce(event: &Event) {
    let _ = serde_json::to_string(event).map(|line| writeln!(io::stdout(), "{line}"));
}
