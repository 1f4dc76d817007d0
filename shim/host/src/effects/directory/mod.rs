//! The layout of `--directory`.
//!
//! ```text
//! GPU-…/                       a pipe directory; never removed, so that bind mounts stay good
//!   control -> server.socket
//!   server.socket              a hard link to the socket of the server that takes newcomers
//!   control_lock               a hard link to that server's lock
//!   mps-shim, mps-shim.orders  the socket for shims, and what they obey while it is absent
//!   c…/                        a cell's pipe directory, with the first three of those
//! 0 -> GPU-…                   or 0:1 -> MIG-…
//! servers/7/, servers/7.log    a control daemon's own files, which tenants don't mount
//! ```
//!
//! A pipe directory has nothing that can't be made again from the rest.

mod handle;
mod leftovers;
mod pipes;

use std::cell::{Ref, RefCell};
use std::collections::BTreeMap;
use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use mps_shim_console::exit::{Exit, Failure};
use mps_shim_mps::DEFAULT_DIRECTORIES;
use mps_shim_mps::card::Card;
use mps_shim_mps::process::check_length;
use mps_shim_mps::protocol3::client_pipes;
use mps_shim_protocol::Gpu;

pub use self::handle::{Directory, identity};
use self::pipes::PostedOrders;
use crate::machine::{Place, ServerId};

const SERVERS: &str = "servers";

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

pub fn wrong_settings(error: impl std::fmt::Display) -> Failure {
    Failure::new(Exit::WrongSettings, error)
}

fn remedy(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::PermissionDenied
        | io::ErrorKind::ReadOnlyFilesystem
        | io::ErrorKind::NotADirectory => {
            "; run as root, or give --directory a place that this user can write to"
        }
        io::ErrorKind::CrossesDevices => "; mount all of --directory as one, and nothing below it",
        _ => "",
    }
}

/// The daemon's `--directory`, which stays locked for as long as this value lives.
pub struct Root {
    path: PathBuf,
    top: RefCell<Directory>,
    groups: RefCell<Vec<Vec<Card>>>,
    /// The server that each place's `control` is to lead to.
    links: RefCell<BTreeMap<Place, ServerId>>,
    orders: RefCell<BTreeMap<usize, PostedOrders>>,
    /// The permissions that each group's pipe directory had when we last looked.
    modes: RefCell<BTreeMap<usize, u32>>,
}

impl Root {
    /// Locks the directory. `groups` are only checked for the length of their paths, and are added
    /// later by [`Self::add_groups`].
    pub fn claim(path: &Path, groups: &[Vec<Card>]) -> Result<Self, Failure> {
        let path = std::path::absolute(path)?;
        for group in groups {
            check_length(&path.join(&group[0].uuid.0)).map_err(wrong_settings)?;
        }
        let (groups, links, orders, modes) = Default::default();
        Ok(Self {
            top: lock(&path).map_err(wrong_settings)?.into(),
            path,
            groups,
            links,
            orders,
            modes,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn top(&self) -> Ref<'_, Directory> {
        self.top.borrow()
    }

    pub fn add_groups(&self, groups: Vec<Vec<Card>>) {
        self.groups.borrow_mut().extend(groups);
    }

    pub fn group_count(&self) -> usize {
        self.groups.borrow().len()
    }

    pub fn gpus(&self, group: usize) -> Vec<Gpu> {
        self.groups.borrow()[group].iter().map(|card| card.uuid.clone()).collect()
    }

    pub fn cards(&self) -> Vec<Card> {
        self.groups.borrow().concat()
    }

    /// A group is named by the UUID of its first GPU.
    pub fn group_named(&self, uuid: &str) -> Option<usize> {
        self.groups.borrow().iter().position(|group| group[0].uuid.0 == uuid)
    }

    fn name_of(&self, group: usize) -> String {
        self.groups.borrow()[group][0].uuid.0.clone()
    }

    /// The path of the group's pipe directory, as status and messages show it.
    pub fn pipes_path(&self, group: usize) -> PathBuf {
        self.path.join(self.name_of(group))
    }

    /// The directory of that control daemon's own files.
    pub fn server(&self, id: ServerId) -> PathBuf {
        self.path.join(SERVERS).join(id.to_string())
    }

    /// The directory in which the server's trial clients attach. Under protocol 3 it is a
    /// subdirectory of the server's own.
    pub fn server_pipes(&self, id: ServerId) -> PathBuf {
        client_pipes(&self.server(id))
    }

    /// False once the directory has been deleted, even if somebody has created another at the same
    /// path.
    pub fn is_ours(&self) -> bool {
        let [named, open] = [fs::metadata(&self.path), self.top().file().metadata()];
        named.ok().as_ref().map(identity) == open.ok().as_ref().map(identity)
    }

    /// Makes the directory again if it has been deleted.
    pub fn reclaim(&self) -> Result<(), Error> {
        if !self.is_ours() {
            self.top.replace(lock(&self.path)?);
            tracing::warn!(
                directory = ?self.path,
                "the directory was deleted, and has been made again; restart any container that had it mounted"
            );
        }
        Ok(())
    }

    fn servers(&self) -> Result<Directory, Error> {
        let servers = self.top().ensure_child(SERVERS);
        servers.map_err(|cause| Error::Prepare(self.path.join(SERVERS), cause))
    }

    /// Each alias, with the name that it leads to.
    fn aliases(&self) -> Vec<(String, String)> {
        let mut aliases = Vec::new();
        for group in &*self.groups.borrow() {
            aliases.extend(group.iter().map(|card| (card.alias(), card.uuid.0.clone())));
            aliases
                .extend(group[1..].iter().map(|it| (it.uuid.0.clone(), group[0].uuid.0.clone())));
        }
        aliases
    }

    /// Repairs all that it can, and gives the first failure.
    pub fn repair_aliases(&self) -> Result<(), Error> {
        let (top, mut outcome) = (self.top(), Ok(()));
        for (alias, target) in self.aliases() {
            // A directory may have the alias's name: Docker creates one where the source of a mount
            // is missing, and a GPU that has joined a group leaves its old pipe directory. Such a
            // directory is removed unless it holds somebody else's files.
            if let Ok(directory) = top.child(&alias) {
                leftovers::sweep(&directory);
                top.remove_if_empty(&alias);
            }
            let result = match top.inspect(&alias) {
                Some(found) if !found.is_symlink() => Err(io::ErrorKind::AlreadyExists.into()),
                _ => top.put_symlink(&alias, &target, &top),
            };
            outcome =
                outcome.and(result.map_err(|cause| Error::Alias(self.path.join(alias), cause)));
        }
        outcome
    }

    /// Makes a new control daemon's directory, and gives the file for its log.
    pub fn make_server(&self, id: ServerId) -> Result<File, Error> {
        self.reclaim()?;
        self.remove_server(id);
        let servers = self.servers()?;
        let log = (servers.ensure_child(&id.to_string()))
            .and_then(|_| servers.create_file(&format!("{id}.log"), 0o600));
        log.map_err(|cause| Error::Prepare(self.server(id), cause))
    }

    pub fn remove_server(&self, id: ServerId) {
        if let Ok(servers) = self.top().child(SERVERS) {
            [id.to_string(), format!("{id}.log")].iter().for_each(|name| servers.remove(name));
        }
    }
}

fn lock(path: &Path) -> Result<Directory, Error> {
    if DEFAULT_DIRECTORIES.iter().any(|default| path.starts_with(default)) {
        return Err(Error::Default(path.into()));
    }
    let cannot_prepare = |cause| Error::Prepare(path.into(), cause);
    if !path.is_dir() {
        // Tenants of any uid must be able to enter it, whatever the umask.
        fs::create_dir_all(path).map_err(cannot_prepare)?;
        fs::set_permissions(path, Permissions::from_mode(0o755)).map_err(cannot_prepare)?;
    }
    let top = Directory::open(path).map_err(cannot_prepare)?;
    match top.file().try_lock() {
        Ok(()) => Ok(top),
        Err(TryLockError::WouldBlock) => Err(Error::Taken(path.into())),
        Err(TryLockError::Error(cause)) => Err(cannot_prepare(cause)),
    }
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
