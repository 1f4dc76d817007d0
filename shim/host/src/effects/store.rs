//! The file with what outlives the daemon's process.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::machine::Stored;

const NAME: &str = "state.json";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Contents<T> {
    version: u32,
    state: T,
}

pub struct Store {
    path: PathBuf,
    written: Option<Stored>,
    /// Why the file is out of date.
    pub trouble: Option<String>,
}

impl Store {
    pub fn open(directory: &Path) -> (Self, Stored) {
        let path = directory.join(NAME);
        let stored = read(&path).unwrap_or_else(|error| {
            let aside = path.with_extension("json.damaged");
            let _ = fs::rename(&path, &aside);
            warn!(
                cause = error.to_string(),
                file = ?aside,
                "the state file cannot be read, and is set aside; servers are still adopted, but cordons and blame are forgotten"
            );
            Stored::default()
        });
        (Self { path, written: None, trouble: None }, stored)
    }

    pub fn save(&mut self, stored: Stored, may_write: impl FnOnce() -> bool) {
        if self.written.as_ref() == Some(&stored) || !may_write() {
            return;
        }
        let trouble =
            self.write(&stored).err().map(|error| format!("cannot write {:?}: {error}", self.path));
        if let (Some(cause), None) = (&trouble, &self.trouble) {
            warn!(cause, "cordons and blame will not outlive this process");
        }
        (self.written, self.trouble) = (trouble.is_none().then_some(stored), trouble);
    }

    pub fn notice_removal(&mut self) {
        self.written.take_if(|_| !self.path.exists());
    }

    fn write(&self, state: &Stored) -> io::Result<()> {
        let draft = self.path.with_extension("json.new");
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(&serde_json::to_vec(&Contents { version: VERSION, state })?)?;
        fs::rename(draft, &self.path)
    }
}

fn read(path: &Path) -> io::Result<Stored> {
    let text = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Stored::default()),
        text => text?,
    };
    match serde_json::from_slice::<Contents<serde::de::IgnoredAny>>(&text)?.version {
        VERSION => Ok(serde_json::from_slice::<Contents<Stored>>(&text)?.state),
        other => Err(io::Error::other(format!(
            "it has version {other}, which this release does not know"
        ))),
    }
}
