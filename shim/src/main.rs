//! The first process of a tenant's container on a GPU shared through CUDA MPS.
#![forbid(unsafe_code)]

mod cli;
mod commands;
mod naming;

use std::process::ExitCode;

use mps_shim_console::exit::Failure;
use mps_shim_linux::inherited;
use nix::sys::signal::SigSet;

use crate::cli::Verb;

fn main() -> ExitCode {
    inherited::hold_signals();
    let outcome = cli::parse().and_then(|verb| {
        match verb {
            // These get theirs once their handlers are in place: see `commands::block_on`.
            Verb::Run(_) | Verb::Daemon(_) => {}
            // A signal that is meant for the daemon must not end a hold.
            Verb::KeepMemory { .. } => {}
            // Its supervisor's mask is no fit one for the driver.
            Verb::Probe(_) => inherited::release_signals(Some(SigSet::empty())),
            _ => inherited::release_signals(None),
        }
        verb.run()
    });
    outcome.unwrap_or_else(Failure::report).into()
}
