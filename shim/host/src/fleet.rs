//! All the control daemons, as `status`, `health`, `stop` and the HTTP routes see them.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Instant;

use mps_shim_protocol::status;
use mps_shim_protocol::status::daemon::{Phase, Snapshot, Stop};
use mps_shim_serve::Subject;
use nix::unistd::Pid;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use strum::IntoEnumIterator;
use tokio::sync::Notify;

use super::monitor::Monitor;
use super::status::Status;
use super::watchdog::State;

type Labelled<Metric> = Family<Vec<(&'static str, String)>, Metric>;

pub struct Fleet {
    name: String,
    daemons: Vec<Rc<RefCell<Status>>>,
    pub stop_asked: Notify,
    pub stop_deadline: Cell<Option<Instant>>,
}

impl Fleet {
    pub fn new(name: String, monitors: &[Monitor]) -> Self {
        let daemons = monitors.iter().map(|monitor| monitor.status.clone()).collect();
        Self { name, daemons, stop_asked: Notify::new(), stop_deadline: Cell::new(None) }
    }
}

impl Subject for Fleet {
    fn status(&self) -> status::Status {
        let stop = self.stop_deadline.get().map(|deadline| Stop {
            deadline_in_seconds: deadline.saturating_duration_since(Instant::now()).as_secs_f64(),
        });
        status::Status::Daemon(Snapshot {
            pid: Pid::this().as_raw(),
            name: self.name.clone(),
            state: if stop.is_some() { Phase::Stopping } else { Phase::Running },
            stop,
            daemons: self.daemons.iter().map(|daemon| daemon.borrow().clone()).collect(),
        })
    }

    /// Restarting this process for one GPU's sake would end the tenants of all the others.
    fn live(&self) -> Result<(), String> {
        Ok(())
    }

    fn ready(&self) -> Result<(), String> {
        if self.stop_deadline.get().is_some() {
            return Err("the daemon is stopping".into());
        }
        let troubles: Vec<_> = (self.daemons.iter().map(|daemon| daemon.borrow()))
            .filter(|daemon| !daemon.state.is_healthy())
            .map(|daemon| format!("the control daemon of {} is {}", daemon.gpu(), daemon.state))
            .collect();
        if troubles.is_empty() { Ok(()) } else { Err(troubles.join("; ")) }
    }

    fn metrics(&self, registry: &mut Registry) {
        let [states, clients]: [Labelled<Gauge>; 2] = Default::default();
        let [faults, evictions, replacements]: [Labelled<Counter>; 3] = Default::default();
        for daemon in self.daemons.iter().map(|daemon| daemon.borrow()) {
            for gpu in daemon.gpus.iter().map(|gpu| vec![("gpu", gpu.0.clone())]) {
                let with = |label, value: String| [&gpu[..], &[(label, value)]].concat();
                for state in State::iter().filter(|&state| state != State::Unknown) {
                    states
                        .get_or_create(&with("state", state.to_string()))
                        .set((state == daemon.state).into());
                }
                for (reason, &count) in &daemon.replacements {
                    replacements.get_or_create(&with("reason", reason.clone())).inc_by(count);
                }
                clients.get_or_create(&gpu).set(daemon.clients().len() as i64);
                faults.get_or_create(&gpu).inc_by(daemon.faults);
                evictions.get_or_create(&gpu).inc_by(daemon.evictions);
            }
        }
        let registry = registry.sub_registry_with_prefix("mps_shim_daemon");
        registry.register("state", "1 for the state of the GPU's control daemon", states);
        registry.register("clients", "Processes attached to the GPU's MPS server", clients);
        registry.register("faults", "Faults of the GPU's MPS server", faults);
        registry.register("evictions", "Clients killed for holding the server in FAULT", evictions);
        registry.register("replacements", "Control daemons replaced, by their state", replacements);
    }

    fn stop(&self) {
        self.stop_asked.notify_one();
    }

    fn adopt(&self, _: Pid) -> Result<Vec<(String, String)>, String> {
        Err("`daemon` has no workload to join; use `mps-shim run`, or name a tenant's shim".into())
    }
}
