use mps_shim_console::exit::{Exit, Outcome};
use mps_shim_serve::socket::Target;
use mps_shim_serve::text;

use super::{block_on, print};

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
        let shim = args.target.find().await?;
        let text = match args.json {
            true => text::json(&shim.whole_status().await?),
            false => text::readable(&shim.status().await?),
        };
        print(&text).map(|_| Exit::SUCCESS)
    })
}
