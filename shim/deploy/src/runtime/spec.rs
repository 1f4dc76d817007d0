//! The parts of an OCI spec that are edited. All else is kept, whether it is known or not.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::error::Error;
use crate::environment::Environment;

/// Holds a container's [`Changes`], which `runc state` gives back for an `exec`.
pub const ANNOTATION: &str = "mps-shim.changes";

pub type Variables = Vec<(&'static str, String)>;

#[derive(Serialize, Deserialize)]
pub struct Spec {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) process: Option<Process>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) mounts: Option<Vec<Value>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) annotations: Option<BTreeMap<String, String>>,
    #[serde(flatten)]
    pub(super) other: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
pub struct Process {
    #[serde(default)]
    pub args: Vec<String>,
    env: Option<Vec<String>>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Changes {
    /// For each variable that the runtime has set, the engine's value and ours.
    pub variables: BTreeMap<String, (Option<String>, String)>,
    pub has_shim: bool,
}

impl Spec {
    pub(super) fn annotation(&self, name: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(name).map(String::as_str)
    }

    /// Each mount's source and destination.
    pub(super) fn mounted(&self) -> impl Iterator<Item = (&str, &str)> {
        self.mounts
            .iter()
            .flatten()
            .map(|mount| (text(&mount["source"]), text(&mount["destination"])))
    }

    pub(super) fn at(&self, section: &str, pointer: &str) -> &Value {
        self.other.get(section).and_then(|value| value.pointer(pointer)).unwrap_or(&Value::Null)
    }

    /// Adds a bind mount. It takes the position of any other mount at that destination, so that
    /// mounts below it stay visible.
    pub(super) fn bind(&mut self, source: &Path, destination: &str, access: &str) {
        let (source, options) = (source.to_string_lossy(), ["rbind", "rprivate", access]);
        let mount = json!({ "type": "bind", "source": source, "destination": destination, "options": options });
        let mounts = self.mounts.get_or_insert_default();
        match mounts.iter_mut().rfind(|other| other["destination"] == destination) {
            Some(other) => *other = mount,
            None => mounts.push(mount),
        }
    }
}

impl Process {
    pub fn environment(&self) -> Environment {
        Environment::from_lines(self.env.iter().flatten().map(String::as_str))
    }

    pub fn set_variable(&mut self, name: &str, value: &str) {
        let lines = self.env.get_or_insert_default();
        lines.retain(|line| line.split('=').next() != Some(name));
        lines.push(format!("{name}={value}"));
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn load<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let parsed =
        fs::read(path).and_then(|bytes| serde_json::from_slice(&bytes).map_err(io::Error::from));
    parsed.map_err(|why| Error::File(path.into(), why))
}

/// Overwrites the file in place, which keeps its owner and mode. The engine writes it anew for each
/// start.
pub fn store(path: &Path, value: &impl Serialize) -> Result<(), Error> {
    let written =
        serde_json::to_vec(value).map_err(io::Error::from).and_then(|bytes| fs::write(path, bytes));
    written.map_err(|why| Error::File(path.into(), why))
}
