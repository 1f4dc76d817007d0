//! Finds a GPU's control daemon in the directory of `mps-shim daemon`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

const UUID_LENGTH: usize = "GPU-00000000-0000-0000-0000-000000000000".len();

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot read {0:?} ({1}); start `mps-shim daemon`, or name its directory with --directory"
    )]
    Unreadable(PathBuf, io::Error),
    #[error(
        "{0:?} has no GPU's directory; start `mps-shim daemon`, or name its directory with --directory"
    )]
    Empty(PathBuf),
    #[error("{name:?} names no single GPU that has a daemon; give an index, or one of {served}")]
    NotServed { name: String, served: String },
    #[error(
        "there are several daemons, and a container can join one; choose with `--gpus device=` among {0}"
    )]
    Several(String),
    #[error("{0} have separate daemons; ask for one, or group them in `mps-shim daemon --gpu`")]
    Separate(String),
    #[error(
        "--gpus asks for {wanted} GPUs, but the daemon has {served}; name them with `--gpus device=`"
    )]
    Count { wanted: usize, served: usize },
}

/// One daemon, and those of its GPUs that a container gets.
#[derive(Debug, PartialEq, Eq)]
pub struct Choice {
    pub pipe_directory: PathBuf,
    pub uuids: Vec<String>,
}

/// `names` are indices, UUIDs or their beginnings. With none, there must be just one daemon.
pub fn choose(directory: &Path, names: &[String]) -> Result<Choice, Error> {
    // A whole UUID needs no look-up, so a file can be written for another host.
    if let [uuid] = names
        && is_uuid(uuid)
        && !directory.exists()
    {
        return Ok(Choice { pipe_directory: directory.join(uuid), uuids: names.into() });
    }
    let served = served(directory)?;
    let uuids: Vec<_> = match names {
        [] => served.keys().cloned().collect(),
        _ => {
            names.iter().map(|name| uuid_of(name, directory, &served)).collect::<Result<_, _>>()?
        }
    };
    let pipe_directory = served[&uuids[0]].clone();
    if uuids.iter().all(|uuid| served[uuid] == pipe_directory) {
        Ok(Choice { pipe_directory, uuids })
    } else if names.is_empty() {
        Err(Error::Several(uuids.join(", ")))
    } else {
        Err(Error::Separate(uuids.join(" and ")))
    }
}

/// Each GPU's pipe directory. The GPUs of a group share one.
fn served(directory: &Path) -> Result<BTreeMap<String, PathBuf>, Error> {
    let entries =
        fs::read_dir(directory).map_err(|why| Error::Unreadable(directory.into(), why))?;
    let served: BTreeMap<_, _> = entries
        .flatten()
        .filter_map(|entry| {
            let uuid = entry.file_name().into_string().ok().filter(|name| is_uuid(name))?;
            Some((uuid, entry.path().canonicalize().ok()?))
        })
        .collect();
    if served.is_empty() { Err(Error::Empty(directory.into())) } else { Ok(served) }
}

fn uuid_of(
    name: &str,
    directory: &Path,
    served: &BTreeMap<String, PathBuf>,
) -> Result<String, Error> {
    let beginning = match name.parse::<u32>() {
        Ok(index) => fs::read_link(directory.join(index.to_string()))
            .ok()
            .and_then(|target| Some(target.file_name()?.to_str()?.to_lowercase())),
        Err(_) => Some(name.to_lowercase()),
    };
    let fits =
        |uuid: &&String| beginning.as_ref().is_some_and(|b| uuid.to_lowercase().starts_with(b));
    match served.keys().filter(fits).collect::<Vec<_>>()[..] {
        [uuid] => Ok(uuid.clone()),
        _ => {
            let served = served.keys().cloned().collect::<Vec<_>>().join(", ");
            Err(Error::NotServed { name: name.into(), served })
        }
    }
}

fn is_uuid(name: &str) -> bool {
    let is_hex = |rest: &str| rest.chars().all(|c| c == '-' || c.is_ascii_hexdigit());
    name.len() == UUID_LENGTH && name.strip_prefix("GPU-").is_some_and(is_hex)
}

#[cfg(test)]
pub mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    pub const UUIDS: [&str; 3] = [
        "GPU-aaaaaaaa-0000-0000-0000-000000000000",
        "GPU-bbbbbbbb-0000-0000-0000-000000000000",
        "GPU-cccccccc-0000-0000-0000-000000000000",
    ];

    /// GPU 0 has a daemon of its own, and 1 and 2 share one.
    pub fn host() -> tempfile::TempDir {
        let directory = tempfile::tempdir().unwrap();
        let entry = |name: &str| directory.path().join(name);
        fs::create_dir(entry(UUIDS[0])).unwrap();
        fs::create_dir(entry(UUIDS[1])).unwrap();
        symlink(UUIDS[1], entry(UUIDS[2])).unwrap();
        for (index, uuid) in UUIDS.iter().enumerate() {
            symlink(uuid, entry(&index.to_string())).unwrap();
        }
        directory
    }

    fn chosen(directory: &Path, names: &str) -> Result<Choice, Error> {
        choose(directory, &names.split_whitespace().map(Into::into).collect::<Vec<_>>())
    }

    #[test]
    fn a_gpu_leads_to_its_daemon() {
        let host = host();
        let group = chosen(host.path(), "2 gpu-BB").unwrap();
        assert_eq!(group.uuids, [UUIDS[2], UUIDS[1]]);
        assert!(group.pipe_directory.ends_with(UUIDS[1]));
        let elsewhere = chosen(Path::new("/no/such"), UUIDS[0]).unwrap();
        assert_eq!(elsewhere.pipe_directory, Path::new("/no/such").join(UUIDS[0]));
    }

    #[test]
    fn no_daemon_is_guessed() {
        let host = host();
        assert!(matches!(chosen(host.path(), ""), Err(Error::Several(_))));
        assert!(matches!(chosen(host.path(), "0 1"), Err(Error::Separate(_))));
        for name in ["3", "GPU-", "../0"] {
            assert!(matches!(chosen(host.path(), name), Err(Error::NotServed { .. })), "{name}");
        }
        assert!(matches!(chosen(&host.path().join("0"), ""), Err(Error::Empty(_))));
        assert!(matches!(chosen(Path::new("/no/such"), "0"), Err(Error::Unreadable(..))));
    }
}
