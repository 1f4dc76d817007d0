//! The part of the supervisor that `status`, `stop`, `exec` and HTTP can reach.

use std::cell::RefCell;
use std::ffi::OsString;
use std::time::Instant;

use mps_shim_linux::User;
use mps_shim_policy::{Event, Machine, Origin};
use mps_shim_protocol::share::InForce;
use mps_shim_protocol::status::Status;
use mps_shim_protocol::status::tenant::{Snapshot, State};
use mps_shim_serve::Subject;
use nix::unistd::{Pid, getpid};
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::input::{Input, Inputs};
use crate::metrics::Metrics;
use crate::processes::Processes;
use crate::routes::Routes;
use crate::spawn::Launcher;
use crate::waits::Waits;

pub struct Tenant {
    pub machine: RefCell<Machine>,
    pub processes: RefCell<Processes>,
    pub inputs: Inputs,
    pub beat_seconds: Histogram,
    pub waits: RefCell<Waits>,
    pub share: RefCell<Option<InForce>>,
    pub name: Option<String>,
    pub user: Option<User>,
    pub waits_for_ready: bool,
    pub command: Vec<String>,
    pub launcher: RefCell<Launcher>,
    pub routes: Routes,
}

impl Tenant {
    fn snapshot(&self) -> Snapshot {
        let mut snapshot = self.machine.borrow().snapshot(Instant::now());
        if self.waits_for_ready && !snapshot.workload_ready && snapshot.state == State::Running {
            snapshot.state = State::Starting;
        }
        Snapshot {
            pid: getpid().as_raw(),
            name: self.name.clone(),
            command: self.command.clone(),
            share: self.share.borrow().clone(),
            ..snapshot
        }
    }
}

impl Subject for Tenant {
    fn status(&self) -> Status {
        Status::Tenant(self.snapshot())
    }

    fn live(&self) -> Result<(), String> {
        self.snapshot().live()
    }

    fn ready(&self) -> Result<(), String> {
        self.snapshot().ready()
    }

    fn metrics(&self, registry: &mut Registry) {
        let (machine, beat_seconds) = (self.machine.borrow(), &self.beat_seconds);
        Metrics { status: self.snapshot(), counters: machine.counters(), beat_seconds }
            .register(registry);
    }

    fn stop(&self) {
        let _ = self.inputs.send(Input::Event(Event::StopCommand));
    }

    fn adopt(&self, pid: Pid) -> Result<Vec<(String, String)>, String> {
        let variables = self.variables()?;
        if self.processes.borrow_mut().adopt(pid, Origin::Exec).is_none() {
            return Err("the shim cannot see this process in /proc; run as the shim's user".into());
        }
        Ok(variables)
    }

    /// PID 1 takes in every client of its container anyway.
    fn enter(&self, pid: Pid) -> Result<Vec<(String, String)>, String> {
        if std::process::id() == 1 { self.variables() } else { self.adopt(pid) }
    }
}

impl Tenant {
    fn variables(&self) -> Result<Vec<(String, String)>, String> {
        if !self.machine.borrow().is_running() {
            return Err("the workload is starting or stopping; try again when it runs".into());
        }
        let text = |value: &OsString| value.to_string_lossy().into_owned();
        let launcher = self.launcher.borrow();
        Ok(launcher.variables.iter().map(|(name, value)| (text(name), text(value))).collect())
    }
}
