//! How a running shim or daemon answers: the socket behind `status`, HTTP, and `sd_notify`.
//!
//! It keeps no copy of the shim's or the daemon's state, and no peer can make it wait.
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
    /// `Err` says why the subject is not live.
    fn live(&self) -> Result<(), String>;
    fn ready(&self) -> Result<(), String>;
    fn metrics(&self, registry: &mut prometheus_client::registry::Registry);
    fn stop(&self);
    /// Takes the process into the tenant, and gives the variables that it must set.
    fn adopt(&self, pid: nix::unistd::Pid) -> Result<Vec<(String, String)>, String>;
    /// Like `adopt`, for a shell or a probe that a stop should not wait for. Where possible it only
    /// returns the variables, and does not take the process in.
    fn enter(&self, pid: nix::unistd::Pid) -> Result<Vec<(String, String)>, String> {
        self.adopt(pid)
    }
}
