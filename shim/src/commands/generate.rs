//! `generate`: the manual and shell completions, from the same definitions as `--help`.

use std::io::{self, Write};
use std::path::PathBuf;

use clap::Subcommand;
use clap_complete::Shell;
use mps_shim_console::exit::{Exit, Failure, Outcome};
use mps_shim_console::values::choice;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    what: What,
}

#[derive(Subcommand)]
enum What {
    /// Print the man page
    Man {
        /// Write it to this directory instead, together with a page for each command
        directory: Option<PathBuf>,
    },
    /// Print a shell's completions
    Completions {
        #[arg(value_parser = choice::<Shell>())]
        shell: Shell,
    },
}

pub fn run(args: Args, command: clap::Command) -> Outcome {
    let mut command = command.disable_help_subcommand(true);
    let mut text = Vec::new();
    match args.what {
        What::Man { directory: None } => clap_mangen::Man::new(command).render(&mut text)?,
        What::Man { directory: Some(directory) } => clap_mangen::generate_to(command, &directory)
            .map_err(|error| {
            let remedy = "name a directory that exists and is writable";
            Failure::new(Exit::Shim, format!("cannot write to {directory:?}: {error}; {remedy}"))
        })?,
        // Into memory first, because clap_complete panics on a closed pipe.
        What::Completions { shell } => {
            clap_complete::generate(shell, &mut command, "mps-shim", &mut text);
        }
    }
    io::stdout().write_all(&text)?;
    Ok(Exit::SUCCESS)
}
