//! All that lies in `--directory`.
//!
//! ```text
//! GPU-…/                        a pipe directory; never removed, so that bind mounts stay good
//!   control -> 7/control        the current server
//!   7/                          a control daemon's own files
//!   c…/control -> ../8/control  a cell's pipe directory
//! 0 -> GPU-…                    or 0:1 -> MIG-…
//! servers/7 -> ../GPU-…/7       a path that is short enough for that daemon's sockets
//! servers/7.log
//! ```

use std::cell::RefCell;
use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use mps_shim_console::exit::{Exit, Failure};
use mps_shim_mps::DEFAULT_DIRECTORIES;
use mps_shim_mps::card::{Card, is_uuid};
use mps_shim_mps::greeting::{Greeting, SOCKET, greet};
use mps_shim_mps::process::check_length;
use mps_shim_mps::protocol3::client_pipes;
use mps_shim_protocol::{Gpu, host};

use crate::machine::{Adopted, Place, ServerId};

const SERVERS: &str = "servers";
const DAEMON_FILES: [&str; 6] = [
    host::SOCKET,
    SOCKET,
    "control_privileged",
    "control_lock",
    "log",
    "nvidia-cuda-mps-control.pid",
];
const GREETING_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{0:?} is in NVIDIA's default directory, where a daemon captures every CUDA process; choose another --directory"
    )]
    Default(PathBuf),
    #[error("cannot prepare {0:?}: {1}{remedy}", remedy = remedy(.1))]
    Prepare(PathBuf, io::Error),
    #[error("cannot make the alias {0:?}: {1}; move away what is there")]
    Alias(PathBuf, io::Error),
    #[error("another `mps-shim daemon` is using {0:?}; stop it, or choose another --directory")]
    Taken(PathBuf),
    #[error(
        "a control daemon that this one did not start is listening in {0:?}; stop it, or choose another --directory"
    )]
    Foreign(PathBuf),
}

fn remedy(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::PermissionDenied
        | io::ErrorKind::ReadOnlyFilesystem
        | io::ErrorKind::NotADirectory => {
            "; run as root, or give --directory a place that this user can write to"
        }
        _ => "",
    }
}

/// Locked for as long as this lives.
pub struct Root {
    path: PathBuf,
    groups: Vec<Vec<Card>>,
    lock: RefCell<File>,
}

impl Root {
    pub fn claim(path: &Path, groups: Vec<Vec<Card>>) -> Result<Self, Failure> {
        let path = std::path::absolute(path)?;
        for group in &groups {
            check_length(&path.join(&group[0].uuid.0)).map_err(wrong_settings)?;
        }
        Ok(Self { lock: lock(&path).map_err(wrong_settings)?.into(), path, groups })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn group_count(&self) -> usize {
        self.groups.len()
    }

    pub fn gpus(&self, group: usize) -> Vec<Gpu> {
        self.groups[group].iter().map(|card| card.uuid.clone()).collect()
    }

    /// A group has the UUID of its first GPU.
    pub fn group_named(&self, uuid: &str) -> Option<usize> {
        self.groups.iter().position(|group| group[0].uuid.0 == uuid)
    }

    pub fn pipes(&self, group: usize) -> PathBuf {
        self.path.join(&self.groups[group][0].uuid.0)
    }

    /// The pipe directory of that control daemon alone.
    pub fn server(&self, id: ServerId) -> PathBuf {
        self.path.join(SERVERS).join(id.to_string())
    }

    /// Where its clients attach, which under protocol 3 is further down.
    pub fn server_pipes(&self, id: ServerId) -> PathBuf {
        client_pipes(&self.server(id))
    }

    pub fn log(&self, id: ServerId) -> PathBuf {
        self.server(id).with_extension("log")
    }

    /// False once it has been deleted, whether or not another has made it again.
    pub fn is_ours(&self) -> bool {
        let identity = |found: io::Result<fs::Metadata>| found.ok().map(|it| (it.dev(), it.ino()));
        identity(fs::metadata(&self.path)) == identity(self.lock.borrow().metadata())
    }

    /// Clears away what is left of earlier runs, but for the adopted servers.
    pub async fn lay_out(&self, adopted: &[&Adopted]) -> Result<(), Failure> {
        let is_adopted = |id| adopted.iter().any(|server| server.id == id);
        for card in self.groups.iter().flatten() {
            let pipes = self.path.join(&card.uuid.0);
            if !linked_server(&pipes).is_some_and(is_adopted)
                && let Greeting::Answered(_) | Greeting::Silent =
                    greet(&pipes, GREETING_PATIENCE).await
            {
                return Err(wrong_settings(Error::Foreign(pipes)));
            }
        }
        let is_current = |id| adopted.iter().any(|server| server.id == id && server.is_current);
        let all = self.groups.iter().flatten().map(|card| self.path.join(&card.uuid.0));
        for pipes in all.filter(|pipes| !pipes.is_symlink()) {
            for path in entries(&pipes) {
                if server_named(&path).is_some_and(|id| !is_adopted(id))
                    || linked_server(&path).is_some_and(|id| !is_current(id))
                {
                    let _ = fs::remove_dir_all(path);
                }
            }
            if !linked_server(&pipes).is_some_and(is_current) {
                sweep(&pipes);
            }
        }
        for link in entries(&self.path.join(SERVERS)).filter(|it| !it.exists()) {
            let _ = (fs::remove_file(link.with_extension("log")), fs::remove_file(link));
        }
        // Indices and groups may have changed.
        let is_alias = |path: &PathBuf| {
            fs::read_link(path).is_ok_and(|target| is_uuid(&target.to_string_lossy()))
        };
        let wanted = self.aliases();
        let is_wanted = |path: &PathBuf| {
            wanted
                .iter()
                .any(|(alias, to)| alias == path && fs::read_link(path).is_ok_and(|it| it == *to))
        };
        entries(&self.path)
            .filter(|it| is_alias(it) && !is_wanted(it))
            .for_each(|it| drop(fs::remove_file(it)));
        self.mend().map_err(wrong_settings)
    }

    fn aliases(&self) -> Vec<(PathBuf, PathBuf)> {
        let mut aliases = Vec::new();
        for group in &self.groups {
            let indices = group.iter().map(|card| (card.alias(), card));
            let members = group[1..].iter().map(|card| (card.uuid.0.clone(), &group[0]));
            aliases.extend(
                indices
                    .chain(members)
                    .map(|(name, to)| (self.path.join(name), (&to.uuid.0).into())),
            );
        }
        aliases
    }

    /// Makes whatever is missing, apart from servers and sockets.
    pub fn mend(&self) -> Result<(), Error> {
        if !self.is_ours() {
            self.lock.replace(lock(&self.path)?);
            tracing::warn!(
                directory = ?self.path,
                "the directory was deleted, and has been made again; restart any container that had it mounted"
            );
        }
        let pipes = (0..self.groups.len()).map(|group| self.pipes(group));
        pipes.chain([self.path.join(SERVERS)]).try_for_each(|path| make(&path))?;
        for (alias, target) in self.aliases().into_iter().filter(|(alias, _)| !alias.is_symlink()) {
            // Docker makes an empty directory where the source of a mount is missing.
            sweep(&alias);
            let _ = fs::remove_dir(&alias);
            symlink(target, &alias).map_err(|cause| Error::Alias(alias, cause))?;
        }
        Ok(())
    }

    pub fn make_server(&self, id: ServerId, group: usize) -> Result<(), Error> {
        self.mend()?;
        self.remove_server(id, group);
        make(&self.pipes(group).join(id.to_string()))?;
        let target = format!("../{}/{id}", self.groups[group][0].uuid);
        symlink(target, self.server(id)).map_err(|cause| Error::Prepare(self.server(id), cause))
    }

    pub fn remove_server(&self, id: ServerId, group: usize) {
        if self.is_ours() {
            let _ = fs::remove_dir_all(self.pipes(group).join(id.to_string()));
            let _ = (fs::remove_file(self.server(id)), fs::remove_file(self.log(id)));
        }
    }

    fn pipes_of(&self, place: &Place) -> PathBuf {
        self.pipes(place.group).join(place.directory().unwrap_or_default())
    }

    /// In one step, since a client that finds no socket runs outside MPS.
    pub fn link(&self, id: ServerId, place: &Place) -> Result<(), Error> {
        self.mend()?;
        let pipes = self.pipes_of(place);
        make(&pipes)?;
        let (draft, up) = (pipes.join("draft"), if place.cell.is_some() { "../" } else { "" });
        let _ = fs::remove_file(&draft);
        let socket = self.server_pipes(id).join(SOCKET);
        let socket = socket.strip_prefix(self.path.join(SERVERS)).unwrap_or(&socket);
        symlink(Path::new(up).join(socket), &draft)
            .and_then(|()| fs::rename(draft, pipes.join(SOCKET)))
            .map_err(|cause| Error::Prepare(pipes, cause))
    }

    pub fn unlink(&self, place: &Place) {
        if self.is_ours() {
            let _ = fs::remove_file(self.pipes_of(place).join(SOCKET));
            let _ = place.cell.as_ref().map(|_| fs::remove_dir(self.pipes_of(place)));
        }
    }

    pub fn leads_to(&self, id: ServerId, place: &Place) -> bool {
        linked_server(&self.pipes_of(place)) == Some(id)
            && self.server_pipes(id).join(SOCKET).exists()
    }
}

fn wrong_settings(error: impl std::fmt::Display) -> Failure {
    Failure::new(Exit::WrongSettings, error)
}

fn lock(path: &Path) -> Result<File, Error> {
    if DEFAULT_DIRECTORIES.iter().any(|default| path.starts_with(default)) {
        return Err(Error::Default(path.into()));
    }
    make(path)?;
    let lock = File::open(path).map_err(|cause| Error::Prepare(path.into(), cause))?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => Err(Error::Taken(path.into())),
        Err(TryLockError::Error(cause)) => Err(Error::Prepare(path.into(), cause)),
    }
}

/// A directory that tenants of any uid can enter, whatever the umask. One that exists keeps its mode.
fn make(path: &Path) -> Result<(), Error> {
    if path.is_dir() {
        return Ok(());
    }
    fs::create_dir_all(path)
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755)))
        .map_err(|cause| Error::Prepare(path.into(), cause))
}

/// Removes what a daemon leaves behind, ours or NVIDIA's.
fn sweep(pipes: &Path) {
    for name in DAEMON_FILES {
        let _ = fs::remove_file(pipes.join(name));
    }
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn server_named(path: &Path) -> Option<ServerId> {
    path.file_name()?.to_str()?.parse().ok()
}

fn linked_server(pipes: &Path) -> Option<ServerId> {
    fs::read_link(pipes.join(SOCKET)).ok()?.ancestors().find_map(server_named)
}

#[cfg(test)]
mod tests {
    use super::{Error, lock};

    #[test]
    fn nvidia_s_default_directories_are_refused() {
        for path in ["/tmp/nvidia-mps", "/tmp//nvidia-mps/", "/run/nvidia-mps/gpus"] {
            assert!(matches!(lock(path.as_ref()), Err(Error::Default(_))), "{path}");
        }
    }
}
