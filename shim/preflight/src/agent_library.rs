//! Hands the embedded agent over to the driver, which wants a path to `dlopen`.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, ffi::OsString};

use mps_shim_protocol::{INJECTION_VARIABLE, LINK_VARIABLE, NEXT_INJECTION_VARIABLE};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::geteuid;
use tempfile::TempPath;

const LIBRARY: &[u8] = include_bytes!(env!("MPS_SHIM_AGENT_LIBRARY"));
const PREFIX: &str = "mps-shim-agent-";
/// `/dev` is the one executable mount that root can write to in a read-only Docker container.
const DIRECTORIES: [&str; 5] = ["/tmp", "/var/tmp", "/run", "/dev/shm", "/dev"];

#[derive(Debug, thiserror::Error)]
#[error("the agent fits in no directory and in no memfd ({0}); mount a writable, executable /tmp")]
pub struct NoRoom(io::Error);

/// The agent, loadable for as long as this lives.
pub struct AgentLibrary {
    path: PathBuf,
    _removed_on_drop: Option<TempPath>,
    _open: File,
}

impl AgentLibrary {
    /// A file comes first, because a memfd's path stops working when the workload changes its uid.
    pub fn place() -> Result<Self, NoRoom> {
        let directories = env::var_os("TMPDIR")
            .map(PathBuf::from)
            .into_iter()
            .chain(DIRECTORIES.map(PathBuf::from));
        directories
            .filter(|directory| is_suitable(directory))
            .find_map(|directory| Self::in_directory(&directory).ok())
            .map_or_else(Self::in_memory, Ok)
            .map_err(NoRoom)
    }

    /// The variables that make the driver load the agent, and the agent load any earlier library.
    pub fn variables(&self) -> Vec<(OsString, OsString)> {
        let mut variables = vec![(INJECTION_VARIABLE.into(), self.path.clone().into())];
        let earlier = env::var_os(INJECTION_VARIABLE).filter(|path| !path.is_empty());
        // Below another shim the earlier library is its agent, and one agent in a process is enough.
        if let (Some(earlier), None) = (earlier, env::var_os(LINK_VARIABLE)) {
            variables.push((NEXT_INJECTION_VARIABLE.into(), earlier));
        }
        variables
    }

    fn in_directory(directory: &Path) -> io::Result<Self> {
        remove_abandoned(directory);
        let mut file =
            tempfile::Builder::new().prefix(PREFIX).suffix(".so").tempfile_in(directory)?;
        // The lock marks the file as in use, for other shims and for systemd-tmpfiles.
        file.as_file().try_lock()?;
        file.write_all(LIBRARY)?;
        file.as_file().set_permissions(Permissions::from_mode(0o444))?;
        let (open, path) = file.into_parts();
        Ok(Self { path: path.to_path_buf(), _removed_on_drop: Some(path), _open: open })
    }

    fn in_memory() -> io::Result<Self> {
        let mut file = File::from(memfd_create(c"mps-shim-agent", MFdFlags::MFD_CLOEXEC)?);
        file.write_all(LIBRARY)?;
        let path = fs::canonicalize("/proc/self")?.join(format!("fd/{}", file.as_raw_fd()));
        Ok(Self { path, _removed_on_drop: None, _open: file })
    }
}

fn is_suitable(directory: &Path) -> bool {
    let open_to_all = |step: &Path| fs::metadata(step).is_ok_and(|found| found.mode() & 0o001 != 0);
    directory.is_absolute()
        && statvfs(directory).is_ok_and(|mount| !mount.flags().contains(FsFlags::ST_NOEXEC))
        // Only root's workload can become another user.
        && (!geteuid().is_root() || directory.ancestors().all(open_to_all))
}

/// Removes the copies that shims left when they were killed.
fn remove_abandoned(directory: &Path) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        // An empty copy may be one that its shim is just about to lock.
        let is_our_copy = entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
            && entry.metadata().is_ok_and(|found| {
                found.is_file() && found.len() > 0 && found.uid() == geteuid().as_raw()
            });
        if is_our_copy && File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok()) {
            let _ = fs::remove_file(entry.path());
        }
    }
}
