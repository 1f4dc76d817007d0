//! Asks the host's daemon for a lease on one of the GPUs that a container could have.

use std::fs;
use std::path::Path;

use mps_shim_console::exit::Exit;
use mps_shim_mps::greeting::is_listening;
use mps_shim_protocol::Gpu;
use mps_shim_protocol::host::{STANDING_ORDERS, StandingOrders};
use mps_shim_protocol::operator::{Picked, Request};
use mps_shim_serve::operator::Daemon;

use crate::daemons::{Choice, Error};
use crate::note;
use crate::wanted::Wanted;

pub async fn pick(
    directory: &Path,
    wanted: &Wanted,
    mut choices: Vec<Choice>,
) -> Result<Choice, Error> {
    if choices.len() == 1 {
        return Ok(choices.remove(0));
    }
    let daemon = Daemon::at(directory.into());
    let gpus = |choice: &Choice| choice.uuids.iter().cloned().map(Gpu).collect();
    let choice = match daemon.ask(&Request::Pick(choices.iter().map(gpus).collect())).await {
        Ok(Picked::Leased(position)) => choices.into_iter().nth(position),
        Ok(Picked::NoneOpen(states)) => return Err(Error::NoneOpen(states)),
        Err(refusal) if refusal.exit == Exit::WrongSettings => {
            fastrand::choice(listed_as_open(&daemon, choices).await?)
        }
        // Its servers may have outlived it.
        Err(_) => fastrand::choice(Vec::from_iter(choices.into_iter().filter(is_left_open))),
    };
    let choice = choice.ok_or_else(|| Error::Empty(directory.into()))?;
    let why = if wanted.count.is_none() { ", as a container can join only one daemon" } else { "" };
    note(format_args!("picked {}{why}", describe(directory, &choice)));
    Ok(choice)
}

/// For the daemon of an earlier release, which gives no leases.
async fn listed_as_open(daemon: &Daemon, mut choices: Vec<Choice>) -> Result<Vec<Choice>, Error> {
    let cards = daemon.list().await.map(|listing| listing.gpus).unwrap_or_default();
    let open = cards.iter().filter(|card| ["ready", "busy"].contains(&card.state.as_str()));
    choices.retain(|it| it.uuids.iter().all(|uuid| open.clone().any(|card| card.uuid == *uuid)));
    if choices.is_empty() && !cards.is_empty() {
        let states = cards.iter().map(|card| format!("{} is {}", card.uuid, card.state));
        return Err(Error::NoneOpen(states.collect::<Vec<_>>().join(", ")));
    }
    Ok(choices)
}

/// Whether the last daemon left a server there, and no cordon.
fn is_left_open(choice: &Choice) -> bool {
    let orders = fs::read(choice.pipe_directory.join(STANDING_ORDERS)).unwrap_or_default();
    let orders: StandingOrders = serde_json::from_slice(&orders).unwrap_or_default();
    is_listening(&choice.pipe_directory) && orders.cordon.is_none()
}

fn describe(directory: &Path, choice: &Choice) -> String {
    let index = |uuid: &String| {
        let links = fs::read_dir(directory).ok()?.flatten();
        let ours =
            links.filter(|link| fs::read_link(link.path()).is_ok_and(|to| to.ends_with(uuid)));
        ours.filter_map(|link| link.file_name().into_string().ok()).min_by_key(String::len)
    };
    let name = |uuid| index(uuid).map_or(uuid.clone(), |index| format!("GPU {index} ({uuid})"));
    choice.uuids.iter().map(name).collect::<Vec<_>>().join(" and ")
}
