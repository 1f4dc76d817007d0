//! runc's command line, as far as it matters here. It is passed on unchanged.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use serde_json::json;

/// Those of runc's and crun's options before the verb that take a value.
const WITH_VALUE: [&str; 7] =
    ["root", "log", "log-format", "log-level", "criu", "rootless", "cgroup-manager"];

pub struct Call<'a> {
    pub global: &'a [OsString],
    /// The verb, and all that follows it.
    pub rest: &'a [OsString],
}

impl<'a> Call<'a> {
    pub fn read(arguments: &'a [OsString]) -> Self {
        let mut at = 0;
        while let Some((name, value)) = arguments.get(at).and_then(|word| option(word)) {
            at += if value.is_none() && WITH_VALUE.contains(&name) { 2 } else { 1 };
        }
        let (global, rest) = arguments.split_at(at.min(arguments.len()));
        Self { global, rest }
    }

    pub fn verb(&self) -> Option<&str> {
        self.rest.first()?.to_str()
    }

    pub fn bundle(&self) -> PathBuf {
        value(self.rest, &["bundle", "b"]).unwrap_or(".".as_ref()).into()
    }

    /// The container's id, in a call that creates a container.
    pub fn id(&self) -> &str {
        self.rest.last().and_then(|word| word.to_str()).unwrap_or_default()
    }

    /// The file that describes an `exec`'s process, and the container's id. Engines always give both.
    pub fn process(&self) -> Option<(PathBuf, &OsStr)> {
        let (id, options) = self.rest.split_last()?;
        // Only the long option is read: in a call typed by hand, a command follows the id and may
        // have a `-p` of its own.
        let file = value(options, &["process"])?;
        Some((file.into(), id))
    }

    /// containerd shows the last error in this log, and not standard error.
    pub fn log(&self, message: &str) {
        let Some(path) = value(self.global, &["log"]) else { return };
        let line = match value(self.global, &["log-format"]).is_some_and(|format| format == "json")
        {
            true => json!({ "level": "error", "msg": message }).to_string(),
            false => message.into(),
        };
        let file = File::options().append(true).create(true).open(path);
        let _ = file.and_then(|mut file| file.write_all((line + "\n").as_bytes()));
    }
}

/// Go takes `-name` and `--name` alike, each with or without `=value`.
fn option(word: &OsStr) -> Option<(&str, Option<&OsStr>)> {
    let word = word.as_bytes().strip_prefix(b"-")?;
    let mut parts = word.strip_prefix(b"-").unwrap_or(word).splitn(2, |byte| *byte == b'=');
    Some((str::from_utf8(parts.next()?).ok()?, parts.next().map(OsStr::from_bytes)))
}

fn value<'a>(words: &'a [OsString], names: &[&str]) -> Option<&'a OsStr> {
    words.iter().enumerate().find_map(|(at, word)| {
        let (_, attached) = option(word).filter(|(name, _)| names.contains(name))?;
        attached.or(words.get(at + 1).map(OsString::as_os_str))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_verb_and_the_bundle_are_found_in_every_spelling() {
        for (line, verb, bundle) in [
            ("--root create --log=l --systemd-cgroup create --bundle /b id", Some("create"), "/b"),
            ("-root /r run -b=/b=c id", Some("run"), "/b=c"),
            ("create id", Some("create"), "."),
            ("delete create", Some("delete"), "."),
            ("--version", None, "."),
            ("--log", None, "."),
        ] {
            let words: Vec<_> = line.split(' ').map(OsString::from).collect();
            let call = Call::read(&words);
            assert_eq!((call.verb(), call.bundle()), (verb, bundle.into()), "{line}");
        }
    }
}
