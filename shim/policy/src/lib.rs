//! Every decision of the supervisor, as a pure state machine: `(state, event, now) -> actions`.
//!
//! It does no I/O, reads no clock, and knows nothing of the log or of metrics.
#![forbid(unsafe_code)]

mod agentless;
mod client;
mod clients;
mod event;
mod findings;
mod freezer;
mod hold;
mod machine;
mod rules;
mod snapshot;
mod stopping;
#[cfg(test)]
mod tests;
mod timeline;
mod together;
mod tree;
mod turn;
mod workload;

pub use event::{Action, Cause, ClientId, Event, Note};
pub use machine::Machine;
pub use rules::{OnFault, OnUnprotected, Rules};
pub use tree::{Origin, Process, SignalSet, Tree};
pub use turn::Counters;
