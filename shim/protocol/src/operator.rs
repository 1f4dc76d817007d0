//! What `ps`, `history`, `gpu` and `tenant` ask of the host's daemon: a line of JSON each way.

use serde::{Deserialize, Serialize};

/// The daemon's stream socket, beside the pipe directories and so outside what a tenant mounts.
pub const SOCKET: &str = "operator";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Answered with a [`Listing`](crate::status::host::Listing).
    List,
    /// Answered with a [`History`](crate::status::host::History).
    History,
    /// Answered with `null` once it is stored. Its effects may take longer.
    Order(Order),
}

/// A GPU is given by its whole UUID, and a tenant by its name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    Cordon(String),
    Uncordon(String),
    Evacuate(String),
    Replace(String),
    Isolate(String),
    Release(String),
}

/// `Err` is a refusal, with its reason.
pub type Reply<T> = Result<T, String>;
