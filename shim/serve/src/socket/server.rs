//! The server side of the control socket, in the running shim.

use std::io;
use std::rc::Rc;

use mps_shim_console::exit::{Exit, Failure};
use mps_shim_linux::User;
use nix::unistd::{Uid, geteuid};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use super::address::Address;
use super::peer::Peer;
use super::{Reply, Request};
use crate::{Subject, connections};

const LONGEST_REQUEST: u64 = 256;

struct Server {
    subject: Rc<dyn Subject>,
    name: Option<String>,
    /// The users who may change something. Anyone in the pid namespace may read.
    owners: [Uid; 3],
}

/// Binds now, and serves on the current `LocalSet`. `user` may stop the shim, as root and its own user may.
pub fn serve(
    subject: Rc<dyn Subject>,
    name: Option<&str>,
    user: Option<User>,
) -> Result<(), Failure> {
    let listener =
        Address::fresh().and_then(|at| UnixListener::bind(at.path())).map_err(|error| {
            let remedy = "mount /proc, and allow Unix sockets";
            Failure::new(Exit::Shim, format!("cannot open the control socket: {error}; {remedy}"))
        })?;
    let own = geteuid();
    let owners = [Uid::from_raw(0), own, user.map_or(own, |user| user.uid)];
    let server = Rc::new(Server { subject, name: name.map(Into::into), owners });
    tokio::task::spawn_local(connections::serve(async move || {
        let (stream, _) = listener.accept().await?;
        Ok(Peer::of(&stream).map(|peer| server.clone().exchange(stream, peer)))
    }));
    Ok(())
}

impl Server {
    async fn exchange(self: Rc<Self>, mut stream: UnixStream, peer: Peer) -> io::Result<()> {
        let mut line = Vec::new();
        BufReader::new((&mut stream).take(LONGEST_REQUEST)).read_until(b'\n', &mut line).await?;
        let reply = serde_json::from_slice(&line)
            .map_err(|_| "the request is not understood; use the binary that the shim runs".into())
            .and_then(|request| self.answer(request, peer));
        stream.write_all(format!("{}\n", json!(reply)).as_bytes()).await
    }

    fn answer(&self, request: Request, peer: Peer) -> Reply<Value> {
        Ok(match request {
            Request::Name => json!(self.name),
            Request::Status => json!(self.subject.status()),
            Request::Health => json!(self.subject.ready().err()),
            Request::Stop | Request::Adopt | Request::Enter if !self.owners.contains(&peer.uid) => {
                return Err(format!(
                    "uid {} may only read its state; run this as root or as the workload's user",
                    peer.uid
                ));
            }
            Request::Stop => {
                self.subject.stop();
                Value::Null
            }
            Request::Enter => json!(self.subject.enter(peer.pid)?),
            Request::Adopt => json!(self.subject.adopt(peer.pid)?),
        })
    }
}
