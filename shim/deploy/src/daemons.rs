//! Finds the control daemons that could serve a container, in the directory of `mps-shim daemon`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use mps_shim_mps::card::{bare_uuid, is_uuid};

use crate::node_numbers::{node_number, node_numbers};
use crate::wanted::Wanted;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot read {0:?} ({1}); start `mps-shim daemon`, or name its directory in MPS_SHIM_DIRECTORY"
    )]
    Unreadable(PathBuf, io::Error),
    #[error(
        "no daemon serves a GPU in {0:?}; start `mps-shim daemon`, or name its directory in MPS_SHIM_DIRECTORY"
    )]
    Empty(PathBuf),
    #[error("no GPU is open ({0}); see `mps-shim ps`, or name a GPU to wait for it")]
    NoneOpen(String),
    #[error("{name:?} names no single GPU that has a daemon; give an index, or one of {served}")]
    NotServed { name: String, served: String },
    #[error("{0} have separate daemons; ask for one, or group them in `mps-shim daemon --gpu`")]
    Separate(String),
    #[error(
        "--gpus asks for {wanted} GPUs, but one daemon can give it {served}; ask for fewer, or group them in `mps-shim daemon --gpu`"
    )]
    Count { wanted: usize, served: usize },
    #[error(
        "the container's device nodes do not tell which MIG instance it has; give that instance's UUID in CUDA_VISIBLE_DEVICES"
    )]
    UnknownInstance,
}

impl Error {
    /// Whether the same request may be met once the daemon has started, or a GPU has been opened.
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Unreadable(..) | Self::Empty(_) | Self::NoneOpen(_))
    }
}

/// One daemon, and those of its GPUs that a container gets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    pub pipe_directory: PathBuf,
    pub uuids: Vec<String>,
    /// NVIDIA's toolkit takes no UUID for the only GPU of a Jetson.
    pub is_lone_jetson: bool,
    /// The daemon has no other GPU.
    pub is_whole: bool,
}

impl Choice {
    /// The GPUs as NVIDIA's toolkit should be given them: by UUID where possible, so that they are
    /// surely the daemon's.
    pub fn for_toolkit(&self) -> String {
        if self.is_lone_jetson { "0".into() } else { self.uuids.join(",") }
    }

    /// For `CUDA_VISIBLE_DEVICES`, in which some programs can read only numbers.
    pub fn for_cuda(&self) -> String {
        if self.is_whole && self.uuids.len() == 1 { "0".into() } else { self.uuids.join(",") }
    }
}

/// The choices that satisfy the request. There is at least one, and just one if GPUs are named by
/// index or UUID.
pub fn candidates(directory: &Path, wanted: &Wanted) -> Result<Vec<Choice>, Error> {
    let served = match (served(directory), &wanted.names[..]) {
        // A whole UUID needs no look-up, so a file can be written for another host.
        (Err(_), [uuid]) if is_uuid(uuid) => [(uuid.clone(), directory.join(uuid))].into(),
        (served, _) => served?,
    };
    let nodes: Option<Vec<_>> = wanted.names.iter().map(|name| node_number(name)).collect();
    let uuids: Vec<_> = match (&wanted.names[..], &nodes) {
        ([], _) => served.keys().cloned().collect(),
        (names, None) => {
            names.iter().map(|name| uuid_of(name, directory, &served)).collect::<Result<_, _>>()?
        }
        (names, Some(nodes)) => {
            let numbers = node_numbers(directory);
            let on = |node| {
                served.keys().filter(|uuid| numbers.get(*uuid) == Some(node)).collect::<Vec<_>>()
            };
            let uuids: Vec<_> = nodes.iter().flat_map(on).cloned().collect();
            if uuids.is_empty() {
                return Err(not_served(&names.join(","), &served));
            }
            uuids
        }
    };
    let mut daemons = BTreeMap::<_, Vec<_>>::new();
    for uuid in &uuids {
        daemons.entry(&served[uuid]).or_default().push(uuid.clone());
    }
    // Device nodes say which GPUs a container may use, and not that it needs them all.
    if daemons.len() > 1 && nodes.is_none() {
        return Err(Error::Separate(uuids.join(" and ")));
    }
    let is_jetson =
        |uuid: &String| bare_uuid(uuid) == uuid || Path::new("/etc/nv_tegra_release").exists();
    let mut choices = Vec::new();
    for (pipe_directory, uuids) in &daemons {
        let all = served.values().filter(|path| path == pipe_directory).count();
        choices.extend(uuids.chunks_exact(wanted.count.unwrap_or(uuids.len())).map(|uuids| {
            Choice {
                pipe_directory: pipe_directory.into(),
                uuids: uuids.into(),
                is_lone_jetson: served.len() == 1 && is_jetson(&uuids[0]),
                is_whole: uuids.len() == all,
            }
        }));
    }
    if choices.is_empty() {
        let served = daemons.values().map(Vec::len).max().unwrap_or_default();
        return Err(Error::Count { wanted: wanted.count.unwrap_or_default(), served });
    }
    Ok(choices)
}

/// Each GPU's pipe directory. The GPUs of a group share one.
pub fn served(directory: &Path) -> Result<BTreeMap<String, PathBuf>, Error> {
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
    let by_index = |index: &str| {
        let target = fs::read_link(directory.join(index)).ok()?;
        Some(target.file_name()?.to_str()?.to_owned())
    };
    // `0:1` is a MIG device.
    let is_index = name.split(':').all(|part| part.parse::<u32>().is_ok());
    let beginning = match node_number(name) {
        Some(node) => node_numbers(directory).into_iter().find(|it| it.1 == node).map(|it| it.0),
        None if is_index => by_index(name),
        None => Some(name.into()),
    };
    let beginning = beginning.map(|text| bare_uuid(&text.to_uppercase()).to_lowercase());
    let fits =
        |uuid: &&String| beginning.as_ref().is_some_and(|text| bare_uuid(uuid).starts_with(text));
    match served.keys().filter(fits).collect::<Vec<_>>()[..] {
        [uuid] => Ok(uuid.clone()),
        _ => Err(not_served(name, served)),
    }
}

fn not_served(name: &str, served: &BTreeMap<String, PathBuf>) -> Error {
    let served = served.keys().cloned().collect::<Vec<_>>().join(", ");
    Error::NotServed { name: name.into(), served }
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

    fn found(directory: &Path, names: &str) -> Result<Vec<Choice>, Error> {
        let mut wanted = Wanted::default();
        wanted.add(names);
        candidates(directory, &wanted)
    }

    #[test]
    fn a_gpu_leads_to_its_daemon() {
        let host = host();
        let group = &found(host.path(), "2, gpu-BB").unwrap()[0];
        assert_eq!(group.uuids, [UUIDS[2], UUIDS[1]]);
        assert!(group.pipe_directory.ends_with(UUIDS[1]));
        let elsewhere = &found(Path::new("/no/such"), UUIDS[0]).unwrap()[0];
        assert_eq!(elsewhere.pipe_directory, Path::new("/no/such").join(UUIDS[0]));
    }

    #[test]
    fn what_names_no_gpu_leaves_a_choice() {
        let host = host();
        let sizes = |names| -> Vec<_> {
            found(host.path(), names).unwrap().iter().map(|choice| choice.uuids.len()).collect()
        };
        assert_eq!(sizes("all"), [1, 2]);
        assert_eq!(sizes("Auto"), [1, 1, 1]);
    }

    #[test]
    fn no_named_gpu_is_guessed() {
        let host = host();
        assert!(matches!(found(host.path(), "0,1"), Err(Error::Separate(_))));
        for name in ["3", "GPU-", "../0", "0:1"] {
            assert!(matches!(found(host.path(), name), Err(Error::NotServed { .. })), "{name}");
        }
        assert!(matches!(found(&host.path().join("0"), ""), Err(Error::Empty(_))));
        assert!(matches!(found(Path::new("/no/such"), "0"), Err(Error::Unreadable(..))));
    }

    #[test]
    fn an_orin_and_a_mig_device_are_asked_for_as_the_toolkit_wants() {
        let (orin, mig) = (bare_uuid(UUIDS[0]), UUIDS[1].replace("GPU", "MIG"));
        for (uuid, index, asked) in [(orin, "0", "0"), (&mig, "0:1", &mig)] {
            let host = tempfile::tempdir().unwrap();
            fs::create_dir(host.path().join(uuid)).unwrap();
            symlink(uuid, host.path().join(index)).unwrap();
            for name in ["all", index, uuid, &uuid[..8]] {
                assert_eq!(found(host.path(), name).unwrap()[0].for_toolkit(), asked, "{name}");
            }
        }
    }
}
