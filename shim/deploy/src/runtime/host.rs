//! The runtime's own settings. An engine passes it few variables, so they can also be in a file.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use super::error::Error;
use crate::environment::Environment;
use crate::tool::find;
use crate::toolkit;

/// The daemon's systemd unit reads this file too.
const FILE: &str = "/etc/default/mps-shim";
const RUNTIMES: [&str; 3] = [toolkit::RUNTIME, "runc", "crun"];
/// Set for the next runtime, since NVIDIA's may be set up to call this one in turn.
const CALLED_BEFORE: &str = "MPS_SHIM_RUNTIME_CALLED";

pub struct Host {
    pub directory: PathBuf,
    pub next: PathBuf,
}

impl Host {
    pub fn read() -> Result<Self, Error> {
        let file = Environment::from_lines(
            fs::read_to_string(FILE).unwrap_or_default().lines().map(str::trim),
        );
        let setting = |name| {
            let own = env::var(name).ok().filter(|value| !value.trim().is_empty());
            own.or(file.get(name).map(|value| value.trim_matches(['"', '\'']).into()))
        };
        let next = match setting("MPS_SHIM_NEXT_RUNTIME") {
            _ if env::var_os(CALLED_BEFORE).is_some() => {
                RUNTIMES[1..].iter().copied().find_map(find)
            }
            Some(name) => Some(find(&name).unwrap_or(name.into())),
            None => RUNTIMES.into_iter().find_map(find),
        };
        Ok(Self {
            directory: setting("MPS_SHIM_DIRECTORY").unwrap_or("/run/mps-shim".into()).into(),
            next: next.ok_or(Error::NoNextRuntime)?,
        })
    }

    pub fn next(&self) -> Command {
        let mut command = Command::new(&self.next);
        command.env(CALLED_BEFORE, "1");
        command
    }
}
