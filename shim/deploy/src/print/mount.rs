//! `--volume`, `--mount` and `--tmpfs` in one form.

use std::path;

use super::{BY_HAND, bytes, untranslatable};
use crate::flags::Flag;
use crate::{Error, fields};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Mount {
    /// `bind`, `volume` or `tmpfs`.
    pub kind: String,
    pub source: Option<String>,
    pub target: String,
    pub read_only: bool,
    pub propagation: Option<String>,
    pub size: Option<u64>,
}

impl Mount {
    /// An option that has no field here is refused as untranslatable for `target`.
    pub fn read(flag: &Flag, target: &'static str) -> Result<Self, Error> {
        let mut mount = Self { kind: "volume".into(), ..Self::default() };
        let options = match flag.name.as_str() {
            "mount" => fields::split(flag),
            _ => short_form(flag),
        };
        for (key, value) in options {
            match (key.as_str(), value.as_deref()) {
                ("type", Some(kind @ ("bind" | "volume" | "tmpfs"))) => mount.kind = kind.into(),
                ("source" | "src", Some(_)) => mount.source = value,
                ("target" | "dst" | "destination", Some(path)) => mount.target = path.into(),
                ("readonly" | "ro", None | Some("true" | "1")) => mount.read_only = true,
                ("readonly" | "ro", Some("false" | "0")) | ("rw", None) => mount.read_only = false,
                ("bind-propagation", Some(_)) => mount.propagation = value,
                ("shared" | "slave" | "private" | "rshared" | "rslave" | "rprivate", None) => {
                    mount.propagation = Some(key);
                }
                ("tmpfs-size" | "size", Some(size)) => mount.size = Some(bytes(flag, size)?),
                _ => return Err(untranslatable(flag, target, BY_HAND)),
            }
        }
        if mount.target.is_empty() {
            return Err(flag.not_like("it is for Docker, with a path in the container"));
        }
        if mount.kind == "bind" {
            mount.source = mount.source.as_deref().map(absolute);
        }
        Ok(mount)
    }
}

/// `[SOURCE:]TARGET[:OPTIONS]`, as the fields of a `--mount`.
fn short_form(flag: &Flag) -> Vec<(String, Option<String>)> {
    let (kind, source, rest) = match flag.value.split_once(':') {
        _ if flag.name == "tmpfs" => ("tmpfs", None, flag.value.as_str()),
        Some((source, rest)) if source.starts_with(['/', '.']) => ("bind", Some(source), rest),
        Some((source, rest)) => ("volume", Some(source), rest),
        None => ("volume", None, flag.value.as_str()),
    };
    let (target, options) = rest.split_once(':').unwrap_or((rest, ""));
    let mut all = fields::split(&Flag { name: flag.name.clone(), value: options.into() });
    for (key, value) in [("type", Some(kind)), ("source", source), ("target", Some(target))] {
        all.extend(value.map(|value| (key.into(), Some(value.into()))));
    }
    all
}

/// The output will be read in some other directory than this one.
pub fn absolute(path: &str) -> String {
    path::absolute(path).map_or(path.into(), |path| path.to_string_lossy().into())
}
