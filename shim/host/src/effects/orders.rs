//! Answers requests on the operator's socket. Anyone who can connect may read the state.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use mps_shim_protocol::Gpu;
use mps_shim_protocol::operator::{Order, Picked, Reply, Request};
use mps_shim_protocol::share::Share;
use mps_shim_protocol::status::host::Listing;
use mps_shim_serve::connections;
use mps_shim_serve::socket::Peer;
use nix::unistd::geteuid;
use serde::Serialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use super::{Host, identity};
use crate::machine::{Event, Time};

/// Enough for a pick among hundreds of GPUs.
const LONGEST_REQUEST: u64 = 32 << 10;
const LONGEST_ORDER: usize = 2048;
/// How long `ps` waits for the cards to be read, after which their last figures have to do.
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
            Ok(Request::Pick(choices)) => json(Ok(self.pick(&choices, Share::default()).await)),
            Ok(Request::PickFor(choices, share)) => json(Ok(self.pick(&choices, share).await)),
            Ok(Request::Order(order)) if line.len() <= LONGEST_ORDER => {
                json(self.obey(order, Peer::of(&stream)))
            }
            Ok(Request::Order(_)) | Err(_) => json::<()>(Err(
                "the request is too long or not understood; use the binary that the daemon runs"
                    .into(),
            )),
        };
        stream.write_all(&reply?).await
    }

    async fn pick(&self, choices: &[Vec<Gpu>], share: Share) -> Picked {
        self.await_figures(Time::ZERO, FIRST_FIGURES).await;
        self.machine.borrow_mut().pick(choices, share, self.now())
    }

    async fn listing(self: &Rc<Self>) -> Listing {
        let asked = self.now();
        self.handle(Event::FiguresWanted);
        self.await_figures(Time::ZERO, FIRST_FIGURES).await;
        self.await_figures(asked, FRESH_FIGURES).await;
        self.machine().listing(self.now())
    }

    /// Waits until the cards have been read since `time`. The wait for the first figures is counted
    /// from the daemon's start, so that a card that hangs delays only the earliest requests.
    async fn await_figures(&self, time: Time, patience: Duration) {
        let deadline = time.max(self.epoch.1) + patience;
        let fresh = async {
            while !self.machine().has_figures_since(time) {
                self.card_read.notified().await;
            }
        };
        let _ = timeout(deadline.saturating_sub(self.now()), fresh).await;
    }

    /// Orders from other containers are refused, since a tenant may have the whole directory
    /// mounted and be root in its container.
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
        let is_stored = !matches!(order, Order::Stop { .. });
        self.handle(Event::Ordered(order));
        if !is_stored {
            return Ok(());
        }
        let trouble = self.store.borrow().trouble.clone();
        trouble.or_else(|| self.root.post_orders().err().map(|error| error.to_string())).map_or(
            Ok(()),
            |cause| {
                Err(format!(
                    "the order is in force, but may be lost when the daemon stops: {cause}"
                ))
            },
        )
    }
}

fn json<T: Serialize>(reply: Reply<T>) -> io::Result<Vec<u8>> {
    Ok(serde_json::to_vec(&reply)?)
}
