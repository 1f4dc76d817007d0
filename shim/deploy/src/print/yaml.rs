//! YAML, with every string in quotes.

use serde_json::Value;

use super::{is_identifier, quoted};

const KEYWORDS: [&str; 9] = ["null", "true", "false", "y", "n", "yes", "no", "on", "off"];

pub fn document(root: &Value) -> String {
    lines(root).join("\n") + "\n"
}

fn lines(value: &Value) -> Vec<String> {
    match value {
        Value::Object(map) if !map.is_empty() => {
            map.iter().flat_map(|(key, value)| entry(key, value)).collect()
        }
        Value::Array(items) if !items.is_empty() => items.iter().flat_map(item).collect(),
        Value::String(text) => vec![quoted(text)],
        other => vec![other.to_string()],
    }
}

fn entry(key: &str, value: &Value) -> Vec<String> {
    let is_plain = is_identifier(key) && !KEYWORDS.contains(&key.to_lowercase().as_str());
    let key = if is_plain { key.into() } else { quoted(key) };
    match lines(value) {
        body if value.is_object() || value.is_array() => [format!("{key}:")]
            .into_iter()
            .chain(body.iter().map(|line| format!("  {line}")))
            .collect(),
        scalar => vec![format!("{key}: {}", scalar.concat())],
    }
}

fn item(value: &Value) -> impl Iterator<Item = String> {
    let lead = ["- "].into_iter().chain(std::iter::repeat("  "));
    lead.zip(lines(value)).map(|(lead, line)| format!("{lead}{line}"))
}
