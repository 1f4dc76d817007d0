//! Docker's `daemon.json`. The entry is spliced in, so that every other byte stays.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{Edit, NAME, conflicting_entry, file};
use crate::dockerd::Dockerd;

pub fn edit(file: &Path, old: &str, link: &str) -> Result<Edit, String> {
    let body = old.trim_start_matches('\u{feff}').trim();
    let text = match body {
        "" => format!("{:#}\n", json!({ "runtimes": { NAME: { "path": link } } })),
        body => {
            splice(old, body, &with_member(body, "the file", &["runtimes", NAME, "path"], link)?)
        }
    };
    let parsed = serde_json::from_str::<Value>(text.trim_start_matches('\u{feff}'));
    let parsed = parsed
        .map_err(|why| format!("it would be no valid JSON ({why}); add the runtime by hand"))?;
    if let Some(other) = parsed["runtimes"][NAME]["runtimeType"].as_str() {
        return Err(conflicting_entry(file, other));
    }
    let dockerd = Dockerd::find();
    let conflicts =
        dockerd.option("add-runtime").is_some() && file::is_same(file, &dockerd.config_file());
    let obstacle = "dockerd runs with --add-runtime, and would not start with runtimes in its file \
                    too; move that option's runtimes into the file, or add this one as an option";
    Ok(Edit { text, obstacle: conflicts.then(|| obstacle.into()) })
}

/// The runtime's program in these settings.
pub fn program(text: &str) -> Option<String> {
    let settings: Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).ok()?;
    settings["runtimes"][NAME]["path"].as_str().map(Into::into)
}

/// The text of `object`, with the member at these keys set to `value`.
fn with_member(object: &str, title: &str, keys: &[&str], value: &str) -> Result<String, String> {
    let nested =
        |keys: &[&str]| keys.iter().rev().fold(json!(value), |inner, key| json!({ *key: inner }));
    let Some((key, rest)) = keys.split_first() else {
        let is_same = serde_json::from_str::<String>(object).is_ok_and(|old| old == value);
        return Ok(if is_same { object.into() } else { json!(value).to_string() });
    };
    let members: Option<BTreeMap<String, &RawValue>> = serde_json::from_str(object)
        .map_err(|why| format!("{title} is no JSON object ({why}); mend it first"))?;
    let Some(members) = members.filter(|members| !members.is_empty()) else {
        return Ok(format!("{:#}", nested(keys)));
    };
    if let Some(member) = members.get(*key).map(|raw| raw.get()) {
        return Ok(splice(
            object,
            member,
            &with_member(member, &format!("its `{key}`"), rest, value)?,
        ));
    }
    // The new member comes first, and is indented as the first one was.
    let inside = &object[1..];
    let indent = &inside[..inside.len() - inside.trim_start().len()];
    let member = match indent.contains('\n') {
        true => format!("{:#}", nested(rest)).replace('\n', indent),
        false => nested(rest).to_string(),
    };
    Ok(format!("{{{indent}{}: {member},{inside}", json!(key)))
}

/// Replaces `part`, which must be a slice of `whole`, with `new`.
fn splice(whole: &str, part: &str, new: &str) -> String {
    let start = part.as_ptr().addr() - whole.as_ptr().addr();
    [&whole[..start], new, &whole[start + part.len()..]].concat()
}
