//! `cargo demo [DRILL OPTIONS]`: the drill, on a real GPU if this machine has one with MPS. It
//! never faults a real one.

use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::{env, io};

use mps_shim_tests::{Daemon, Gpu, is_real_gpu, stage};
use signal_hook::consts::SIGINT;

const LABEL: &str =
    "SIMULATED GPU: these figures come from a simulator, and say nothing of any card.";
const CONTAINERS: &str = "A simulated exit does not wait as a real one does, so the witness cannot \
    judge a killed container.\nThe simulator is faulted on purpose instead.";

fn has_gpu_with_mps() -> bool {
    let output = |program, arguments: &[&str]| Command::new(program).args(arguments).output();
    let gpus = output("nvidia-smi", &["--query-gpu=uuid", "--format=csv,noheader"]);
    gpus.is_ok_and(|gpus| gpus.status.success() && !gpus.stdout.is_empty())
        && output("nvidia-cuda-mps-control", &["-h"]).is_ok()
}

fn main() -> io::Result<ExitCode> {
    let options: Vec<_> = env::args().skip(1).collect();
    let has = |word| options.iter().any(|option| option.to_lowercase().contains(word));
    let is_real = is_real_gpu() || has_gpu_with_mps();
    if is_real && has("fault") {
        eprintln!("cargo demo never faults a real GPU; for that, run mps-shim drill yourself.");
        return Ok(ExitCode::from(125));
    }
    eprintln!("Building mps-shim and the simulator...");
    let shim = stage().shim();
    // Ctrl-C reaches the drill too, which cleans up; the simulator's files must last until then.
    signal_hook::flag::register(SIGINT, Arc::new(AtomicBool::new(false)))?;
    let drill = |mut command: Command, own: &[&str]| {
        let status = command.arg("drill").args(own).args(&options).status()?;
        io::Result::Ok(status.code().map_or(1, |code| code as u8))
    };
    if is_real {
        return drill(Command::new(shim), &[]).map(ExitCode::from);
    }

    eprintln!("This machine has no NVIDIA GPU with MPS.\n{LABEL}\n");
    let simulator = Gpu::setup().daemon(Daemon::NotStarted).start();
    let witness = |ways: &[&str]| drill(simulator.command(&shim), ways);
    let fault = |ways: &[&str]| {
        eprintln!("\n{CONTAINERS}\n");
        drill(simulator.command(&shim), &[&["--method=fault"], ways].concat())
    };
    let status = if has("--method") || has("--help") || has("--way") && !has("container") {
        witness(&[])?
    } else if has("--way") || has("--json") {
        fault(&[])?
    } else {
        match witness(&["--way=stop,kill,segfault,exit"])? {
            0 => fault(&["--way=container,container-fork"])?,
            failure => failure,
        }
    };
    eprintln!("\n{LABEL}");
    Ok(status.into())
}
