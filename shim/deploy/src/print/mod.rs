//! Writes a container out for a shell, for Compose, for Nomad or for Kubernetes.

mod compose;
mod hcl;
mod kubernetes;
mod nomad;
mod yaml;

use clap::ValueEnum;
use serde_json::{Value, json};

use crate::container::{Container, Mount, Plain};
use crate::flags::{Flag, look_up};
use crate::{Error, Run};

/// The remedy for a setting that an output format cannot express.
type Refusal = &'static str;

const BY_HAND: Refusal = "leave it out here, and add what you need to the output by hand";
const PLAIN_PORT: Refusal = "write [HOST_PORT:]PORT, with no range and no address";
const PLAIN_GPUS: Refusal = "give only `device=`, and set NVIDIA_DRIVER_CAPABILITIES";

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    /// The `docker run` command, quoted for a POSIX shell
    Command,
    /// A Compose file with one service
    Compose,
    /// A Nomad job with one task
    Nomad,
    /// A pod with one container
    Kubernetes,
}

/// `shim_image` is where a pod copies the shim from, if it is not mounted.
pub fn render(format: Format, run: &Run, shim_image: Option<&str>) -> Result<String, Error> {
    let (target, text) = match format {
        Format::Command => return Ok(command(run)),
        Format::Compose => ("Compose", compose::render(&Container::read(run)?)),
        Format::Nomad => ("Nomad", nomad::render(&Container::read(run)?)),
        Format::Kubernetes => {
            ("Kubernetes", kubernetes::render(&Container::read(run)?, shim_image))
        }
    };
    text.map_err(|(flag, remedy)| Error::Untranslatable { flag: flag.clone(), target, remedy })
}

fn command(run: &Run) -> String {
    let quote = |words: &Vec<String>| {
        shlex::Quoter::new().allow_nul(true).join(words.iter().map(String::as_str))
    };
    let lines: Vec<_> = run.lines().iter().flat_map(quote).collect();
    format!("docker {} \\\n  {}\n", run.verb(), lines.join(" \\\n  "))
}

/// Writes a plain setting. `keys` gives the path for each option that the output format knows.
fn put(root: &mut Value, keys: &str, flag: &Flag, plain: &Plain) -> Result<(), Refusal> {
    let place = at(root, &look_up(keys, &flag.name).ok_or(BY_HAND)?.replace('-', "_"));
    match *plain {
        Plain::Single(ref value) => *place = value.clone(),
        Plain::ListItem(item) => push(place, item),
        Plain::MapEntry(key, value) => place[key] = value.into(),
    }
    Ok(())
}

/// Returns the value at a path such as `logging.0.type`, and creates it if need be. `0` is the only
/// item of a list.
fn at<'a>(root: &'a mut Value, path: &str) -> &'a mut Value {
    path.split('.').fold(root, |place, step| {
        if step == "0" && place.is_null() {
            *place = json!([null]);
        }
        if step == "0" { &mut place[0] } else { &mut place[step] }
    })
}

/// A mount's long form, in which Compose and Nomad differ by three keys.
fn mount(mount: &Mount, [read_only, propagation, size]: [&str; 3]) -> Result<Value, Refusal> {
    let Mount { kind, target, source, .. } = mount;
    let mut entry = json!({ "type": kind, "target": target, read_only: mount.read_only });
    source.iter().for_each(|source| entry["source"] = json!(source));
    mount.propagation.iter().for_each(|mode| *at(&mut entry, propagation) = json!(mode));
    mount.size.iter().for_each(|bytes| *at(&mut entry, size) = json!(bytes));
    if mount.has_other_options { Err(BY_HAND) } else { Ok(entry) }
}

/// Escapes every string in `value`, but no key.
fn escape(value: &mut Value, escaped: fn(&str) -> String) {
    match value {
        Value::String(text) => *text = escaped(text),
        Value::Array(items) => items.iter_mut().for_each(|item| escape(item, escaped)),
        Value::Object(map) => map.values_mut().for_each(|item| escape(item, escaped)),
        _ => {}
    }
}

/// Adds to a list, which need not exist yet.
fn push(list: &mut Value, item: impl Into<Value>) {
    match list {
        Value::Array(items) => items.push(item.into()),
        _ => *list = Value::Array(vec![item.into()]),
    }
}

/// In double quotes and on one line, with the escapes that YAML and HCL share.
fn quoted(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        '\n' => "\\n".into(),
        '\0'..'\x20'
        | '\x7f'..='\u{9f}'
        | '\u{2028}'
        | '\u{2029}'
        | '\u{feff}'
        | '\u{fffe}'
        | '\u{ffff}' => {
            format!("\\u{:04x}", u32::from(c))
        }
        _ => c.into(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

fn is_identifier(key: &str) -> bool {
    key.starts_with(|c: char| c.is_ascii_alphabetic())
        && key.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
}
