//! Picks the shim that a command means.

use std::io;
use std::time::Duration;

use mps_shim_protocol::status::{Status, daemon};
use tokio::task::JoinSet;

use super::address::Address;
use super::client::{AskError, Problem, Shim};

/// `/proc/net/unix` can skip a line while sockets come and go, and a backlog can be full.
const SECOND_LOOK_AFTER: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
#[group(skip)]
pub struct Target {
    /// The shim to talk to, where several share a pid namespace: its pid, or its --name
    #[arg(long, env = "MPS_SHIM_PID", value_name = "PID|NAME")]
    shim: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum FindError {
    #[error("cannot look for a running shim: {0}; mount /proc")]
    Unlisted(#[from] io::Error),
    #[error("no shim is running here; run this in its container, as with `docker exec`")]
    NoShim,
    #[error("no shim here has the pid or name {0:?}; pick one of these with --shim:{1}")]
    NoMatch(String, String),
    #[error("several shims are running here; pick one with --shim PID or --shim NAME:{0}")]
    Several(String),
    #[error(transparent)]
    Untrusted(AskError),
}

impl Target {
    /// The shim above this process, or the one that is its container's first process.
    pub async fn own_tenant() -> Option<Shim> {
        let pid = std::env::var("MPS_SHIM_PID").ok().filter(|pid| pid.parse::<u32>().is_ok());
        look_for(Some(pid.as_deref().unwrap_or("1"))).await.ok()
    }

    /// The status of the daemon in this pid namespace, if there is exactly one.
    pub async fn only_daemon() -> Option<daemon::Snapshot> {
        let shims = Address::listed().ok()?.into_iter().map(Shim);
        let asking = JoinSet::from_iter(shims.map(async |shim| shim.status().await));
        let mut daemons = asking.join_all().await.into_iter().filter_map(|status| match status {
            Ok(Status::Daemon(daemon)) => Some(daemon),
            _ => None,
        });
        daemons.next().filter(|_| daemons.next().is_none())
    }

    pub fn is_named(&self) -> bool {
        self.wanted().is_some()
    }

    fn wanted(&self) -> Option<&str> {
        self.shim.as_deref().map(str::trim).filter(|wanted| !wanted.is_empty())
    }

    pub async fn find(&self) -> Result<Shim, FindError> {
        let wanted = self.wanted();
        match look_for(wanted).await {
            Err(FindError::NoShim | FindError::NoMatch(..)) => {
                tokio::time::sleep(SECOND_LOOK_AFTER).await;
                look_for(wanted).await
            }
            found => found,
        }
    }
}

async fn look_for(wanted: Option<&str>) -> Result<Shim, FindError> {
    let wanted_pid = wanted.and_then(|wanted| wanted.parse().ok());
    let mut listed: Vec<_> = Address::listed()?.into_iter().map(Shim).collect();
    listed.sort_by_key(|shim| Some(shim.pid()) != wanted_pid);

    let (mut shims, mut untrusted) = (Vec::new(), None);
    for shim in listed {
        let is_wanted = Some(shim.pid()) == wanted_pid;
        match shim.connect().await {
            Ok(_) if is_wanted => return Ok(shim),
            Ok(_) => shims.push(shim),
            Err(problem @ Problem::OtherUser(_)) => {
                let error = FindError::Untrusted(shim.error(problem));
                if is_wanted {
                    return Err(error);
                }
                untrusted = Some(error);
            }
            Err(_) => {}
        }
    }
    match (&shims[..], wanted) {
        ([], _) => Err(untrusted.unwrap_or(FindError::NoShim)),
        ([only], None) => Ok(only.clone()),
        (_, None) => Err(FindError::Several(listing(&named(shims).await))),
        (_, Some(wanted)) => by_name(named(shims).await, wanted),
    }
}

type Named = (Shim, Option<String>);

/// Asks all shims for their names at once, so that any number of silent shims cost a single
/// timeout.
async fn named(shims: Vec<Shim>) -> Vec<Named> {
    let asking = shims.into_iter().map(async |shim| {
        let name = shim.name().await.ok().flatten();
        (shim, name)
    });
    let mut named = JoinSet::from_iter(asking).join_all().await;
    named.sort_by_key(|(shim, _)| shim.pid());
    named
}

fn by_name(shims: Vec<Named>, wanted: &str) -> Result<Shim, FindError> {
    let (matching, others): (Vec<_>, Vec<_>) = shims.into_iter().partition(|(_, name)| {
        name.as_ref().is_some_and(|name| name.trim().eq_ignore_ascii_case(wanted))
    });
    match &matching[..] {
        [] => Err(FindError::NoMatch(wanted.into(), listing(&others))),
        [(only, _)] => Ok(only.clone()),
        _ => Err(FindError::Several(listing(&matching))),
    }
}

fn listing(shims: &[Named]) -> String {
    let line = |(shim, name): &Named| match name {
        Some(name) => format!("\n  pid {}, name {name:?}", shim.pid()),
        None => format!("\n  pid {}", shim.pid()),
    };
    shims.iter().map(line).collect()
}
