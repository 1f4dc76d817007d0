//! The settings of this host's Docker engine, from its command line and its file. The engine is not
//! asked, since it may be waiting for us.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;

const PID_FILE: &str = "/run/docker.pid";
const USUAL_CONFIG_FILE: &str = "/etc/docker/daemon.json";

pub struct Dockerd {
    /// dockerd's command line, which is empty if it is not running.
    arguments: Vec<String>,
}

impl Dockerd {
    pub fn find() -> Self {
        let pid =
            fs::read_to_string(PID_FILE).ok().and_then(|text| text.trim().parse::<u32>().ok());
        let line = pid.and_then(|pid| fs::read_to_string(format!("/proc/{pid}/cmdline")).ok());
        Self { arguments: line.unwrap_or_default().split('\0').map(Into::into).collect() }
    }

    pub fn option(&self, name: &str) -> Option<&str> {
        self.arguments.iter().enumerate().rev().find_map(|(at, word)| {
            match word.strip_prefix("--")?.strip_prefix(name)? {
                "" => self.arguments.get(at + 1).map(String::as_str),
                rest => rest.strip_prefix('='),
            }
        })
    }

    pub fn config_file(&self) -> PathBuf {
        self.option("config-file").unwrap_or(USUAL_CONFIG_FILE).into()
    }

    /// For a container that has no stop timeout of its own. `None` stands for Docker's 10 s.
    pub fn default_stop_seconds(&self) -> Option<i64> {
        self.setting("default-stop-timeout")?.parse().ok()
    }

    /// A setting from dockerd's options, or else from its configuration file.
    pub fn setting(&self, name: &str) -> Option<String> {
        self.option(name).map(Into::into).or_else(|| {
            let text = fs::read_to_string(self.config_file()).ok()?;
            let settings: Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).ok()?;
            let value = settings.get(name)?;
            Some(value.as_str().map_or_else(|| value.to_string(), Into::into))
        })
    }
}
