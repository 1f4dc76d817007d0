//! One control daemon's state at one moment, and the log lines for its changes.

use std::ops::{Deref, DerefMut};
use std::path::PathBuf;

use mps_shim_linux::procfs;
use mps_shim_mps::control::Server;
use mps_shim_protocol::Gpu;
use mps_shim_protocol::status::daemon::{self, Client, ControlDaemon};
use tracing::{info, warn};

use super::watchdog::State;

pub struct Status(pub ControlDaemon);

impl Deref for Status {
    type Target = ControlDaemon;

    fn deref(&self) -> &ControlDaemon {
        &self.0
    }
}

impl DerefMut for Status {
    fn deref_mut(&mut self) -> &mut ControlDaemon {
        &mut self.0
    }
}

impl Status {
    pub fn new(gpus: Vec<Gpu>, directory: PathBuf) -> Self {
        let reasons = [State::Dead, State::Wedged, State::Unattachable];
        let replacements = reasons.map(|why| (why.to_string(), 0)).into();
        Self(ControlDaemon { gpus, directory, replacements, ..ControlDaemon::default() })
    }

    /// The GPU that names the daemon in the log.
    pub fn gpu(&self) -> &str {
        &self.gpus[0].0
    }

    pub fn clients(&self) -> Vec<i32> {
        self.servers.iter().flat_map(|server| &server.clients).map(|client| client.pid).collect()
    }

    pub fn list(&mut self, servers: &[Server]) {
        let describe = |server: &Server| daemon::Server {
            pid: server.pid,
            state: server.state.clone(),
            clients: server
                .clients
                .iter()
                .map(|&pid| Client { pid, command: procfs::name(pid) })
                .collect(),
        };
        self.servers = servers.iter().map(describe).collect();
    }

    pub fn enter(&mut self, state: State, detail: Option<String>) {
        let detail = detail.or_else(|| (state == State::Faulted).then(|| self.holders()));
        if (state, &detail) == (self.state, &self.detail) {
            return;
        }
        (self.state, self.detail) = (state, detail);
        let (gpu, pid, detail, name) = (self.gpu(), self.pid, self.detail.as_deref(), state);
        if state.is_healthy() {
            info!(gpu, pid, detail, "the control daemon is {name}");
        } else {
            warn!(gpu, pid, detail, "the control daemon is {name}");
        }
    }

    pub fn blame(&mut self, pid: i32) {
        self.blamed_pid = Some(pid);
        warn!(
            gpu = self.gpu(),
            blamed_pid = pid,
            command = procfs::name(pid),
            "the GPU faulted, and the server's log names this client; \
             it may be a bystander, if another client died with work in flight"
        );
    }

    fn holders(&self) -> String {
        let describe = |client: &Client| match (client.pid, &client.command) {
            (pid @ 1.., Some(command)) => format!("{pid} ({command})"),
            (pid @ 1.., None) => pid.to_string(),
            _ => "one outside this pid namespace".into(),
        };
        let holders: Vec<_> =
            self.servers.iter().flat_map(|server| &server.clients).map(describe).collect();
        if holders.is_empty() {
            return "the server is in FAULT, and lists no client".into();
        }
        format!("the server stays in FAULT until these clients have ended: {}", holders.join(", "))
    }
}
