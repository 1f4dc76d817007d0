//! `docker run`, with the shim and MPS wired in.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;

use clap::Subcommand;
use mps_shim_console::exit::{Exit, Outcome};
use mps_shim_console::values::choice;
use mps_shim_deploy::print::{self, Format};
use mps_shim_deploy::{Error, Run, Wiring};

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
    #[command(flatten)]
    Short(Start),
    /// Docker's longer spelling of the same
    #[command(subcommand, hide = true)]
    Container(Start),
}

#[derive(Subcommand)]
enum Start {
    /// Takes the arguments of `docker run`
    Run(Arguments),
    /// Takes the arguments of `docker create`
    Create(Arguments),
}

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
struct Arguments {
    /// Docker's options, the image, and its command
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<String>,
}

pub fn run(args: Args) -> Outcome {
    let (Verb::Short(start) | Verb::Container(start)) = args.verb;
    let only_creates = matches!(start, Start::Create(_));
    let (Start::Run(words) | Start::Create(words)) = start;
    let Some(run) = Run::parse(&words.arguments)? else {
        let verb = Run { only_creates, ..Run::default() }.verb();
        return Err(become_docker(&[verb.into(), "--help".into()]).into());
    };
    let mut run = Run { only_creates, ..run };
    block_on(async {
        args.wiring.attach(&mut run, args.print).await?;
        let Some(format) = args.print else { return Err(become_docker(&run.arguments()).into()) };
        let text = print::render(format, &run, args.wiring.shim_image.as_deref())?;
        io::stdout().write_all(text.as_bytes())?;
        Ok(Exit::SUCCESS)
    })
}

/// With no process in between, the terminal, signals and the exit status are Docker's own.
fn become_docker(arguments: &[String]) -> Error {
    Error::NoDocker(Command::new("docker").args(arguments).exec())
}
