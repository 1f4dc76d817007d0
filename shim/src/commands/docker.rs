//! `docker run`, with the shim and MPS wired in.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;

use clap::Subcommand;
use mps_shim_console::exit::{Exit, Outcome};
use mps_shim_console::values::choice;
use mps_shim_deploy::print::{self, Format};
use mps_shim_deploy::{Error, Image, Run, Wiring};

use crate::commands::block_on;

// These stand before `run`, so they cannot collide with any of Docker's.
#[derive(clap::Args)]
#[command(after_help = "Give the container's shim its settings as variables: \
                        `run -e MPS_SHIM_ON_FAULT=restart …`.")]
pub struct Args {
    #[command(flatten)]
    wiring: Wiring,
    /// Print the container in this form, and do not run it
    #[arg(long, value_name = "FORM", value_parser = choice::<Format>())]
    print: Option<Format>,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// Takes the arguments of `docker run`
    #[command(disable_help_flag = true)]
    Run {
        /// Docker's options, the image, and its command
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
}

pub fn run(args: Args) -> Outcome {
    let Verb::Run { arguments } = args.verb;
    block_on(async {
        let Some(mut run) = Run::parse(&arguments)? else {
            return Err(become_docker(&["run".into(), "--help".into()]).into());
        };
        args.wiring.attach_gpu(&mut run)?;
        let image = Image::of(&run).await?;
        args.wiring.attach_shim(&mut run, &image)?;
        match args.print {
            Some(format) => io::stdout().write_all(print::render(format, &run)?.as_bytes())?,
            None => return Err(become_docker(&run.arguments()).into()),
        }
        Ok(Exit::SUCCESS)
    })
}

/// With no process in between, the terminal, signals and the exit status are Docker's own.
fn become_docker(arguments: &[String]) -> Error {
    Error::NoDocker(Command::new("docker").args(arguments).exec())
}
