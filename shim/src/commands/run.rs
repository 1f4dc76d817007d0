use std::ffi::OsString;

use mps_shim_console::exit::Outcome;
use mps_shim_console::log;
use mps_shim_tenant::settings::Settings;

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    log: log::Options,
    /// The workload and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Outcome {
    let _log = log::start(args.log);
    // Through the log, which keeps its format and cannot block.
    Ok(super::block_on(mps_shim_tenant::run(args.settings, args.command)).unwrap_or_else(
        |failure| {
            if !tracing::enabled!(tracing::Level::ERROR) {
                return failure.report();
            }
            tracing::error!("{}", failure.message);
            failure.exit
        },
    ))
}
