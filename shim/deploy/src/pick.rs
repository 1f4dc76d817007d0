//! Picks the open GPU with the most free memory, and spreads tenants that start together.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{env, fs};

use mps_shim_mps::greeting::is_listening;
use mps_shim_protocol::status::host::{Card, Listing};
use serde::{Deserialize, Serialize};
use tokio::process::Command;
use tokio::time::{sleep, timeout};

use crate::daemons::{Choice, Error};
use crate::wanted::Wanted;
use crate::{note, tool};

const PS_LIMIT: Duration = Duration::from_secs(10);
const LOCK_LIMIT: Duration = Duration::from_secs(5);
/// How long a container may take to show among its GPU's tenants, and then to take its memory.
const STARTING: Duration = Duration::from_secs(10);
const LOADING: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
struct Pick {
    uuid: String,
    at: SystemTime,
}

pub async fn pick(
    directory: &Path,
    wanted: &Wanted,
    mut choices: Vec<Choice>,
) -> Result<Choice, Error> {
    if choices.len() == 1 {
        return Ok(choices.remove(0));
    }
    let gpus = listed(directory).await;
    let find = |uuid: &String| gpus.iter().find(|gpu| gpu.uuid == *uuid);
    let is_open = |uuid| find(uuid).is_some_and(|gpu| ["ready", "busy"].contains(&&*gpu.state));
    // The last release's daemon lists nothing, and a directory outlives its daemon.
    let open = choices.iter().filter(|choice| match gpus.is_empty() {
        true => is_listening(&choice.pipe_directory),
        false => choice.uuids.iter().all(is_open),
    });

    let mut record = open_record(directory).await;
    let mut picks: Vec<Pick> =
        record.as_ref().and_then(|file| serde_json::from_reader(file).ok()).unwrap_or_default();
    picks.retain(|pick| pick.at.elapsed().is_ok_and(|age| age < LOADING));
    let crowding = |uuid: &String| crowding(uuid, find(uuid), &picks);
    let Some(choice) = open.min_by_key(|choice| choice.uuids.iter().map(crowding).max()) else {
        let states: Vec<_> =
            gpus.iter().map(|gpu| format!("{} is {}", gpu.uuid, gpu.state)).collect();
        return Err(match states.is_empty() {
            true => Error::Empty(directory.into()),
            false => Error::NoneOpen(states.join(", ")),
        });
    };
    picks
        .extend(choice.uuids.iter().map(|uuid| Pick { uuid: uuid.clone(), at: SystemTime::now() }));
    if let (Some(file), Ok(text)) = (&mut record, serde_json::to_vec(&picks)) {
        let _ = file.set_len(0).and(file.rewind()).and(file.write_all(&text));
    }
    let why = if wanted.count.is_none() { ", as a container can join only one daemon" } else { "" };
    note(format_args!("picked {}{why}", describe(directory, choice)));
    Ok(choice.clone())
}

/// Least is best. Tenants whose memory may not show yet will share what is free.
fn crowding(uuid: &str, gpu: Option<&Card>, picks: &[Pick]) -> (Reverse<u64>, usize) {
    let bytes = |gpu: &Card| gpu.memory_total_bytes?.checked_sub(gpu.memory_used_bytes?);
    let tenants = gpu.map_or(0, |gpu| gpu.tenants.len());
    let (starting, loading): (Vec<_>, Vec<_>) = picks
        .iter()
        .filter(|pick| pick.uuid == uuid)
        .partition(|pick| pick.at.elapsed().is_ok_and(|age| age < STARTING));
    let newcomers = starting.len() + loading.len().min(tenants);
    (Reverse(gpu.and_then(bytes).unwrap_or(0) / (1 + newcomers as u64)), tenants + starting.len())
}

async fn listed(directory: &Path) -> Vec<Card> {
    let mut ps = Command::new("/proc/self/exe");
    ps.arg0("mps-shim").args(["ps", "--json", "--directory"]).arg(directory);
    let output = tool::output(&mut ps, PS_LIMIT).await.ok();
    let listing = output.and_then(|output| serde_json::from_slice::<Listing>(&output.stdout).ok());
    listing.map(|listing| listing.gpus).unwrap_or_default()
}

/// The record of recent picks, locked. A user who may not write to the daemon's has their own.
async fn open_record(directory: &Path) -> Option<File> {
    let own = env::temp_dir().join(format!("mps-shim-picks-{}", nix::unistd::geteuid()));
    let mut options = File::options();
    options.read(true).write(true).create(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    let file = options.open(directory.join("picks")).or_else(|_| options.open(own)).ok()?;
    let lock = async {
        while file.try_lock().is_err() {
            sleep(Duration::from_millis(2)).await;
        }
    };
    timeout(LOCK_LIMIT, lock).await.ok().map(|()| file)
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
