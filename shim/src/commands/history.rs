use mps_shim_console::exit::{Exit, Outcome};
use mps_shim_host::tables;
use mps_shim_protocol::operator::Request;
use mps_shim_serve::operator::Daemon;
use mps_shim_serve::text;

use super::{block_on, print};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Daemon,
}

pub fn run(args: Args) -> Outcome {
    block_on(async {
        print(&match args.json {
            true => text::json(&args.daemon.ask(&Request::History).await?),
            false => tables::history(&args.daemon.ask(&Request::History).await?),
        })?;
        Ok(Exit::SUCCESS)
    })
}
