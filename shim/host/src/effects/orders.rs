//! Answers on the operator's socket. Anyone who can reach it may read.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use mps_shim_protocol::operator::{Order, Reply, Request};
use mps_shim_protocol::status::host::Listing;
use mps_shim_serve::connections;
use mps_shim_serve::socket::Peer;
use nix::unistd::geteuid;
use serde::Serialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use super::{Host, identity};
use crate::machine::Event;

const LONGEST_REQUEST: u64 = 2048;
/// For `nvidia-smi`, after which its last figures have to do.
const FRESH_FIGURES: Duration = Duration::from_millis(100);
const FIRST_FIGURES: Duration = Duration::from_secs(3);

impl Host {
    pub(super) async fn accept_operators(self: Rc<Self>, listener: UnixListener) {
        connections::serve(async move || Ok(Some(self.clone().answer(listener.accept().await?.0))))
            .await
    }

    async fn answer(self: Rc<Self>, mut stream: UnixStream) -> io::Result<()> {
        let mut line = Vec::new();
        BufReader::new((&mut stream).take(LONGEST_REQUEST)).read_until(b'\n', &mut line).await?;
        let reply = match serde_json::from_slice(&line) {
            Ok(Request::List) => json(Ok(self.listing().await)),
            Ok(Request::History) => json(Ok(self.machine().history())),
            Ok(Request::Order(order)) => json(self.obey(order, Peer::of(&stream))),
            Err(_) => json::<()>(Err(
                "the request is too long or not understood; use the binary that the daemon runs"
                    .into(),
            )),
        };
        stream.write_all(&reply?).await
    }

    async fn listing(self: &Rc<Self>) -> Listing {
        let patience =
            if self.machine().awaits_first_sample() { FIRST_FIGURES } else { FRESH_FIGURES };
        self.handle(Event::Watched);
        let _ = timeout(patience, self.sampled.notified()).await;
        self.machine().listing(self.now())
    }

    /// A tenant may have the whole directory mounted, and be root in its container.
    fn obey(self: &Rc<Self>, order: Order, peer: Option<Peer>) -> Reply<()> {
        let Some(peer) = peer.filter(|peer| identity::container(peer.pid.as_raw()).is_none())
        else {
            return Err("orders are not taken from another container or pid namespace; run this where the daemon runs".into());
        };
        if !peer.uid.is_root() && peer.uid != geteuid() {
            return Err(format!(
                "uid {} may only look; run this as root or as the daemon's user",
                peer.uid
            ));
        }
        self.machine().objection(&order).map_or(Ok(()), Err)?;
        self.handle(Event::Ordered(order));
        let trouble = self.store.borrow().trouble.clone();
        trouble.map_or(Ok(()), |cause| {
            Err(format!("it is in force, but may not outlive the daemon: {cause}"))
        })
    }
}

fn json<T: Serialize>(reply: Reply<T>) -> io::Result<Vec<u8>> {
    Ok(serde_json::to_vec(&reply)?)
}
