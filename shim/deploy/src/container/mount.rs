//! `--volume`, `--mount` and `--tmpfs` in one form.

use crate::flags::{Flag, absolute};
use crate::{Error, fields};

#[derive(Clone, Copy, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MountKind {
    Bind,
    #[default]
    Volume,
    Tmpfs,
}

#[derive(Default)]
pub struct Mount {
    pub kind: MountKind,
    pub source: Option<String>,
    pub target: String,
    pub read_only: bool,
    pub propagation: Option<String>,
    pub size: Option<u64>,
    /// `[SOURCE:]TARGET[:OPTIONS]`, if it was given so. Docker then makes a missing source.
    pub short_form: Option<String>,
    /// The mount has an option with no field here, which only the short form keeps.
    pub has_other_options: bool,
}

impl Mount {
    pub fn read(flag: &Flag) -> Result<Self, Error> {
        let mut mount = Self::default();
        let options = if flag.name == "mount" { &flag.value } else { mount.read_short_form(flag) };
        for (key, value) in fields::split(options) {
            match (key.as_str(), value.as_deref()) {
                ("type", Some("bind")) => mount.kind = MountKind::Bind,
                ("type", Some("volume")) => mount.kind = MountKind::Volume,
                ("type", Some("tmpfs")) => mount.kind = MountKind::Tmpfs,
                ("source" | "src", Some(_)) => mount.source = value,
                ("target" | "dst" | "destination", Some(path)) => mount.target = path.into(),
                ("readonly" | "ro", None | Some("true" | "1")) => mount.read_only = true,
                ("readonly" | "ro", Some("false" | "0")) | ("rw", None) => mount.read_only = false,
                ("bind-propagation", Some(_)) => mount.propagation = value,
                ("shared" | "slave" | "private" | "rshared" | "rslave" | "rprivate", None) => {
                    mount.propagation = Some(key);
                }
                ("tmpfs-size" | "size", Some(size)) if !size.ends_with('%') => {
                    mount.size = Some(flag.bytes(size)?);
                }
                _ => mount.has_other_options = true,
            }
        }
        if mount.target.is_empty() {
            return Err(flag.not_like("it is for Docker, with a path in the container"));
        }
        if mount.kind == MountKind::Bind {
            mount.source = mount.source.as_deref().map(absolute);
        }
        Ok(mount)
    }

    /// Reads the source and the target of a `--volume` or a `--tmpfs`, and returns its remaining
    /// options.
    fn read_short_form<'a>(&mut self, flag: &'a Flag) -> &'a str {
        let (kind, source, rest) = match flag.value.split_once(':') {
            _ if flag.name == "tmpfs" => (MountKind::Tmpfs, None, flag.value.as_str()),
            Some((path, rest)) if path.starts_with(['/', '.']) => {
                (MountKind::Bind, Some(absolute(path)), rest)
            }
            Some((name, rest)) => (MountKind::Volume, Some(name.into()), rest),
            None => (MountKind::Volume, None, flag.value.as_str()),
        };
        let (target, options) = rest.split_once(':').unwrap_or((rest, ""));
        self.short_form =
            Some(source.as_ref().map_or(rest.into(), |from| format!("{from}:{rest}")));
        (self.kind, self.source, self.target) = (kind, source, target.into());
        options
    }
}
