//! How a running shim or daemon answers: the socket behind `status`, HTTP, and `sd_notify`.
//!
//! It keeps no state of its subject's, and no peer can make it wait.
#![forbid(unsafe_code)]

pub mod connections;
pub mod http;
pub mod notify;
pub mod operator;
pub mod orders;
pub mod socket;
pub mod text;

use mps_shim_protocol::status::Status;

/// What a running shim, a tenant's or the daemon, offers to those who ask. Called on its own thread.
pub trait Subject {
    fn status(&self) -> Status;
    /// `Err` says why not.
    fn live(&self) -> Result<(), String>;
    fn ready(&self) -> Result<(), String>;
    fn metrics(&self, registry: &mut prometheus_client::registry::Registry);
    fn stop(&self);
    /// Takes the process into the tenant, and gives the variables that it must set.
    fn adopt(&self, pid: nix::unistd::Pid) -> Result<Vec<(String, String)>, String>;
    /// For a shell or a probe, which a stop should not wait for. Where it can, it only gives the variables.
    fn enter(&self, pid: nix::unistd::Pid) -> Result<Vec<(String, String)>, String> {
        self.adopt(pid)
    }
}
