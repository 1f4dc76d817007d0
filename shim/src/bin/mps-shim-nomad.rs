//! Nomad's device plugin. It is a binary of its own, so that gRPC stays out of every container.
#![forbid(unsafe_code)]

use std::process::ExitCode;

use clap::Parser;
use mps_shim_console::exit::Failure;

/// A device plugin that lets Nomad schedule GPU memory, in GiB, from `mps-shim daemon`
///
/// Nomad's agent starts it. Link it into the agent's plugin_dir, and add the block
/// `plugin "mps-shim-nomad" {}` to the agent's configuration.
#[derive(Parser)]
#[command(name = "mps-shim-nomad", version)]
struct Arguments {}

fn main() -> ExitCode {
    Arguments::parse();
    mps_shim_nomad::run().unwrap_or_else(Failure::report).into()
}
