//! Writes a container out for a shell, for Compose or for Nomad.

mod compose;
mod hcl;
mod mount;
mod nomad;
mod nomad_config;
mod yaml;

use clap::ValueEnum;
use serde_json::Value;

use super::flags::Flag;
use super::{Error, Run};

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    /// The `docker run` command, quoted for a POSIX shell
    Command,
    /// A Compose file with one service
    Compose,
    /// A Nomad job with one task
    Nomad,
}

pub fn render(format: Format, run: &Run) -> Result<String, Error> {
    match format {
        Format::Command => Ok(command(run)),
        Format::Compose => compose::render(run),
        Format::Nomad => nomad::render(run),
    }
}

fn command(run: &Run) -> String {
    let quote = |words: &Vec<String>| {
        shlex::Quoter::new().allow_nul(true).join(words.iter().map(String::as_str))
    };
    let lines: Vec<_> = run.lines().iter().flat_map(quote).collect();
    format!("docker run \\\n  {}\n", lines.join(" \\\n  "))
}

/// The name of the service or the job: the container's, or else the image's.
fn title(run: &Run) -> String {
    let image = run.image.split('@').next().and_then(|name| name.rsplit('/').next());
    let name = run.last("name").map(|flag| flag.value.as_str()).filter(|name| !name.is_empty());
    let name = name.or(image.and_then(|name| name.split(':').next())).unwrap_or("tenant");
    name.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c), "-")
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

/// A size as Docker reads it: `512m`, `1.5GB`, `2GiB`, or a number of bytes.
fn bytes(flag: &Flag, size: &str) -> Result<u64, Error> {
    let size = size.to_lowercase();
    let (number, unit) = size.split_at(size.find(char::is_alphabetic).unwrap_or(size.len()));
    let unit = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(unit);
    let power = ["", "k", "m", "g", "t", "p"].iter().position(|known| *known == unit);
    match (number.trim().parse::<f64>(), power) {
        (Ok(number @ 0.0..), Some(power)) => Ok((number * 1024f64.powi(power as i32)) as u64),
        _ => Err(flag.not_like("512m or 2g")),
    }
}

fn untranslatable(flag: &Flag, target: &'static str, remedy: &'static str) -> Error {
    Error::Untranslatable { flag: flag.name.clone(), value: flag.value.clone(), target, remedy }
}

const BY_HAND: &str = "leave it out here, and add what you need to the output by hand";
