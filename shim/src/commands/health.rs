use std::io::{self, Write};

use mps_shim_console::exit::{Exit, Failure, Outcome};
use mps_shim_console::values::printable;
use mps_shim_serve::socket::Target;

use super::block_on;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
}

/// Every failure is "unhealthy": Docker gives other statuses no meaning.
pub fn run(args: Args) -> Outcome {
    block_on(ask(args.target)).map_err(|failure| Failure { exit: Exit::NEGATIVE, ..failure })
}

async fn ask(target: Target) -> Outcome {
    let (exit, verdict) = match target.find().await?.why_not_ready().await? {
        None => (Exit::SUCCESS, "ready".into()),
        Some(why) => (Exit::NEGATIVE, format!("not ready: {}", printable(&why))),
    };
    let _ = writeln!(io::stdout(), "{verdict}");
    Ok(exit)
}
