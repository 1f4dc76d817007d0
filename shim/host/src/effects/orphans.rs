//! The daemon is a subreaper, and may be a container's init, so it reaps the orphans that it inherits.

use futures_util::StreamExt;
use mps_shim_linux::child::reap_orphans;
use signal_hook_tokio::Signals;

/// `deaths` delivers SIGCHLD. Every child of the daemon's own must be a
/// [`Child`](mps_shim_linux::child::Child), or its status is lost here.
pub async fn reap(mut deaths: Signals) {
    while deaths.next().await.is_some() {
        reap_orphans();
    }
}
