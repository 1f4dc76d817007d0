//! The supervisor: the first process of a tenant, which carries out what the policy decides.
//!
//! It never loads CUDA, and never waits without a deadline.
#![forbid(unsafe_code)]

mod agents;
mod entry;
mod gpu_opens;
mod identity;
mod inits;
mod input;
mod link;
mod messages;
mod metrics;
pub mod notify;
mod processes;
mod reap;
mod registration;
mod routes;
pub mod settings;
mod setup;
mod signals;
mod sockets;
mod spawn;
mod supervisor;
mod table;
mod tenant;
mod waits;

pub use setup::run;
