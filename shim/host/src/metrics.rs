//! The daemon's metrics, made afresh for each scrape so that no label outlives its tenant.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use mps_shim_protocol::status::daemon::State;
use mps_shim_protocol::status::host::{BlindTo, Card, Culprit};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use strum::IntoEnumIterator;

use crate::machine::{Machine, Time};

/// The most tenant names in one GPU's labels. Beyond that, the tenants with the least memory share
/// the label `(other)`.
const MOST_NAMES: usize = 64;

type Labels = Vec<(&'static str, String)>;

struct Metrics<'a>(&'a mut Registry);

impl Metrics<'_> {
    fn gauge(&mut self, name: &str, help: &str) -> impl Fn(Labels, u64) + use<> {
        let family = Family::<Labels, Gauge>::default();
        self.0.register(name, help, family.clone());
        move |labels, value| _ = family.get_or_create(&labels).inc_by(value as i64)
    }

    /// A gauge that keeps the largest of the values for the same labels, rather than their sum.
    fn peak(&mut self, name: &str, help: &str) -> impl Fn(Labels, u64) + use<> {
        let family = Family::<Labels, Gauge>::default();
        self.0.register(name, help, family.clone());
        move |labels, value| {
            let gauge = family.get_or_create(&labels);
            gauge.set(gauge.get().max(value as i64));
        }
    }

    fn counter(&mut self, name: &str, help: &str) -> impl Fn(Labels, u64) + use<> {
        let family = Family::<Labels, Counter>::default();
        self.0.register(name, help, family.clone());
        move |labels, value| _ = family.get_or_create(&labels).inc_by(value)
    }
}

macro_rules! labels {
    ($($name:ident = $value:expr),*) => { vec![$((stringify!($name), $value.to_string())),*] };
}

pub fn register(machine: &Machine, now: Time, registry: &mut Registry) {
    let metrics = &mut Metrics(registry.sub_registry_with_prefix("mps_shim_daemon"));
    control_daemons(machine, metrics);
    let mut listing = machine.listing(now);
    let lost = listing.gpus.extract_if(.., |card| card.uuid.is_empty()).count();
    let unlisted =
        metrics.gauge("unlisted_gpus", "GPUs that have been lost since before the start");
    unlisted(Vec::new(), lost as u64);
    cards(&listing.gpus, metrics);
    tenants(&listing.gpus, metrics);
    culprits(&listing.culprits, metrics);
}

/// The label is the name without its project, so services of the same name in different Compose
/// projects share a series.
fn culprits(culprits: &[Culprit], metrics: &mut Metrics<'_>) {
    let faults = metrics.counter("tenant_faults", "Faults for which the tenant was blamed");
    let last = metrics.peak("tenant_last_fault_timestamp_seconds", "When it was last blamed");
    let restricted =
        metrics.peak("tenant_restricted", "1 for a tenant that is isolated or refused");
    for culprit in culprits {
        faults(labels!(tenant = culprit.name), culprit.faults_blamed);
        if let (Some(gpu), Some(time)) = (&culprit.last_fault_gpu, culprit.last_fault_unix_seconds)
        {
            last(labels!(gpu = gpu, tenant = culprit.name), time as u64);
        }
        if let Some(how) = culprit.restriction {
            restricted(labels!(tenant = culprit.name, how = how), 1);
        }
    }
}

fn control_daemons(machine: &Machine, metrics: &mut Metrics<'_>) {
    let states = metrics.gauge("state", "1 for the state of the GPU's control daemon");
    let clients = metrics.gauge("clients", "Processes attached to the GPU's MPS servers");
    let faults = metrics.counter("faults", "Faults and deaths of the GPU's MPS servers");
    let evictions = metrics.counter("evictions", "Clients killed for holding the server in FAULT");
    let replacements = metrics.counter("replacements", "Control daemons replaced, by the reason");
    for daemon in machine.control_daemons() {
        for gpu in &daemon.gpus {
            for state in State::iter().filter(|&state| state != State::Unknown) {
                states(labels!(gpu = gpu, state = state), (state == daemon.state).into());
            }
            for (reason, &count) in &daemon.replacements {
                replacements(labels!(gpu = gpu, reason = reason), count);
            }
            clients(
                labels!(gpu = gpu),
                daemon.servers.iter().map(|it| it.clients.len() as u64).sum(),
            );
            faults(labels!(gpu = gpu), daemon.faults);
            evictions(labels!(gpu = gpu), daemon.evictions);
        }
    }
    let departures = metrics.counter("departures", "Clients that have left, by how they did");
    for (gpu, how, count) in machine.departure_counts() {
        departures(labels!(gpu = gpu, how = how), count);
    }
}

fn cards(cards: &[Card], metrics: &mut Metrics<'_>) {
    let mut gauge = |name, help, value: fn(&Card) -> Option<u64>| {
        let set = metrics.gauge(name, help);
        for card in cards {
            value(card).into_iter().for_each(|value| set(labels!(gpu = card.uuid), value));
        }
    };
    gauge("memory_used_bytes", "The GPU's memory that is in use", |it| it.memory_used_bytes);
    gauge("memory_total_bytes", "All of the GPU's memory", |it| it.memory_total_bytes);
    gauge("memory_reserved_bytes", "The sum of the budgets that are reserved", |it| {
        Some(it.memory_reserved_bytes)
    });
    gauge("memory_available_bytes", "The largest budget that would fit", |it| {
        it.memory_available_bytes
    });
    gauge("share_percent", "The sum of the tenants' shares", |it| {
        Some(it.share_percent.round() as u64)
    });
    gauge("waiting_tenants", "Tenants that wait to start", |it| Some(it.waiting.len() as u64));
    gauge("longest_waiting_seconds", "For how long the earliest of them has waited, or 0", |it| {
        Some(it.waiting.iter().map(|tenant| tenant.waited_seconds as u64).max().unwrap_or(0))
    });
    gauge("servers", "Control daemons on the GPU", |it| Some(it.servers.len() as u64));
    gauge("split_seconds", "For how long several servers have had clients, or 0", |it| {
        Some(it.split_seconds.map_or(0, |seconds| (seconds as u64).max(1)))
    });
    gauge("cordoned", "1 for a GPU that is cordoned or evacuated", |it| {
        Some(it.cordon.is_some().into())
    });
    gauge("holds", "Dead clients whose memory is still mapped", |it| Some(it.holds as u64));
    gauge("stuck_clients", "Dead clients that are held because their work may never end", |it| {
        Some(it.stuck.len() as u64)
    });
    gauge("stuck_memory_bytes", "The memory that is held for stuck clients", |it| {
        Some(it.stuck.iter().filter_map(|client| client.memory_bytes).sum())
    });
    gauge("uncovered_clients", "Clients whose descriptors the daemon does not have", |it| {
        let clients = it.tenants.iter().flat_map(|tenant| &tenant.clients);
        Some(clients.filter(|client| !client.covered).count() as u64)
    });
    let blind = metrics.gauge("blind", "1 for what the daemon can't see of the GPU now");
    for card in cards {
        for to in BlindTo::iter().filter(|&to| to != BlindTo::Unknown) {
            blind(
                labels!(gpu = card.uuid, to = to),
                card.blind.iter().any(|it| it.to == to).into(),
            );
        }
    }
}

fn tenants(cards: &[Card], metrics: &mut Metrics<'_>) {
    let clients = metrics.gauge("tenant_clients", "The tenant's CUDA processes");
    let memory = metrics.gauge("tenant_memory_bytes", "The tenant's GPU memory");
    let budgets = metrics.gauge("tenant_budget_bytes", "The tenant's memory budget");
    let waits = Family::<Labels, Gauge<f64, AtomicU64>>::default();
    let help = "The median of how long the tenant's recent heartbeats waited for the GPU";
    metrics.0.register("tenant_wait_seconds", help, waits.clone());
    for card in cards {
        let largest = largest_names(card);
        for tenant in &card.tenants {
            let name =
                if largest.contains(&tenant.name.as_str()) { &tenant.name } else { "(other)" };
            let labels = || labels!(gpu = card.uuid, tenant = name);
            clients(labels(), tenant.clients.len() as u64);
            memory(labels(), tenant.memory_bytes);
            tenant.budget_bytes.into_iter().for_each(|bytes| budgets(labels(), bytes));
            if let Some(seconds) = tenant.wait_seconds {
                let wait =
                    waits.get_or_create(&[labels(), labels!(priority = tenant.priority)].concat());
                wait.set(wait.get().max(seconds));
            }
        }
    }
}

fn largest_names(card: &Card) -> Vec<&str> {
    let mut totals = BTreeMap::<&str, (u64, usize)>::new();
    for tenant in &card.tenants {
        let (bytes, count) = totals.entry(&tenant.name).or_default();
        (*bytes, *count) = (*bytes + tenant.memory_bytes, *count + tenant.clients.len());
    }
    let mut totals: Vec<_> = totals.into_iter().collect();
    totals.sort_by_key(|&(_, total)| std::cmp::Reverse(total));
    totals.into_iter().take(MOST_NAMES).map(|(name, _)| name).collect()
}
