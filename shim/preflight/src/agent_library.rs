//! Hands the embedded agent over to the driver, which wants a path to `dlopen`.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind::InvalidData, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, ffi::OsString};

use mps_shim_protocol::{INJECTION_VARIABLE, LINK_VARIABLE, NEXT_INJECTION_VARIABLE};
use nix::fcntl::OFlag;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::prctl;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::geteuid;

const LIBRARY: &[u8] = include_bytes!(env!("MPS_SHIM_AGENT_LIBRARY"));
const PREFIX: &str = "mps-shim-agent-";
/// Root's shims share one copy of each build, so that only the first has to write it.
const NAME: &str = concat!("mps-shim-agent-", env!("MPS_SHIM_AGENT_HASH"), ".so");
/// No cleaner empties these directories. `/dev` is the one that is writable in a read-only Docker
/// container.
const LASTING: [&str; 2] = ["/dev", "/var/lib"];
const TEMPORARY: [&str; 4] = ["/run", "/tmp", "/var/tmp", "/dev/shm"];

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot write the agent library to any directory or to a memfd ({0}); mount a writable, executable /tmp"
)]
pub struct NoRoom(io::Error);

/// The agent, loadable for as long as this lives.
pub struct AgentLibrary {
    path: PathBuf,
    _open: File,
}

impl AgentLibrary {
    /// No cleaning can remove a memfd, but only the shim's own user can open its path. So root,
    /// whose workload may become anyone, needs a file.
    pub fn place() -> Result<Self, NoRoom> {
        if !geteuid().is_root()
            && prctl::get_dumpable() == Ok(true)
            && let Ok(library) = Self::in_memory()
        {
            return Ok(library);
        }
        let directories = LASTING.map(PathBuf::from).into_iter();
        directories
            .chain(env::var_os("TMPDIR").map(PathBuf::from))
            .chain(TEMPORARY.map(PathBuf::from))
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
        let path = directory.join(NAME);
        let open = open_copy(&path).or_else(|_| {
            remove_unused(directory);
            let mut draft = tempfile::Builder::new().prefix(PREFIX).tempfile_in(directory)?;
            draft.as_file().try_lock_shared()?;
            draft.write_all(LIBRARY)?;
            draft.as_file().set_permissions(Permissions::from_mode(0o444))?;
            // Another shim may have been quicker.
            draft.persist_noclobber(&path).or_else(|_| open_copy(&path))
        })?;
        Ok(Self { path, _open: open })
    }

    fn in_memory() -> io::Result<Self> {
        let mut file = File::from(memfd_create(c"mps-shim-agent", MFdFlags::MFD_CLOEXEC)?);
        file.write_all(LIBRARY)?;
        let path = fs::canonicalize("/proc/self")?.join(format!("fd/{}", file.as_raw_fd()));
        Ok(Self { path, _open: file })
    }
}

fn is_suitable(directory: &Path) -> bool {
    let open_to_all = |step: &Path| fs::metadata(step).is_ok_and(|found| found.mode() & 0o001 != 0);
    directory.is_absolute()
        && statvfs(directory).is_ok_and(|mount| !mount.flags().contains(FsFlags::ST_NOEXEC))
        // Only root's workload can become another user.
        && (!geteuid().is_root() || directory.ancestors().all(open_to_all))
}

/// Opens an existing copy of the agent, and checks its size and owner, since anyone may have put
/// something under this name in a shared directory.
fn open_copy(path: &Path) -> io::Result<File> {
    let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
    let file = File::options().read(true).custom_flags(flags.bits()).open(path)?;
    // The lock marks the file as in use, for other shims and for systemd-tmpfiles.
    file.try_lock_shared()?;
    let found = file.metadata()?;
    let is_whole = found.nlink() > 0 && found.len() == LIBRARY.len() as u64;
    (is_whole && found.uid() == geteuid().as_raw()).then_some(file).ok_or(InvalidData.into())
}

/// Removes the copies of other builds that no shim is using.
fn remove_unused(directory: &Path) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        // An empty copy may be one that its shim is just about to lock.
        let is_our_copy = entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
            && entry.metadata().is_ok_and(|found| {
                found.is_file() && found.len() > 0 && found.uid() == geteuid().as_raw()
            });
        // The file stays locked until it is removed, so that no shim starts to use it meanwhile.
        if is_our_copy
            && let Ok(file) = File::open(entry.path())
            && file.try_lock().is_ok()
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}
