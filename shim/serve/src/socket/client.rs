//! The client side of the control socket.

use std::io;

use mps_shim_console::values::{Brief, printable};
use mps_shim_protocol::status::Status;
use nix::unistd::{Uid, geteuid};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::address::Address;
use super::peer::{Peer, uid_of_init};
use super::{Reply, Request};
use crate::connections::CONNECTION_TIME;

/// A status holds the workload's command line, which Linux lets reach 6 MiB.
const LONGEST_REPLY: u64 = 64 << 20;

/// Each message is worded to follow "the shim with pid N".
#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("cannot be reached: {0}; it may have just ended")]
    Unreachable(#[from] io::Error),
    #[error("is not the process that holds its socket")]
    Impostor,
    #[error("belongs to uid {0}, so it is not trusted; run this as that user")]
    OtherUser(Uid),
    #[error(
        "did not answer within {}; see whether it is stopped or frozen",
        Brief(CONNECTION_TIME)
    )]
    Silent,
    #[error("hung up without an answer; it may have just ended")]
    HungUp,
    #[error("gave a garbled answer; use the binary that it runs")]
    Garbled,
    #[error("refused: {}", printable(.0))]
    Refused(String),
}

#[derive(Debug, thiserror::Error)]
#[error("the shim with pid {pid} {problem}")]
pub struct AskError {
    pid: i32,
    problem: Problem,
}

/// A running shim, a tenant's or the daemon.
#[derive(Clone)]
pub struct Shim(pub(super) Address);

impl Shim {
    pub fn pid(&self) -> i32 {
        self.0.pid
    }

    pub async fn name(&self) -> Result<Option<String>, AskError> {
        self.ask(Request::Name).await
    }

    pub async fn status(&self) -> Result<Status, AskError> {
        self.ask(Request::Status).await
    }

    /// The status as raw JSON, including the fields that this release does not know.
    pub async fn whole_status(&self) -> Result<Value, AskError> {
        self.ask(Request::Status).await
    }

    pub async fn why_not_ready(&self) -> Result<Option<String>, AskError> {
        self.ask(Request::Health).await
    }

    pub async fn stop(&self) -> Result<(), AskError> {
        self.ask(Request::Stop).await
    }

    /// Joins this process to the tenant, and gives the variables that it must set.
    pub async fn adopt(&self) -> Result<Vec<(String, String)>, AskError> {
        self.ask(Request::Adopt).await
    }

    /// Falls back to [`Self::adopt`] for an older shim that does not know this request.
    pub async fn enter(&self) -> Result<Vec<(String, String)>, AskError> {
        match self.ask(Request::Enter).await {
            Err(AskError { problem: Problem::Refused(_), .. }) => self.adopt().await,
            answer => answer,
        }
    }

    /// Another user's shim is not trusted, since `exec` would run with variables that it chose.
    pub(super) async fn connect(&self) -> Result<UnixStream, Problem> {
        let stream = UnixStream::connect(self.0.path()).await?;
        let Peer { uid, .. } = Peer::of(&stream)
            .filter(|peer| peer.pid.as_raw() == self.pid())
            .ok_or(Problem::Impostor)?;
        let trusted = uid.is_root() || uid == geteuid() || Some(uid) == uid_of_init();
        trusted.then_some(stream).ok_or(Problem::OtherUser(uid))
    }

    pub(super) fn error(&self, problem: Problem) -> AskError {
        AskError { pid: self.pid(), problem }
    }

    async fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T, AskError> {
        let answer = timeout(CONNECTION_TIME, self.exchange(request)).await;
        answer.unwrap_or(Err(Problem::Silent)).map_err(|problem| self.error(problem))
    }

    async fn exchange<T: DeserializeOwned>(&self, request: Request) -> Result<T, Problem> {
        let mut stream = self.connect().await?;
        stream.write_all(format!("{}\n", json!(request)).as_bytes()).await?;
        let mut reply = Vec::new();
        stream.take(LONGEST_REPLY).read_to_end(&mut reply).await?;
        match serde_json::from_slice::<Reply<T>>(&reply) {
            Ok(reply) => reply.map_err(Problem::Refused),
            Err(error) if error.is_eof() => Err(Problem::HungUp),
            Err(_) => Err(Problem::Garbled),
        }
    }
}
