//! A tenant's metrics. The workload's text is in no label, so it cannot multiply the series.

use mps_shim_policy::Counters;
use mps_shim_protocol::Code;
use mps_shim_protocol::status::tenant::{Client, Snapshot, State};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;

type ByLabel<Metric> = Family<[(&'static str, String); 1], Metric>;

pub struct Metrics<'a> {
    pub status: Snapshot,
    pub counters: &'a Counters,
    pub beat_seconds: &'a Histogram,
}

pub fn beat_histogram() -> Histogram {
    // Not `exponential_buckets`, whose `powf` would have every shim load libm.
    Histogram::new((0..10).map(|step| 50e-6 * f64::from(1 << (2 * step))))
}

impl Metrics<'_> {
    pub fn register(&self, registry: &mut Registry) {
        let registry = registry.sub_registry_with_prefix("mps_shim");
        self.state_metrics(registry);
        self.client_metrics(registry);
        self.totals(registry);
    }

    fn state_metrics(&self, registry: &mut Registry) {
        let identity = [
            ("name", self.status.name.clone().unwrap_or_default()),
            ("version", env!("CARGO_PKG_VERSION").into()),
        ];
        registry.register("tenant", "The tenant's --name and its shim", Info::new(identity));

        let states = ByLabel::<Gauge>::default();
        for state in State::ALL {
            let labels = [("state", state.name().into())];
            states.get_or_create(&labels).set((state == self.status.state).into());
        }
        registry.register("state", "1 for the state that the tenant is in", states);
        let ready = ConstGauge::new(i64::from(self.status.ready().is_ok()));
        registry.register("ready", "1 while /readyz passes", ready);

        let last = self.counters.last_stop.unwrap_or_default().as_secs_f64();
        registry.register(
            "stop_duration_seconds",
            "How long the stop in progress has lasted, or else how long the last one took",
            ConstGauge::new(self.status.stop.as_ref().map_or(last, |stop| stop.elapsed_seconds)),
        );
    }

    fn client_metrics(&self, registry: &mut Registry) {
        let count = |which: fn(&Client) -> bool| {
            ConstGauge::new(self.status.clients.iter().filter(|client| which(client)).count() as i64)
        };
        registry.register("clients", "CUDA processes of the tenant", count(|_| true));
        // Until `cuInit` succeeds, `under_mps` is unknown and there is nothing to protect.
        registry.register(
            "clients_unprotected",
            "Clients with no agent, or under MPS and not in escrow",
            count(|client| {
                !client.has_agent || client.under_mps == Some(true) && !client.in_escrow
            }),
        );
        registry.register(
            "clients_outside_mps",
            "Clients that use a GPU without MPS",
            count(|client| client.under_mps == Some(false)),
        );
        registry.register(
            "beat_duration_seconds",
            "Time from launching a heartbeat kernel to its end",
            self.beat_seconds.clone(),
        );
    }

    fn totals(&self, registry: &mut Registry) {
        // `increase` misses the first fault of a series that was not there at zero before it.
        let fatal = (0..1000).map(Code).filter(|code| code.is_fatal()).map(|code| (code, 0));
        let faults = fatal.chain(self.counters.faults.clone()).map(|(code, n)| (code.0, n));
        registry.register("faults", "GPU faults, by CUDA error code", counters("code", faults));
        registry.register(
            "departures",
            "Clients that have left, by how they left",
            counters("kind", self.counters.departures.clone()),
        );
        registry.register(
            "restarts",
            "Times that the workload was started again after a fault",
            ConstCounter::new(self.status.restarts),
        );
    }
}

fn counters(
    label: &'static str,
    counts: impl IntoIterator<Item = (impl ToString, u64)>,
) -> ByLabel<Counter> {
    let family = ByLabel::<Counter>::default();
    for (value, count) in counts {
        family.get_or_create(&[(label, value.to_string())]).inc_by(count);
    }
    family
}
