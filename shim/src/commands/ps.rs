use std::io::{self, IsTerminal};
use std::time::Duration;

use mps_shim_console::exit::{Exit, Failure, Outcome};
use mps_shim_host::tables;
use mps_shim_protocol::operator::Request;
use mps_shim_serve::operator::Daemon;
use mps_shim_serve::text;

use super::{block_on, print};
use crate::naming::chosen_gpus;

const REDRAW: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Args {
    /// Show only this GPU: an index, a UUID or its beginning, or several with commas
    gpu: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print it again every second, until interrupted
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    daemon: Daemon,
}

pub fn run(args: Args) -> Outcome {
    block_on(async {
        let mut text = page(&args).await?;
        let redraws = args.watch && io::stdout().is_terminal();
        while print(&format!("{}{text}", if redraws { CLEAR_SCREEN } else { "" }))? && args.watch {
            tokio::time::sleep(REDRAW).await;
            // The daemon may be restarting.
            text = page(&args).await.unwrap_or_else(|failure| match args.json {
                true => text::json(&serde_json::json!({ "error": failure.message })),
                false => failure.message + "\n",
            });
        }
        Ok(Exit::SUCCESS)
    })
}

async fn page(args: &Args) -> Result<String, Failure> {
    if args.json && args.gpu.is_none() {
        // As it comes, with any fields that this release does not know.
        return Ok(text::json(&args.daemon.ask(&Request::List).await?));
    }
    let mut listing = args.daemon.list().await?;
    if let Some(names) = &args.gpu {
        listing.gpus = chosen_gpus(listing.gpus, names)?;
    }
    Ok(match args.json {
        true => text::json(&serde_json::to_value(listing)?),
        false => tables::listing(&listing),
    })
}
