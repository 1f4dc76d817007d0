//! The host's daemon: it keeps MPS servers working on each GPU, knows their tenants, and holds the
//! memory of those that die.
//!
//! `machine` decides, and `effects` carries that out. It never loads CUDA, and its own trouble must
//! never become a tenant's.
#![forbid(unsafe_code)]

mod daemon;
mod effects;
pub mod keeper;
mod machine;
mod metrics;
mod options;
pub mod tables;

pub use daemon::serve;
pub use options::Options;
