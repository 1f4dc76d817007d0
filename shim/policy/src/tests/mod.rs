//! The machine, driven by a model of a tenant and judged only by the trace that this leaves.

mod examples;
mod properties;
mod ranks;
mod script;
mod trace;
mod world;

use std::time::Duration;

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}
