//! The host's daemon: it keeps an MPS control daemon working on each GPU.
//!
//! It never loads CUDA, and its own trouble must never become a tenant's.
#![forbid(unsafe_code)]

mod attach;
mod daemon;
mod directory;
mod fleet;
mod monitor;
mod orphans;
mod status;
mod watchdog;

pub use daemon::{Options, serve};
