//! The first process of a tenant's container on a GPU shared through CUDA MPS.
#![forbid(unsafe_code)]

mod cli;
mod commands;

use std::process::ExitCode;

use mps_shim_console::exit::Failure;

fn main() -> ExitCode {
    cli::parse().and_then(cli::Verb::run).unwrap_or_else(Failure::report).into()
}
