use std::io::{self, Write};

use mps_shim_console::exit::{Exit, Outcome};
use mps_shim_serve::socket::Target;
use mps_shim_serve::text;

use super::block_on;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

pub fn run(args: Args) -> Outcome {
    block_on(async {
        let status = args.target.find().await?.status().await?;
        let text = if args.json { text::json(&status) } else { text::readable(&status) };
        match io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(Exit::SUCCESS),
        }
    })
}
