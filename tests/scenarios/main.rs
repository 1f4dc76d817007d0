//! Black-box scenarios, a module for each topic. docs/testing.md says how to run them on a GPU.

// Its `#[test]` takes the place of the usual one.
#[macro_use]
extern crate mps_shim_test_attribute;

mod agent;
mod agentless;
mod attaching;
mod bench_cost;
mod bench_daemon;
mod bench_faults;
mod bench_gate;
mod bench_held_workloads;
mod bench_init;
mod bench_long_queue;
mod bench_pytorch;
mod bench_recovery;
mod bench_workloads;
mod blind_spots;
mod card_reading;
mod compose;
mod daemon;
mod departures;
mod docker;
mod doctor;
mod drill;
mod driver;
mod driver_setup;
mod endurance;
mod engine;
mod faults;
mod frameworks;
mod gate;
mod handover;
mod http;
mod init;
mod kubernetes;
mod last_release;
mod monitoring;
mod negotiation;
mod nomad;
mod notebooks;
mod ordinary;
mod package;
mod ranks;
mod read_only;
mod recipes;
mod runtime;
mod settings;
mod soak;
mod stale_handles;
mod stopping;
mod systemd;
mod terminal;
mod walkthrough;
mod watch;
mod witness;
