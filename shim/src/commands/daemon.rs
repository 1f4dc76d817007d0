use mps_shim_console::exit::Outcome;
use mps_shim_console::log;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: mps_shim_host::Options,
    #[command(flatten)]
    log: log::Options,
}

pub fn run(args: Args) -> Outcome {
    let _log = log::start(args.log);
    super::block_on(mps_shim_host::serve(args.options))
}
