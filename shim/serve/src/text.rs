//! A status as it is printed. Nothing that a workload wrote can act on the terminal or add a line.

use std::time::Duration;

use mps_shim_console::values::{Brief, printable};
use mps_shim_protocol::status::tenant::{Client, Snapshot};
use mps_shim_protocol::status::{Status, daemon};
use serde_json::Value;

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

pub fn readable(status: &Status) -> String {
    page(&match status {
        Status::Tenant(status) => tenant(status),
        Status::Daemon(status) => host(status),
    })
}

pub fn page(lines: &[String]) -> String {
    lines.iter().map(|line| format!("{}\n", line.trim_end())).collect()
}

fn host(host: &daemon::Snapshot) -> Vec<String> {
    let mut lines = sentences([
        ("state", Some(host.state.to_string())),
        ("name", Some(host.name.clone())),
        ("pid", Some(host.pid.to_string())),
        (
            "deadline",
            host.stop.as_ref().map(|it| format!("in {}", seconds(it.deadline_in_seconds))),
        ),
    ]);
    for daemon in &host.daemons {
        let servers = daemon.servers.iter().map(|it| format!("pid {} {}", it.pid, it.state));
        let clients = (daemon.servers.iter().flat_map(|server| &server.clients))
            .map(|it| format!("{} ({})", it.pid, it.command.as_deref().unwrap_or("?")));
        let replacements = (daemon.replacements.iter().filter(|(_, count)| **count > 0))
            .map(|(reason, count)| format!("{count} {reason}"));
        lines.push(String::new());
        lines.extend(sentences([
            ("gpus", listed(daemon.gpus.iter().map(ToString::to_string))),
            ("state", Some(daemon.state.to_string())),
            ("detail", daemon.detail.clone()),
            ("directory", Some(daemon.directory.display().to_string())),
            ("pid", daemon.pid.map(|pid| pid.to_string())),
            ("servers", listed(servers)),
            ("clients", listed(clients)),
            ("faults", Some(daemon.faults.to_string())),
            ("blamed pid", daemon.blamed_pid.map(|pid| pid.to_string())),
            ("evictions", Some(daemon.evictions.to_string())),
            ("replacements", listed(replacements)),
        ]));
    }
    lines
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

fn sentences<const COUNT: usize>(facts: [(&str, Option<String>); COUNT]) -> Vec<String> {
    let line = |(key, value): (_, Option<String>)| Some(format!("{key}: {}", printable(&value?)));
    facts.into_iter().filter_map(line).collect()
}

pub fn table<const COLUMNS: usize>(rows: impl Iterator<Item = [String; COLUMNS]>) -> Vec<String> {
    const WIDEST_PADDING: usize = 100;
    let rows: Vec<_> = rows.map(|row| row.map(|cell| printable(&cell))).collect();
    let widths: [usize; COLUMNS] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).fold(0, usize::max).min(WIDEST_PADDING)
    });
    let pad = |(cell, width): (&String, usize)| format!("{cell:width$}  ");
    rows.iter().map(|row| row.iter().zip(widths).map(pad).collect()).collect()
}

/// Joins the items with commas, or returns `None` if there are none.
pub fn listed(items: impl Iterator<Item = String>) -> Option<String> {
    items.reduce(|list, item| list + ", " + &item)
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
    fn ordinary_text_is_left_alone() {
        assert_eq!(printable("it's \"époque\" 3 訓練"), "it's \"époque\" 3 訓練");
        assert_eq!(printable("\x1b[2J\u{202e}"), "\\u{1b}[2J\\u{202e}");
    }

    proptest! {
        #[test]
        fn a_workloads_text_stays_one_inert_line(text in "[\\x00-\\xff]{0,40}") {
            let with = |text: &str| {
                Status::Tenant(Snapshot { workload_status: Some(text.into()), ..Snapshot::default() })
            };
            let (status, plain) = (with(&text), with("plain"));
            for print in [readable, |status: &Status| json(&json!(status))] {
                let controls = |status| print(status).replace(|it: char| !it.is_control(), "");
                prop_assert_eq!(controls(&status), controls(&plain));
            }
            let status = json!(status);
            prop_assert_eq!(serde_json::from_str::<Value>(&json(&status))?, status);
        }
    }
}
