//! HCL, as a tree of blocks.

use serde_json::Value;

use super::{is_identifier, quoted};

/// `attributes` is an object, or null for none.
pub fn block(header: &str, attributes: &Value, blocks: &[String]) -> String {
    let attributes = attributes.as_object().into_iter().flatten();
    let width = attributes.clone().map(|(key, _)| key.len()).max().unwrap_or_default();
    let attributes: String =
        attributes.map(|(key, value)| format!("{key:width$} = {}\n", expression(value))).collect();
    let parts = [&attributes].into_iter().chain(blocks).filter(|part| !part.is_empty());
    let body = parts.cloned().collect::<Vec<_>>().join("\n");
    format!("{header} {{\n{}}}\n", indented(&body))
}

/// Escapes the text so that it survives one evaluation as an HCL template.
pub fn literal(text: &str) -> String {
    text.replace("${", "$${").replace("%{", "%%{")
}

fn expression(value: &Value) -> String {
    let string = |text: &str| quoted(&literal(text));
    match value {
        Value::String(text) => string(text),
        Value::Array(items) if items.iter().any(Value::is_object) => {
            let items: String = items.iter().map(|item| expression(item) + ",\n").collect();
            format!("[\n{}]", indented(&items))
        }
        Value::Array(items) => {
            format!("[{}]", items.iter().map(expression).collect::<Vec<_>>().join(", "))
        }
        Value::Object(map) => {
            // A bare `for` would start a loop.
            let key = |key: &str| {
                if is_identifier(key) && key != "for" { key.into() } else { string(key) }
            };
            let entries: String = map
                .iter()
                .map(|(name, value)| format!("{} = {}\n", key(name), expression(value)))
                .collect();
            format!("{{\n{}}}", indented(&entries))
        }
        other => other.to_string(),
    }
}

fn indented(text: &str) -> String {
    text.lines().map(|line| format!("  {line}").trim_end().to_owned() + "\n").collect()
}
