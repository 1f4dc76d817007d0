use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use mps_shim_console::exit::{Outcome, cannot_run};
use mps_shim_serve::socket::Target;

use super::block_on;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// The command takes this process's place, and so its pid, which is what the shim adopts.
pub fn run(args: Args) -> Outcome {
    block_on(async {
        let variables = args.target.find().await?.adopt().await?;
        let program = &args.command[0];
        let error = Command::new(program).args(&args.command[1..]).envs(variables).exec();
        Err(cannot_run(program, &error))
    })
}
