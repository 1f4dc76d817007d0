//! The accept loop that the servers share. It limits how many connections peers can hold, and for
//! how long.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use tokio::task::{self, JoinHandle};
use tokio::time::{sleep, timeout};

const MOST_CONNECTIONS: usize = 64;
/// From accepting a connection to the last byte of its answer.
pub const CONNECTION_TIME: Duration = Duration::from_secs(5);
/// A failed `accept`, as for want of descriptors, leaves the listener readable.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// Runs each exchange that `accept` gives as a task. `None` is a peer that was turned away.
///
/// At the limit the oldest connection is dropped, not the newest: an honest request is answered
/// within moments, so idle peers cannot keep a health check out.
pub async fn serve<Exchange: Future + 'static>(
    accept: impl AsyncFn() -> io::Result<Option<Exchange>>,
) {
    let mut open = VecDeque::<JoinHandle<()>>::new();
    loop {
        match accept().await {
            Ok(Some(exchange)) => {
                open.retain(|connection| !connection.is_finished());
                if open.len() == MOST_CONNECTIONS
                    && let Some(oldest) = open.pop_front()
                {
                    oldest.abort();
                }
                open.push_back(task::spawn_local(async {
                    let _ = timeout(CONNECTION_TIME, exchange).await;
                }));
            }
            Ok(None) => {}
            Err(error) => {
                tracing::debug!(%error, "a connection could not be accepted");
                sleep(PAUSE_AFTER_ERROR).await;
            }
        }
        // Signals and deadlines get their turn between any two connections.
        task::yield_now().await;
    }
}
