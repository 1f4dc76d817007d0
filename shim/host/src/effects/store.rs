//! The file with what outlives the daemon's process.

use std::io::{self, Read};

use serde::{Deserialize, Serialize};
use tracing::warn;

use super::directory::Root;
use crate::machine::Stored;

const NAME: &str = "state.json";
const SET_ASIDE: &str = "state.json.damaged";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Contents<T> {
    version: u32,
    state: T,
}

#[derive(Default)]
pub struct Store {
    written: Option<Stored>,
    /// Why the file is out of date.
    pub trouble: Option<String>,
}

impl Store {
    pub fn load(root: &Root) -> Stored {
        read(root).unwrap_or_else(|error| {
            let _ = root.top().move_to(NAME, &root.top(), SET_ASIDE);
            warn!(
                cause = error.to_string(),
                file = ?root.path().join(SET_ASIDE),
                "the state file cannot be read, and is set aside; servers are still adopted, but cordons and blame are forgotten"
            );
            Stored::default()
        })
    }

    /// Whether the file may have another ledger than this state's.
    pub fn has_other_ledger(&self, stored: &Stored) -> bool {
        self.written.as_ref().is_none_or(|written| written.ledger != stored.ledger)
    }

    pub fn save(&mut self, stored: Stored, root: &Root) {
        if self.written.as_ref() == Some(&stored) || !root.is_ours() {
            return;
        }
        let trouble = write(&stored, root).err();
        let trouble =
            trouble.map(|why| format!("cannot write {:?}: {why}", root.path().join(NAME)));
        if let (Some(cause), None) = (&trouble, &self.trouble) {
            warn!(cause, "cordons and blame will not outlive this process");
        }
        (self.written, self.trouble) = (trouble.is_none().then_some(stored), trouble);
    }

    pub fn notice_removal(&mut self, root: &Root) {
        self.written.take_if(|_| root.top().inspect(NAME).is_none());
    }
}

fn write(state: &Stored, root: &Root) -> io::Result<()> {
    let text = serde_json::to_vec(&Contents { version: VERSION, state })?;
    root.top().put_file(NAME, &text, 0o600, &root.top())
}

fn read(root: &Root) -> io::Result<Stored> {
    let mut text = Vec::new();
    match root.top().open_file(NAME) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Stored::default()),
        file => file?.read_to_end(&mut text)?,
    };
    match serde_json::from_slice::<Contents<serde::de::IgnoredAny>>(&text)?.version {
        VERSION => Ok(serde_json::from_slice::<Contents<Stored>>(&text)?.state),
        other => Err(io::Error::other(format!(
            "it has version {other}, which this release does not know"
        ))),
    }
}
