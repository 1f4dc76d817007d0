//! Stands in for NVIDIA's programs, by the name under which it is run.

mod commands;
mod control;
mod daemon;
mod dialect;
mod log;
mod protocol3;
mod server;
mod server_process;
mod smi;

use std::env;
use std::path::Path;
use std::process::ExitCode;

fn main() -> ExitCode {
    let words: Vec<String> = env::args().collect();
    let arguments: Vec<&str> = words.iter().skip(1).map(String::as_str).collect();
    let result = match Path::new(&words[0]).file_name().and_then(|name| name.to_str()) {
        Some("nvidia-smi") => smi::main(&arguments),
        Some(server::PROGRAM) => server::main(),
        _ => control::main(&arguments),
    };
    result.map_or_else(
        |error| {
            eprintln!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
