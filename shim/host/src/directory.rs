//! The pipe directories. Each is made once and never removed, so that bind mounts of it stay good.

use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use mps_shim_console::exit::{Exit, Failure};
use mps_shim_mps::DEFAULT_DIRECTORIES;
use mps_shim_mps::gpus::Card;
use mps_shim_mps::greeting::{Greeting, greet};
use mps_shim_mps::process::check_length;

const DAEMON_FILES: [&str; 5] =
    ["control", "control_privileged", "control_lock", "log", "nvidia-cuda-mps-control.pid"];
const GREETING_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(
        "{0:?} is in NVIDIA's default directory, where a daemon captures every CUDA process; choose another --directory"
    )]
    Default(PathBuf),
    #[error(
        "cannot prepare {0:?}: {1}; run as root, or give --directory a place that this user can write to"
    )]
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

/// The directory of `--directory`, locked for as long as this lives.
pub struct Root {
    path: PathBuf,
    _lock: File,
}

impl Root {
    pub async fn claim(path: &Path, groups: &[Vec<Card>]) -> Result<Self, Failure> {
        let path = std::path::absolute(path)?;
        for group in groups {
            check_length(&path.join(&group[0].uuid.0))
                .map_err(|error| Failure::new(Exit::WrongSettings, error))?;
        }
        Self::prepare(path, groups).await.map_err(|error| Failure::new(Exit::WrongSettings, error))
    }

    /// A group's directory has the UUID of its first GPU.
    pub fn pipes(&self, group: &[Card]) -> PathBuf {
        self.path.join(&group[0].uuid.0)
    }

    async fn prepare(path: PathBuf, groups: &[Vec<Card>]) -> Result<Self, Error> {
        if is_nvidia_default(&path) {
            return Err(Error::Default(path));
        }
        let unusable = |cause| Error::Prepare(path.clone(), cause);
        let lock = make(&path).and_then(|()| File::open(&path)).map_err(unusable)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(Error::Taken(path)),
            Err(TryLockError::Error(cause)) => return Err(unusable(cause)),
        }
        for pipes in groups.iter().flatten().map(|card| path.join(&card.uuid.0)) {
            if let Greeting::Answered(_) | Greeting::Silent = greet(&pipes, GREETING_PATIENCE).await
            {
                return Err(Error::Foreign(pipes));
            }
        }
        remove_aliases(&path).map_err(unusable)?;
        let root = Self { path, _lock: lock };
        groups.iter().try_for_each(|group| root.lay_out(group))?;
        Ok(root)
    }

    fn lay_out(&self, group: &[Card]) -> Result<(), Error> {
        let pipes = self.pipes(group);
        make(&pipes).map_err(|cause| Error::Prepare(pipes, cause))?;
        let indices = group.iter().map(|card| (card.index.to_string(), card));
        let members = group[1..].iter().map(|card| (card.uuid.0.clone(), &group[0]));
        for (name, target) in indices.chain(members) {
            let alias = self.path.join(name);
            // Docker makes an empty directory where the source of a mount is missing.
            sweep(&alias);
            let _ = fs::remove_dir(&alias);
            symlink(&target.uuid.0, &alias).map_err(|cause| Error::Alias(alias, cause))?;
        }
        Ok(())
    }
}

/// A directory that tenants of any uid can enter, whatever the umask. One that exists keeps its mode.
pub fn make(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    fs::create_dir_all(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}

/// Removes what a control daemon leaves behind.
pub fn sweep(pipes: &Path) {
    for name in DAEMON_FILES {
        let _ = fs::remove_file(pipes.join(name));
    }
}

/// Indices and groups may have changed since the last run.
fn remove_aliases(root: &Path) -> io::Result<()> {
    for entry in fs::read_dir(root)? {
        let path = entry?.path();
        if fs::read_link(&path).is_ok_and(|target| target.to_string_lossy().starts_with("GPU-")) {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

fn is_nvidia_default(path: &Path) -> bool {
    DEFAULT_DIRECTORIES.iter().any(|default| path.starts_with(default))
}

#[cfg(test)]
mod tests {
    use super::is_nvidia_default;

    #[test]
    fn nvidia_s_default_directories_are_recognized() {
        for path in ["/tmp/nvidia-mps", "/tmp//nvidia-mps/", "/run/nvidia-mps/gpus"] {
            assert!(is_nvidia_default(path.as_ref()), "{path}");
        }
        assert!(!is_nvidia_default("/tmp/nvidia-mps-0".as_ref()));
    }
}
