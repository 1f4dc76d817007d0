//! The setting by which each engine knows the runtime.
//!
//! A whole host depends on these files. So each is parsed, changed in one place and parsed again,
//! and is written only if the engine would then really have the runtime.

mod containerd;
mod crio;
mod docker;
mod file;
mod podman;
mod standing;
mod toml;

use std::env;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use clap::ValueEnum;

pub use self::standing::Standing;
use crate::dockerd::Dockerd;
use crate::note;

/// The name of the link to the binary.
pub const PROGRAM: &str = "mps-shim-runtime";
/// What engines call the runtime.
const NAME: &str = "mps-shim";

#[derive(Clone, Copy, ValueEnum)]
pub enum Engine {
    Docker,
    Podman,
    Containerd,
    Crio,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use {0:?} ({1}); run as root, or name another file with --file")]
    File(PathBuf, io::Error),
    #[error("cannot make the link {0:?} ({1}); run as root")]
    Link(PathBuf, io::Error),
    #[error("{0:?} is left as it is, because {1}")]
    Content(PathBuf, String),
}

/// A file's whole text with the runtime added.
struct Edit {
    text: String,
    /// Why writing it on this host would not put the runtime in force, and what to do instead.
    obstacle: Option<String>,
}

impl Engine {
    pub fn usual_file(self) -> PathBuf {
        match self {
            Self::Docker => Dockerd::find().config_file(),
            Self::Podman => "/etc/containers/containers.conf.d/mps-shim.conf".into(),
            Self::Containerd => containerd::usual_file(),
            Self::Crio => "/etc/crio/crio.conf.d/90-mps-shim.conf".into(),
        }
    }

    /// The whole file, with the runtime added to what it has.
    pub async fn merged(self, file: &Path) -> Result<String, Error> {
        let Edit { text, obstacle } = self.edit(file, &file::read(file)?).await?;
        obstacle.inspect(|why| note(format_args!("--write would refuse this, because {why}")));
        Ok(text)
    }

    pub async fn write(self, file: &Path) -> Result<(), Error> {
        let (old, link) = (file::read(file)?, link()?);
        let Edit { text, obstacle } = self.edit(file, &old).await?;
        if let Some(why) = obstacle {
            return Err(Error::Content(file.into(), why));
        }
        let failed = |why| Error::File(file.into(), why);
        let draft =
            (text != old).then(|| file::Draft::of(file, &text)).transpose().map_err(failed)?;
        // `cargo install` does not create the link.
        if !link.exists() {
            let made = env::current_exe().and_then(|binary| symlink(binary, &link));
            made.map_err(|why| Error::Link(link, why))?;
        }
        draft.map(file::Draft::put_in_place).transpose().map_err(failed)?;
        let next = match self {
            Self::Docker => "; now run `systemctl reload docker`",
            Self::Podman => "",
            Self::Containerd => "; now run `systemctl restart containerd`",
            Self::Crio => "; now run `systemctl restart crio`",
        };
        note(format_args!("{file:?} has the runtime `{NAME}`{next}"));
        Ok(())
    }

    async fn edit(self, file: &Path, old: &str) -> Result<Edit, Error> {
        let link = link()?;
        let link = &link.to_string_lossy();
        let edit = match self {
            Self::Docker => docker::edit(file, old, link),
            Self::Podman => podman::edit(file, old, link),
            Self::Containerd => containerd::edit(file, old, link, containerd::release().await),
            Self::Crio => crio::edit(file, old, link),
        };
        edit.map_err(|why| Error::Content(file.into(), why))
    }
}

fn link() -> Result<PathBuf, Error> {
    let binary = env::current_exe().map_err(|why| Error::Link(PROGRAM.into(), why))?;
    Ok(binary.with_file_name(PROGRAM))
}

/// The reason for leaving alone an entry of our name that somebody else has written.
fn conflicting_entry(file: &Path, program: &str) -> String {
    format!("{file:?} gives the runtime `{NAME}` another program, {program}; remove that entry")
}
