//! The socket behind `status`, `health`, `stop` and `exec`.
//!
//! It is abstract, so that it needs no writable file system. That shows it to every container in
//! the network namespace, so each end checks its peer. A connection carries one request and one
//! reply, each a line of JSON.

pub mod address;
mod client;
mod find;
mod peer;
mod server;

use serde::{Deserialize, Serialize};

pub use client::Shim;
pub use find::Target;
pub use peer::Peer;
pub use server::serve;

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    Name,
    Status,
    Health,
    Stop,
    /// Takes the asking process itself into the tenant.
    Adopt,
    /// Like `Adopt`, for any command that a container engine runs in the container.
    Enter,
}

/// `Err` is a refusal, with its reason.
type Reply<T> = Result<T, String>;
