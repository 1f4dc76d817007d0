//! An init's duty, beside children whose status tokio is waiting for.

use std::time::Duration;

use futures_util::StreamExt;
use mps_shim_linux::procfs::children;
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid};
use nix::unistd::Pid;
use signal_hook_tokio::Signals;
use tokio::time::sleep;

/// Time for the owner of a child that has ended to collect it.
const CLAIM: Duration = Duration::from_millis(250);

/// `deaths` delivers SIGCHLD.
pub async fn reap(mut deaths: Signals) {
    while deaths.next().await.is_some() {
        sleep(CLAIM).await;
        if has_ended(Id::All) {
            let mut unclaimed = children(Pid::this());
            unclaimed.retain(|&pid| has_ended(Id::Pid(pid)));
            sleep(CLAIM).await;
            for pid in unclaimed {
                let _ = waitpid(pid, Some(WaitPidFlag::WNOHANG));
            }
        }
    }
}

fn has_ended(child: Id) -> bool {
    let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    !matches!(waitid(child, peek), Ok(WaitStatus::StillAlive) | Err(nix::Error::ECHILD))
}
