//! Asks the host's daemon for a lease on one of the GPUs that a container could have.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use mps_shim_console::exit::Exit;
use mps_shim_console::values::printable;
use mps_shim_mps::greeting::is_listening;
use mps_shim_protocol::Gpu;
use mps_shim_protocol::operator::{Picked, Request};
use mps_shim_protocol::share::Share;
use mps_shim_serve::operator::Daemon;
use mps_shim_serve::orders;

use crate::daemons::{Choice, Error};
use crate::note;
use crate::wanted::Wanted;

pub async fn pick(
    directory: &Path,
    wanted: &Wanted,
    share: Share,
    mut choices: Vec<Choice>,
) -> Result<Choice, Error> {
    if choices.len() == 1 {
        return Ok(choices.remove(0));
    }
    let daemon = Daemon::at(directory.into());
    let gpus = |choice: &Choice| choice.uuids.iter().cloned().map(Gpu).collect();
    let sets = choices.iter().map(gpus).collect();
    // The daemon of an earlier release may know only `Request::Pick`.
    let request =
        if share == Share::default() { Request::Pick(sets) } else { Request::PickFor(sets, share) };
    let choice = match daemon.ask(&request).await {
        Ok(Picked::Leased(position)) => choices.into_iter().nth(position),
        Ok(Picked::NoneOpen(states)) => return Err(Error::NoneOpen(states)),
        Err(refusal) if refusal.exit == Exit::WrongSettings => {
            fastrand::choice(listed_as_open(&daemon, choices).await?)
        }
        // The daemon does not answer, but its servers may have outlived it.
        Err(_) => fastrand::choice(left_open(choices)?),
    };
    let choice = choice.ok_or_else(|| Error::Empty(directory.into()))?;
    let why = if wanted.count.is_none() {
        ", as a container can use only one GPU or one group of GPUs"
    } else {
        ""
    };
    note(format_args!("picked {}{why}", describe(directory, &choice)));
    Ok(choice)
}

/// The choices whose GPUs the daemon lists as open. This is for a daemon of an earlier release,
/// which gives no leases.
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

/// The choices for which the last daemon left a running server and no cordon.
fn left_open(mut choices: Vec<Choice>) -> Result<Vec<Choice>, Error> {
    let mut cordons = BTreeSet::new();
    choices.retain(|choice| {
        let cordon = orders::read(&choice.pipe_directory).unwrap_or_default().cordon;
        cordons.extend(cordon.as_deref().map(printable));
        cordon.is_none() && is_listening(&choice.pipe_directory)
    });
    if choices.is_empty() && !cordons.is_empty() {
        let cordons = Vec::from_iter(cordons).join(", ");
        return Err(Error::NoneOpen(format!("{cordons}; `mps-shim daemon` does not answer")));
    }
    Ok(choices)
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

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use mps_shim_protocol::host::STANDING_ORDERS;
    use nix::sys::stat::Mode;
    use nix::unistd::mkfifo;

    use super::*;

    const CORDON: &str = r#"{"cordon": "GPU 0 is cordoned"}"#;

    /// The error for a GPU with no server, whose orders `make` has put at the path that it is given.
    fn error_with(make: impl Fn(&Path)) -> Option<String> {
        let pipes = tempfile::tempdir().unwrap();
        make(&pipes.path().join(STANDING_ORDERS));
        let choice = Choice {
            pipe_directory: pipes.path().into(),
            uuids: Vec::new(),
            is_lone_jetson: false,
            is_whole: true,
        };
        left_open(vec![choice]).err().map(|error| error.to_string())
    }

    #[test]
    fn with_no_daemon_a_cordon_is_named() {
        let error = error_with(|path| fs::write(path, CORDON).unwrap());
        assert!(error.unwrap().contains("GPU 0 is cordoned"));
    }

    #[test]
    fn a_fifo_a_link_or_a_huge_file_is_no_order() {
        assert_eq!(error_with(|path| mkfifo(path, Mode::S_IRWXU).unwrap()), None);
        assert_eq!(
            error_with(|path| fs::write(path, " ".repeat(16 << 20) + CORDON).unwrap()),
            None
        );
        let linked = error_with(|path| {
            fs::write(path.with_file_name("other"), CORDON).unwrap();
            symlink("other", path).unwrap();
        });
        assert_eq!(linked, None);
    }
}
