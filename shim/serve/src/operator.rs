//! The client side of the daemon's operator socket.

use std::io;
use std::path::PathBuf;

use mps_shim_console::exit::{Exit, Failure};
use mps_shim_console::values::{Brief, printable};
use mps_shim_protocol::operator::{Order, Reply, Request, SOCKET};
use mps_shim_protocol::status::host::Listing;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::connections::CONNECTION_TIME;

pub const USUAL_DIRECTORY: &str = "/run/mps-shim";

#[derive(clap::Args)]
#[group(skip)]
pub struct Daemon {
    /// The daemon's --directory
    #[arg(long, global = true, env = "MPS_SHIM_DIRECTORY", default_value = USUAL_DIRECTORY)]
    directory: PathBuf,
}

impl Daemon {
    pub fn at(directory: PathBuf) -> Self {
        Self { directory }
    }

    /// True on the daemon's host even if it is frozen, and false in a tenant's container.
    pub async fn is_in_our_pid_namespace(&self) -> bool {
        let stream = UnixStream::connect(self.directory.join(SOCKET)).await;
        stream.and_then(|it| it.peer_cred()).is_ok_and(|peer| peer.pid() > Some(0))
    }

    pub async fn list(&self) -> Result<Listing, Failure> {
        self.ask(&Request::List).await
    }

    pub async fn order(&self, order: Order) -> Result<(), Failure> {
        self.ask(&Request::Order(order)).await
    }

    pub async fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Failure> {
        let problem = match timeout(CONNECTION_TIME, self.exchange(request)).await {
            Ok(Ok(Ok(answer))) => return Ok(answer),
            Ok(Ok(Err(refusal))) => {
                return Err(Failure::new(Exit::WrongSettings, printable(&refusal)));
            }
            Ok(Err(error)) => format!(
                "({error}); start `mps-shim daemon` of this release, or name its directory with --directory"
            ),
            Err(_) => {
                format!("within {}; see whether it is stopped or frozen", Brief(CONNECTION_TIME))
            }
        };
        let message = format!("no daemon answers in {:?} {problem}", self.directory);
        Err(Failure::new(Exit::MpsUnavailable, message))
    }

    async fn exchange<T: DeserializeOwned>(&self, request: &Request) -> io::Result<Reply<T>> {
        let mut stream = UnixStream::connect(self.directory.join(SOCKET)).await?;
        stream.write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes()).await?;
        let mut reply = Vec::new();
        // A refusal can come before the whole of a long request was read, which resets the connection.
        let _ = stream.read_to_end(&mut reply).await;
        Ok(serde_json::from_slice(&reply)?)
    }
}
