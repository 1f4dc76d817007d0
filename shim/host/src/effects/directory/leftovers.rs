//! What earlier daemons have left in the directory.

use std::collections::BTreeSet;
use std::time::Duration;

use mps_shim_mps::card::{Card, is_uuid};
use mps_shim_mps::greeting::{Greeting, SOCKET, greet};
use mps_shim_protocol::host;

use super::pipes::{LOCK, SERVER_SOCKET};
use super::{Directory, Error, Root, SERVERS};
use crate::effects::identity;
use crate::machine::{Place, ServerId};

const GREETING_PATIENCE: Duration = Duration::from_secs(1);
/// The files that this daemon or NVIDIA's programs can create in a pipe directory.
const DAEMON_FILES: [&str; 10] = [
    host::SOCKET,
    host::STANDING_ORDERS,
    SOCKET,
    SERVER_SOCKET,
    LOCK,
    "control_privileged",
    "log",
    "control.log",
    "server.log",
    "nvidia-cuda-mps-control.pid",
];

impl Root {
    /// Fails if the operator runs a control daemon of their own in a pipe directory. A control
    /// daemon that runs in a container, or in a directory that mps-shim has used before, is taken
    /// for a tenant's accident, and its socket is simply replaced.
    pub async fn check_for_foreign_daemons(&self, cards: &[Card]) -> Result<(), Error> {
        if self.top().inspect(SERVERS).is_some() {
            return Ok(());
        }
        for pipes in cards.iter().map(|card| self.path.join(&card.uuid.0)) {
            let belongs_to_operator = match greet(&pipes, GREETING_PATIENCE).await {
                Greeting::Answered(daemon) => daemon.pid.and_then(identity::container).is_none(),
                Greeting::Silent => true,
                Greeting::Dead | Greeting::Failed(_) => false,
            };
            if belongs_to_operator {
                return Err(Error::Foreign(pipes));
            }
        }
        Ok(())
    }

    /// Removes the files of servers that no longer run, unused cells, and outdated aliases.
    pub fn clear_leftovers(&self, running: &BTreeSet<ServerId>) -> Result<(), Error> {
        let is_of_a_dead_server = |name: &str| {
            name.trim_end_matches(".log").parse().is_ok_and(|id| !running.contains(&id))
        };
        let (top, servers) = (self.top(), self.servers()?);
        for name in servers.names().iter().filter(|name| is_of_a_dead_server(name)) {
            servers.remove(name);
        }
        let cells: BTreeSet<_> = (self.links.borrow().keys())
            .filter_map(|place: &Place| Some((self.name_of(place.group), place.directory()?)))
            .collect();
        for Card { uuid, .. } in self.cards() {
            let Ok(pipes) = top.child(&uuid.0) else { continue };
            for name in pipes.names() {
                let is_unused_cell =
                    is_cell(&name) && !cells.contains(&(uuid.0.clone(), name.clone()));
                // An earlier release kept each server's directory here.
                let is_old_home = is_of_a_dead_server(&name) && pipes.child(&name).is_ok();
                if is_unused_cell || is_old_home {
                    pipes.remove(&name);
                }
            }
        }
        // Indices and groups may have changed.
        let aliases = self.aliases();
        for name in top.names() {
            let target = top.link_target(&name).map(|it| it.to_string_lossy().into_owned());
            if target.is_some_and(|it| is_uuid(&it) && !aliases.contains(&(name.clone(), it))) {
                top.remove(&name);
            }
        }
        Ok(())
    }
}

fn is_cell(name: &str) -> bool {
    let digits = name.strip_prefix('c').unwrap_or_default();
    digits.len() == 9 && digits.chars().all(|digit| digit.is_ascii_hexdigit())
}

/// Removes what a daemon leaves behind in a pipe directory.
pub fn sweep(pipes: &Directory) {
    DAEMON_FILES.into_iter().for_each(|name| pipes.remove(name));
}
