//! The OCI runtime, which engines call through a link, and the commands that go with it.

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use clap::Subcommand;
use mps_shim_console::exit::{Exit, Failure, Outcome, cannot_run};
use mps_shim_console::values::choice;
use mps_shim_deploy::runtime::configure::Engine;
use mps_shim_deploy::runtime::{self, PROGRAM};
use mps_shim_serve::socket::Target;

use super::block_on;

/// How long a command that enters a container waits for a shim that is still starting.
const ENTRY_PATIENCE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// Print an engine's settings with the runtime `mps-shim` added
    Configure {
        #[arg(value_parser = choice::<Engine>())]
        engine: Engine,
        /// The engine's file of settings [default: its usual one]
        #[arg(long)]
        file: Option<PathBuf>,
        /// Write them back to that file
        #[arg(long)]
        write: bool,
    },
    /// What the runtime puts before the command of an `exec`
    #[command(hide = true)]
    Enter {
        #[command(flatten)]
        target: Target,
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    #[command(skip)]
    FromEngine(Vec<OsString>),
}

/// If this process was started through the link, its arguments are runc's.
pub fn from_engine() -> Option<Args> {
    let mut arguments = env::args_os();
    Path::new(&arguments.next()?)
        .ends_with(PROGRAM)
        .then(|| Args { verb: Verb::FromEngine(arguments.collect()) })
}

pub fn run(args: Args) -> Outcome {
    match args.verb {
        Verb::FromEngine(arguments) => {
            block_on(async { Err(runtime::run(&arguments).await.into()) })
        }
        Verb::Enter { target, command } => block_on(enter(target, command)),
        Verb::Configure { engine, file, write } => block_on(async {
            let file = file.unwrap_or_else(|| engine.usual_file());
            match write {
                true => engine.write(&file).await?,
                false => io::stdout().write_all(engine.merged(&file).await?.as_bytes())?,
            }
            Ok(Exit::SUCCESS)
        }),
    }
}

/// Like `exec`, but a refusal is no failure: a probe or a shell must run in a stopping container too.
async fn enter(target: Target, command: Vec<OsString>) -> Outcome {
    let start = Instant::now();
    let variables = loop {
        let mut is_ready = false;
        let adopted = async {
            let shim = target.find().await?;
            is_ready = shim.why_not_ready().await?.is_none();
            Ok::<_, Failure>(shim.enter().await?)
        };
        match adopted.await {
            Ok(variables) => break variables,
            Err(Failure { exit, message }) if is_ready || start.elapsed() > ENTRY_PATIENCE => {
                Failure::new(
                    exit,
                    format!("this command runs without the shim's agent: {message}"),
                )
                .report();
                break Vec::new();
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    };
    let error = Command::new(&command[0]).args(&command[1..]).envs(variables).exec();
    Err(cannot_run(&command[0], &error))
}
