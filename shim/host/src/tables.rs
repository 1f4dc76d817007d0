//! `ps` and `history` as they are printed.

use std::iter;
use std::time::{Duration, UNIX_EPOCH};

use mps_shim_console::values::printable;
use mps_shim_protocol::Departure;
use mps_shim_protocol::share::mebibytes as size;
use mps_shim_protocol::status::host::{
    Card, History, Listing, Run, Server, Tenant, qualified, short_id,
};
use mps_shim_serve::text::{listed, page, table};

/// A last column that is left out where no tenant runs under Nomad.
const ALLOCATION: &str = "ALLOCATION";

pub fn listing(listing: &Listing) -> String {
    let mut lines = Vec::new();
    for card in &listing.gpus {
        lines.extend(heading(card).iter().map(|line| printable(line)));
        let head = [
            "TENANT",
            "CONTAINER",
            "CELL",
            "CLIENTS",
            "MEMORY",
            "LIMIT",
            "AGE",
            "COVERED",
            "SHIM",
            "BLAMED",
            "BUDGET",
            "PRIORITY",
            "SHARE",
            "WAIT",
            ALLOCATION,
        ];
        lines.extend(
            headed(head, card.tenants.iter().map(tenant)).iter().map(|row| format!("  {row}")),
        );
        lines.extend(queue(card).iter().chain(&stuck_holds(card)).map(|row| format!("  {row}")));
        lines.push(String::new());
    }
    let culprits = listing.culprits.iter().map(|it| {
        [
            Some(qualified(&it.name, it.project.as_deref())),
            Some(it.faults_blamed.to_string()),
            it.last_fault_unix_seconds.map(time),
            it.restriction.map(|restriction| restriction.to_string()),
        ]
    });
    lines.extend(headed(["CULPRIT", "FAULTS", "LATEST", "RESTRICTION"], culprits));
    lines.pop_if(|line| line.is_empty());
    page(&lines)
}

fn heading(card: &Card) -> Vec<String> {
    let memory = card.memory_used_bytes.zip(card.memory_total_bytes);
    let memory = memory.map(|(used, total)| format!("  {} of {}", size(used), size(total)));
    let first = format!(
        "GPU {}  {}  {}{}",
        card.alias(),
        if card.uuid.is_empty() { "-" } else { &card.uuid },
        card.state,
        memory.unwrap_or_default()
    );
    let split =
        card.split_seconds.map(|it| format!("split for {}: its servers take turns", age(it)));
    let servers = listed(card.servers.iter().map(server)).filter(|_| card.servers.len() > 1);
    let outsiders = listed(card.outsiders.iter().map(|it| format!("{} ({})", it.pid, it.command)));
    let available = card.memory_available_bytes.map(|it| format!(", and {} available", size(it)));
    let has_budgets =
        card.memory_reserved_bytes > 0 || card.waiting.iter().any(|it| it.budget_bytes.is_some());
    let cordon = card.cordon_age_seconds.map(|seconds| {
        let reason = card.cordon_reason.as_ref().map(|reason| format!(": {reason}"));
        format!("cordoned {} ago{}", age(seconds), reason.unwrap_or_default())
    });
    let notes = [
        cordon,
        card.detail.clone(),
        has_budgets.then(|| {
            format!(
                "budgets: {} reserved{}",
                size(card.memory_reserved_bytes),
                available.unwrap_or_default()
            )
        }),
        (card.share_percent > 0.0).then(|| format!("shares: {:.0}% in all", card.share_percent)),
        split,
        servers.map(|list| format!("servers: {list}")),
        outsiders.map(|list| format!("outside these servers: {list}")),
    ];
    iter::once(first).chain(notes.into_iter().flatten().map(|note| format!("  {note}"))).collect()
}

fn queue(card: &Card) -> Vec<String> {
    let rows = card.waiting.iter().map(|it| {
        [qualified(&it.name, it.project.as_deref()), age(it.waited_seconds), it.reason.clone()]
            .map(Some)
    });
    headed(["WAITING", "FOR", "REASON"], rows)
}

fn stuck_holds(card: &Card) -> Vec<String> {
    let rows = card.stuck.iter().map(|it| {
        [
            Some(qualified(&it.tenant, it.project.as_deref())),
            Some(it.pid.to_string()),
            it.memory_bytes.map(size),
            Some(age(it.held_seconds)),
            it.released_in_seconds.map(age),
        ]
    });
    let mut lines = headed(["STUCK", "PID", "MEMORY", "HELD", "AT MOST ANOTHER"], rows);
    if !lines.is_empty() {
        let gpu = card.alias();
        lines.extend([
            "A stuck client's memory comes back when its server has no other client.".into(),
            format!("`mps-shim gpu replace {gpu}` sends newcomers to another server, so that this one empties."),
            format!("`mps-shim gpu evacuate {gpu}` stops its tenants now."),
        ]);
    }
    lines
}

fn server(server: &Server) -> String {
    let cell = server.cell.as_ref().map(|name| format!(" for cell {name}")).unwrap_or_default();
    let role = if server.current { "current" } else { "not current" };
    format!("{}{cell} ({role}, {}, {} attached)", server.id, server.state, server.clients)
}

fn tenant(tenant: &Tenant) -> [Option<String>; 15] {
    let pids = tenant.clients.iter().map(|client| client.pid.to_string());
    let pids = pids.reduce(|all, pid| format!("{all},{pid}"));
    let covered = tenant.clients.iter().all(|client| client.covered);
    [
        Some(qualified(&tenant.name, tenant.project.as_deref())),
        tenant.container.as_deref().map(short_id),
        tenant.cell.clone(),
        pids.clone().or(tenant.waiting.as_ref().map(|_| "waiting".into())),
        pids.as_ref().map(|_| size(tenant.memory_bytes)),
        tenant.memory_limit.clone(),
        Some(age(tenant.age_seconds)),
        pids.map(|_| if covered { "yes" } else { "no" }.into()),
        Some(tenant.shim_version.clone().unwrap_or_else(|| "none".into())),
        Some(tenant.faults_blamed.to_string()),
        tenant.budget_bytes.map(size),
        Some(tenant.priority.to_string()),
        tenant.share_percent.map(|share| format!("{share}%")),
        tenant.wait_seconds.map(|seconds| format!("{:.2} ms", seconds * 1e3)),
        tenant.allocation.clone(),
    ]
}

pub fn history(history: &History) -> String {
    let gpu = |uuid: &str| Some(short_id(uuid));
    let faults = history.faults.iter().map(|it| {
        let culprit = it.culprit.as_ref().map(|name| qualified(name, it.project.as_deref()));
        let culprit = culprit.unwrap_or_else(|| "unknown".into());
        let suspects = listed(it.suspects.iter().cloned()).map(|names| format!(": {names}"));
        let cause = Some(format!("{}{}", it.cause, suspects.unwrap_or_default()));
        let victims = listed(it.victims_with_projects.iter().cloned());
        let victims = victims.or_else(|| listed(it.victims.iter().cloned()));
        [Some(time(it.unix_seconds)), gpu(&it.gpu), it.cell.clone(), Some(culprit), cause, victims]
    });
    let departures = history.departures.iter().map(|it| {
        let (how, covered) =
            (it.how.map_or("unknown", Departure::name), if it.covered { "yes" } else { "no" });
        let [tenant, pid, how, covered] =
            [&qualified(&it.tenant, it.project.as_deref()), &it.pid.to_string(), how, covered]
                .map(|cell| Some(cell.to_owned()));
        [
            Some(time(it.unix_seconds)),
            gpu(&it.gpu),
            tenant,
            pid,
            how,
            covered,
            it.allocation.clone(),
        ]
    });
    let head = ["DEPARTED", "GPU", "TENANT", "PID", "HOW", "COVERED", ALLOCATION];
    let mut lines = headed(head, departures);
    lines.extend(lines.first().map(|_| String::new()));
    lines.extend(headed(["FAULTED", "GPU", "CELL", "CULPRIT", "CAUSE", "VICTIMS"], faults));
    lines.extend(history.faults.is_empty().then(|| "no faults".into()));
    page(&lines)
}

/// A paragraph for each run, for `history NAME`.
pub fn runs(runs: &[Run]) -> String {
    let paragraph = |run: &Run| {
        let (id, gpu) = (short_id(&run.id), short_id(&run.gpu));
        let allocation = run.allocation.as_ref().map(|id| format!(", allocation {id}"));
        let name = qualified(&run.tenant, run.project.as_deref());
        let heading = format!("{name} (id {id}{}) on {gpu}", allocation.unwrap_or_default());

        let waited = match (run.waited_seconds, run.started_unix_seconds) {
            (Some(seconds), _) => age(seconds),
            (None, Some(_)) => "unknown".into(),
            (None, None) => "until now".into(),
        };
        let waits = run.waited_for.iter().enumerate().map(|(position, reason)| match position {
            0 => ("waited", format!("{waited}: {reason}")),
            _ => ("", format!("then {reason}")),
        });
        let budget = run.budget_bytes.map(|bytes| format!(", of a budget of {}", size(bytes)));
        let peak = Some(run.peak_memory_bytes).filter(|&bytes| bytes > 0).map(size);
        let status = run.exit_status.map_or("unknown".into(), |status| status.to_string());
        let rest = [
            ("started", run.started_unix_seconds.map(time)),
            ("peak memory", peak.map(|peak| peak + &budget.unwrap_or_default())),
            (
                "ended",
                run.ended_unix_seconds.map(|it| format!("{}, with status {status}", time(it))),
            ),
            ("ended by", run.ended_by.clone()),
        ];
        let facts = iter::once(("asked", time(run.asked_unix_seconds)))
            .chain(waits)
            .chain(rest.into_iter().filter_map(|(label, text)| Some((label, text?))));
        let facts = facts.map(|(label, text)| format!("  {label:<11}  {text}"));
        iter::once(heading)
            .chain(facts)
            .map(|line| printable(&line))
            .chain([String::new()])
            .collect::<Vec<_>>()
    };
    page(&runs.iter().flat_map(paragraph).collect::<Vec<_>>())
}

/// Nothing if there are no rows.
fn headed<const COLUMNS: usize>(
    mut head: [&str; COLUMNS],
    rows: impl Iterator<Item = [Option<String>; COLUMNS]>,
) -> Vec<String> {
    let (mut rows, last) = (Vec::from_iter(rows), COLUMNS - 1);
    if head[last] == ALLOCATION && rows.iter().all(|row| row[last].is_none()) {
        head[last] = "";
        rows.iter_mut().for_each(|row| row[last] = Some(String::new()));
    }
    let head = (!rows.is_empty()).then(|| head.map(Into::into));
    let rows = rows.into_iter().map(|row| row.map(|cell| cell.unwrap_or_else(|| "-".into())));
    table(head.into_iter().chain(rows))
}

fn age(seconds: f64) -> String {
    match seconds as u64 {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

fn time(unix_seconds: f64) -> String {
    let time = UNIX_EPOCH + Duration::from_secs((unix_seconds as u32).into());
    humantime::format_rfc3339_seconds(time).to_string()
}
