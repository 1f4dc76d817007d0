//! The files that keep the daemon's state across restarts.

use std::io::{self, Read};

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::directory::Root;
use crate::machine::{Stored, StoredHistory};

const VERSION: u32 = 1;

/// What one file holds.
pub trait Kept: Default + PartialEq + Serialize + DeserializeOwned {
    const FILE: &str;
    /// What is forgotten if the file is lost, as log messages word it.
    const WHAT: &str;
}

impl Kept for Stored {
    const FILE: &str = "state.json";
    const WHAT: &str = "cordons and blame";
}

impl Kept for StoredHistory {
    const FILE: &str = "history.json";
    const WHAT: &str = "past runs and departures";
}

#[derive(Serialize, Deserialize)]
struct Contents<T> {
    version: u32,
    state: T,
}

#[derive(Default)]
pub struct Store<T> {
    written: Option<T>,
    /// Why the file is out of date.
    pub trouble: Option<String>,
}

impl<T: Kept> Store<T> {
    pub fn load(root: &Root) -> T {
        read(root).unwrap_or_else(|error| {
            let set_aside = format!("{}.damaged", T::FILE);
            let _ = root.top().move_to(T::FILE, &root.top(), &set_aside);
            warn!(
                cause = error.to_string(),
                file = ?root.path().join(set_aside),
                "a stored file cannot be read, and is set aside; servers are still adopted, but {} are forgotten",
                T::WHAT
            );
            T::default()
        })
    }

    /// What the file holds, unless it may be out of date.
    pub fn written(&self) -> Option<&T> {
        self.written.as_ref()
    }

    pub fn save(&mut self, stored: T, root: &Root) {
        if self.written.as_ref() == Some(&stored) || !root.is_ours() {
            return;
        }
        let trouble = write(&stored, root).err();
        let trouble =
            trouble.map(|why| format!("cannot write {:?}: {why}", root.path().join(T::FILE)));
        if let (Some(cause), None) = (&trouble, &self.trouble) {
            warn!(cause, "{} will not outlive this process", T::WHAT);
        }
        (self.written, self.trouble) = (trouble.is_none().then_some(stored), trouble);
    }

    pub fn notice_removal(&mut self, root: &Root) {
        self.written.take_if(|_| root.top().inspect(T::FILE).is_none());
    }
}

fn write<T: Kept>(state: &T, root: &Root) -> io::Result<()> {
    let text = serde_json::to_vec(&Contents { version: VERSION, state })?;
    root.top().put_file(T::FILE, &text, 0o600, &root.top())
}

fn read<T: Kept>(root: &Root) -> io::Result<T> {
    let mut text = Vec::new();
    match root.top().open_file(T::FILE) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(T::default()),
        file => file?.read_to_end(&mut text)?,
    };
    match serde_json::from_slice::<Contents<IgnoredAny>>(&text)?.version {
        VERSION => Ok(serde_json::from_slice::<Contents<T>>(&text)?.state),
        other => Err(io::Error::other(format!(
            "it has version {other}, which this release does not know"
        ))),
    }
}
