//! A status as it is printed. Nothing that a workload wrote can act on the terminal or add a line.

use std::time::Duration;

use mps_shim_console::values::Brief;
use mps_shim_protocol::status::tenant::{Client, Snapshot};
use serde::Deserialize;
use serde_json::Value;

/// Spells out control and invisible characters.
pub fn printable(text: &str) -> String {
    text.escape_debug().to_string().replace("\\'", "'").replace("\\\"", "\"")
}

/// JSON leaves DEL and the C1 controls as they are, and some terminals obey them.
pub fn json(status: &Value) -> String {
    let mut json = String::new();
    for character in format!("{status:#}\n").chars() {
        match character {
            '\u{7f}'..='\u{9f}' => json += &format!("\\u{:04x}", u32::from(character)),
            _ => json.push(character),
        }
    }
    json
}

/// A tenant gets a layout of its own. Any other status, such as the daemon's, is an outline.
pub fn readable(status: &Value) -> String {
    let lines = Snapshot::deserialize(status).map_or_else(|_| outline(status), |it| tenant(&it));
    lines.iter().map(|line| format!("{}\n", line.trim_end())).collect()
}

fn tenant(tenant: &Snapshot) -> Vec<String> {
    let command = shlex::try_join(tenant.command.iter().map(String::as_str)).ok();
    let readiness = if tenant.workload_ready { ", has sent READY=1" } else { "" };
    let stop = tenant.stop.as_ref();
    let deadline = stop.map(|stop| {
        let (drain, kill) = (seconds(stop.drain_in_seconds), seconds(stop.deadline_in_seconds));
        format!("drain in {drain}, SIGKILL in {kill}")
    });
    let facts = [
        ("state", Some(tenant.state.name().into())),
        ("name", tenant.name.clone()),
        ("shim", Some(format!("pid {}", tenant.pid))),
        ("command", command),
        ("workload", tenant.workload_pid.map(|pid| format!("pid {pid}{readiness}"))),
        ("says", tenant.workload_status.clone()),
        ("fault", tenant.fault.map(|code| code.to_string())),
        ("stop", stop.map(|it| format!("{}, {} ago", it.reason, seconds(it.elapsed_seconds)))),
        ("deadline", deadline),
        ("restarts", Some(tenant.restarts.to_string())),
        ("clients", Some(tenant.clients.len().to_string())),
    ];
    let facts = facts.into_iter().filter_map(|(key, value)| Some([format!("{key}:"), value?]));
    let mut lines = table(facts);
    if !tenant.clients.is_empty() {
        let head = ["PID", "GPU", "MPS", "ESCROW", "LAST BEAT", "ERROR", "COMMAND"];
        lines.push(String::new());
        lines.extend(table(
            [head.map(Into::into)].into_iter().chain(tenant.clients.iter().map(row)),
        ));
    }
    lines
}

fn row(client: &Client) -> [String; 7] {
    let gpus: Vec<_> = client.gpus.iter().map(ToString::to_string).collect();
    [
        Some(client.pid.to_string()),
        (!gpus.is_empty()).then(|| gpus.join(",")),
        client.under_mps.map(yes_or_no),
        Some(yes_or_no(client.in_escrow)),
        client.last_beat_seconds_ago.map(|ago| format!("{} ago", seconds(ago))),
        client.error.map(|code| code.to_string()),
        Some(client.command.clone()),
    ]
    .map(|cell| cell.unwrap_or_else(|| "-".into()))
}

fn table<const COLUMNS: usize>(rows: impl Iterator<Item = [String; COLUMNS]>) -> Vec<String> {
    const WIDEST_PADDING: usize = 100;
    let rows: Vec<_> = rows.map(|row| row.map(|cell| printable(&cell))).collect();
    let widths: [usize; COLUMNS] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).fold(0, usize::max).min(WIDEST_PADDING)
    });
    let pad = |(cell, width): (&String, usize)| format!("{cell:width$}  ");
    rows.iter().map(|row| row.iter().zip(widths).map(pad).collect()).collect()
}

fn outline(value: &Value) -> Vec<String> {
    let mut lines = Vec::new();
    match value {
        Value::Object(fields) => {
            // Plain facts come before the lists that they introduce.
            let mut fields: Vec<_> = fields.iter().filter(|(_, value)| !value.is_null()).collect();
            fields.sort_by_key(|(_, value)| is_nested(value));
            for (key, value) in fields {
                let key = printable(&key.replace('_', " "));
                if is_nested(value) {
                    lines.push(format!("{key}:"));
                    lines.extend(outline(value).iter().map(|line| format!("  {line}")));
                } else {
                    lines.push(format!("{key}: {}", inline(value)));
                }
            }
        }
        Value::Array(items) => {
            for (index, line) in items.iter().flat_map(|it| outline(it).into_iter().enumerate()) {
                lines.push(format!("{} {line}", if index == 0 { '-' } else { ' ' }));
            }
        }
        _ => lines.push(inline(value)),
    }
    lines
}

fn is_nested(value: &Value) -> bool {
    value.is_object() || value.as_array().is_some_and(|items| items.iter().any(is_nested))
}

fn inline(value: &Value) -> String {
    match value {
        Value::String(text) => printable(text),
        Value::Bool(answer) => yes_or_no(*answer),
        Value::Array(items) if items.is_empty() => "none".into(),
        Value::Array(items) => items.iter().map(inline).collect::<Vec<_>>().join(", "),
        _ => value.to_string(),
    }
}

fn yes_or_no(answer: bool) -> String {
    if answer { "yes" } else { "no" }.into()
}

fn seconds(seconds: f64) -> Brief {
    Brief(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_status_that_is_not_a_tenants_is_an_outline() {
        let status = json!({"gpus": [{"clients": [7, 8], "live": true}], "pid": 1, "stop": null});
        assert_eq!(readable(&status), "pid: 1\ngpus:\n  - clients: 7, 8\n    live: yes\n");
    }

    #[test]
    fn ordinary_text_is_left_alone() {
        assert_eq!(printable("it's \"époque\" 3 訓練"), "it's \"époque\" 3 訓練");
        assert_eq!(printable("\x1b[2J\u{202e}"), "\\u{1b}[2J\\u{202e}");
    }

    proptest! {
        #[test]
        fn a_workloads_text_stays_one_inert_line(text in "[\\x00-\\xff]{0,40}") {
            let with = |text: &str| {
                json!(Snapshot { workload_status: Some(text.into()), ..Snapshot::default() })
            };
            let (status, plain) = (with(&text), with("plain"));
            for print in [readable, json] {
                let controls = |status| print(status).replace(|it: char| !it.is_control(), "");
                prop_assert_eq!(controls(&status), controls(&plain));
            }
            prop_assert_eq!(serde_json::from_str::<Value>(&json(&status))?, status);
        }
    }
}
