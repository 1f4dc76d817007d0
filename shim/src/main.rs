//! The first process of a tenant's container on a GPU shared through CUDA MPS.
#![forbid(unsafe_code)]

mod cli;
mod commands;

use std::process::ExitCode;

use mps_shim_console::exit::Failure;
use mps_shim_linux::inherited;

use crate::cli::Verb;

fn main() -> ExitCode {
    inherited::hold_signals();
    let outcome = cli::parse().and_then(|verb| {
        // These two get theirs from `commands::block_on`, once their handlers are in place.
        if !matches!(verb, Verb::Run(_) | Verb::Daemon(_)) {
            inherited::release_signals(None);
        }
        verb.run()
    });
    outcome.unwrap_or_else(Failure::report).into()
}
