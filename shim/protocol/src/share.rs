//! A tenant's share of a GPU: what it asks for, and what it gets.

use serde::{Deserialize, Serialize};
use strum::Display;

use crate::Gpu;

/// What a tenant asks for. The default asks for nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Share {
    /// The memory for all of the tenant's processes together, on each of its GPUs.
    pub budget_bytes: Option<u64>,
    pub priority: Priority,
    /// The part of the multiprocessors that each of its processes may use.
    pub share_percent: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Priority {
    High,
    Low,
    #[default]
    #[serde(other)]
    Normal,
}

/// What the daemon grants with an admission. A daemon from before there were shares sends none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Terms {
    /// The tenant's own budget, or the daemon's default.
    pub budget_bytes: Option<u64>,
    /// The server's GPUs, in its order.
    pub gpus: Vec<Gpu>,
    /// The total memory of the largest of those GPUs. `None` if the cards give no figures, so that
    /// nothing can be reserved.
    pub total_bytes: Option<u64>,
    /// The daemon's `--memory-limit`, which binds each process too.
    pub process_limit_bytes: Option<u64>,
    /// Why a tenant of high priority runs on the common server.
    pub why_no_priority: Option<String>,
}

/// What a running tenant really has.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct InForce {
    #[serde(flatten)]
    pub share: Share,
    /// Why the budget is only a cap on each process and not a reservation, if that is so.
    pub why_not_reserved: Option<String>,
    /// Why the tenant did not get the high priority that it asked for.
    pub why_no_priority: Option<String>,
}

/// Formats a size for messages, in MiB.
pub fn mebibytes(bytes: u64) -> String {
    format!("{} MiB", bytes >> 20)
}
