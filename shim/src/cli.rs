//! The verbs, and how the command line reaches them.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use mps_shim_console::exit::{Exit, Failure, Outcome};
use mps_shim_host::keeper;
use mps_shim_mps::nvml;
use mps_shim_preflight::probe_main;
use mps_shim_protocol::Gpu;

use crate::commands::{
    daemon, docker, doctor, drill, exec, generate, gpu, health, history, ps, run, runtime, status,
    stop, tenant,
};

/// Lets containers share a GPU through CUDA MPS, with safe exits and shares of memory and speed.
///
/// A tenant is a container or command that runs under `mps-shim run`, which is its shim. A client is
/// one of its CUDA processes. The daemon runs MPS on the host, and admits tenants to each GPU.
#[derive(Parser)]
#[command(
    name = "mps-shim",
    version,
    after_help = "`mps-shim -- COMMAND…` is short for `mps-shim run -- COMMAND…`."
)]
pub struct Cli {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
pub enum Verb {
    /// Run a command as a tenant, so that its exit does not hurt others on the GPU
    Run(Box<run::Args>),
    /// Check the MPS set-up of this host or container, and say how to fix it
    Doctor(doctor::Args),
    /// Show the running shim's state and its CUDA clients
    Status(status::Args),
    /// Exit 0 if the running shim is ready, and 1 if not
    Health(health::Args),
    /// Stop the shim that runs here: in a container its tenant, and on a host the daemon
    Stop(stop::Args),
    /// Run a command under the running shim's protection
    Exec(exec::Args),
    /// Run MPS for this host's GPUs, and give each tenant its share
    Daemon(daemon::Args),
    /// On the host: show each GPU's tenants and their clients
    Ps(ps::Args),
    /// On the host: show what happened to a tenant, or the latest faults and exits of all
    History(history::Args),
    /// On the host: cordon, evacuate or reopen a GPU, or replace its MPS server
    Gpu(gpu::Args),
    /// On the host: stop a tenant, isolate it, or end its isolation
    Tenant(tenant::Args),
    /// Run a Docker container under the shim and MPS, with no change to Docker
    Docker(docker::Args),
    /// Add the OCI runtime, which puts any container under the shim and MPS, to an engine
    Runtime(runtime::Args),
    /// Show whether exits are safe on this GPU and driver, with and without the shim
    ///
    /// It needs an idle GPU, and harms nothing. Only `--method fault` faults the GPU, which can
    /// leave it in need of a reset (Xid 109).
    Drill(drill::Args),
    /// Print the man page or shell completions
    Generate(generate::Args),
    #[command(hide = true)]
    Probe(probe_main::Args),
    #[command(hide = true, name = nvml::VERB)]
    ReadCard { uuid: String, denied_nodes: Vec<PathBuf> },
    #[command(hide = true, name = keeper::VERB)]
    KeepMemory { control_pids: Vec<i32> },
}

impl Verb {
    pub fn run(self) -> Outcome {
        match self {
            Self::Run(args) => run::run(*args),
            Self::Doctor(args) => doctor::run(args),
            Self::Status(args) => status::run(args),
            Self::Health(args) => health::run(args),
            Self::Stop(args) => stop::run(args),
            Self::Exec(args) => exec::run(args),
            Self::Daemon(args) => daemon::run(args),
            Self::Ps(args) => ps::run(args),
            Self::History(args) => history::run(args),
            Self::Gpu(args) => gpu::run(args),
            Self::Tenant(args) => tenant::run(args),
            Self::Docker(args) => docker::run(args),
            Self::Runtime(args) => runtime::run(args),
            Self::Drill(args) => drill::run(args),
            Self::Generate(args) => generate::run(args, Cli::command()),
            Self::Probe(args) => probe_main::run(args),
            Self::KeepMemory { control_pids } => keeper::run(&control_pids),
            Self::ReadCard { uuid, denied_nodes } => {
                Ok(nvml::serve(&Gpu(uuid), &denied_nodes).map(|()| Exit::SUCCESS)?)
            }
        }
    }
}

pub fn parse() -> Result<Verb, Failure> {
    if let Some(args) = runtime::from_engine() {
        return Ok(Verb::Runtime(args));
    }
    let command = Cli::command().mut_subcommands(|verb| verb.mut_args(ignore_empty_variable));
    match command.try_get_matches_from(arguments()).and_then(|found| Cli::from_arg_matches(&found))
    {
        Ok(cli) => Ok(cli.verb),
        Err(error) if error.use_stderr() => {
            let text = error.to_string();
            // Docker reserves every status of a health check but 0 and 1.
            let is_health = env::args_os().nth(1).is_some_and(|verb| verb == "health");
            Err(Failure::new(
                if is_health { Exit::NEGATIVE } else { Exit::Shim },
                text.strip_prefix("error: ").unwrap_or(&text),
            ))
        }
        Err(help) => help.exit(),
    }
}

/// The command line, with `run` put in where it begins with `--` or with one of `run`'s options.
fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<_> = env::args_os().collect();
    let first = arguments.get(1).and_then(|first| first.to_str()).unwrap_or_default();
    if first.starts_with("--") && !["--help", "--version"].contains(&first) {
        arguments.insert(1, "run".into());
    }
    arguments
}

/// Compose and Nomad templates give an unset value as an empty variable.
fn ignore_empty_variable(option: clap::Arg) -> clap::Arg {
    match option.get_env().and_then(env::var_os) {
        Some(value) if value.as_encoded_bytes().trim_ascii().is_empty() => option.env(None),
        _ => option,
    }
}
