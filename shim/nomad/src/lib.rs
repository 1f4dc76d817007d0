//! A device plugin for Nomad. It offers each GiB of a GPU's memory as one device.
//!
//! It must never keep an account of its own: what it offers follows from the daemon's last listing.
#![forbid(unsafe_code)]

mod describe;
mod messages;
mod offer;
mod plugin;
mod reserve;
mod routes;
mod settings;

use std::convert::Infallible;
use std::env;
use std::io::{self, Write};
use std::sync::Arc;

use futures_util::stream;
use mps_shim_console::exit::{Exit, Failure, Outcome};
use tokio::net::UnixListener;
use tonic::transport::Server;

use crate::plugin::Plugin;

/// Nomad sets it for the plugins that it starts.
const COOKIE: &str = "NOMAD_PLUGIN_MAGIC_COOKIE";

/// Serves Nomad's agent until that shuts the plugin down.
pub fn run() -> Outcome {
    if env::var_os(COOKIE).is_none() {
        let message = "mps-shim-nomad is a plugin that Nomad starts; link it into the agent's \
            plugin_dir, and add `plugin \"mps-shim-nomad\" {}` to the agent's configuration";
        return Err(Failure::new(Exit::WrongSettings, message));
    }
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(serve())
}

async fn serve() -> Outcome {
    let directory = tempfile::Builder::new().prefix("mps-shim-nomad-").tempdir()?;
    let socket = directory.path().join("socket");
    let listener = UnixListener::bind(&socket).map_err(|error| {
        Failure::new(Exit::Shim, format!("cannot listen on {socket:?}: {error}; check TMPDIR"))
    })?;
    // The numbers are the versions of the handshake and of Nomad's plugin protocol.
    writeln!(io::stdout(), "1|2|unix|{}|grpc", socket.display())?;

    let plugin = Arc::new(Plugin::default());
    let served = plugin.clone();
    let service = tower::service_fn(move |request| {
        let plugin = served.clone();
        async move { Ok::<_, Infallible>(routes::answer(plugin, request).await) }
    });
    let connections = stream::poll_fn(move |context| {
        listener.poll_accept(context).map(|accepted| Some(accepted.map(|(stream, _)| stream)))
    });
    tokio::select! {
        ended = Server::builder().serve_with_incoming(service, connections) => ended?,
        () = plugin.shutdown.notified() => {}
    }
    Ok(Exit::SUCCESS)
}
