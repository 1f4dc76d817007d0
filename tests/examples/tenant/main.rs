//! A scriptable CUDA program, for the simulator and for a real GPU. Its arguments are steps, run
//! in order; tests/README.md lists them and what each prints.

mod cuda;
mod descriptors;
mod gpu_steps;
mod handlers;
mod loops;
mod measures;
mod mishaps;
mod process_steps;
mod ranks;
mod stale_handles;

use std::cell::Cell;
use std::error::Error;
use std::fmt::Arguments;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::str::FromStr;
use std::sync::mpsc::{self, Sender};
use std::{env, thread};

use nix::sys::signal::SigSet;

use crate::gpu_steps::Tenant;

const STEP_FAILED: i32 = 3;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

thread_local! {
    /// Dropped with a background step's first line, which lets the next step begin.
    static STARTING: Cell<Option<Sender<()>>> = const { Cell::new(None) };
}

/// Takes no lock, so that a parked or forked thread cannot block another one's line.
fn say_line(text: Arguments<'_>) {
    if nix::unistd::write(io::stdout(), format!("{text}\n").as_bytes()).is_err() {
        // Whoever started us has gone.
        process::exit(STEP_FAILED);
    }
    STARTING.take();
}

macro_rules! say {
    ($($text:tt)*) => { $crate::say_line(format_args!($($text)*)) };
}
pub(crate) use say;

fn parse<T: FromStr>(text: &str) -> Outcome<T> {
    text.parse().map_err(|_| format!("cannot read {text:?}; see tests/README.md").into())
}

fn rest() -> ! {
    loop {
        thread::park();
    }
}

fn main() {
    let (mut tenant, mut steps) = (Tenant::default(), env::args().skip(1));
    while let Some(step) = steps.next() {
        if step == "exec" {
            let error = Command::new(steps.next().unwrap_or_default()).args(steps).exec();
            fail(&step, &error);
        } else if let Some(step) = step.strip_prefix("thread:") {
            run_in_background(tenant.clone(), step.into(), SigSet::empty());
        } else if let Some(step) = step.strip_prefix("masked:") {
            run_in_background(tenant.clone(), step.into(), SigSet::all());
        } else {
            run(&mut tenant, &step);
        }
    }
}

fn run(tenant: &mut Tenant, step: &str) {
    let (name, value) = step.split_once('=').unwrap_or((step, ""));
    if name == "cue" {
        return ["wait", value].into_iter().for_each(|step| run(tenant, step));
    }
    let known = process_steps::run(name, value);
    let outcome = match known.and_then(|known| Ok(known || mishaps::run(tenant, name, value)?)) {
        Ok(false) => tenant.run(name, value),
        handled => handled.map(drop),
    };
    outcome.unwrap_or_else(|error| fail(step, &*error));
}

fn run_in_background(mut tenant: Tenant, step: String, blocked: SigSet) {
    let (starting, started) = mpsc::channel();
    thread::spawn(move || {
        STARTING.set(Some(starting));
        blocked.thread_block().unwrap_or_else(|error| fail(&step, &error));
        run(&mut tenant, &step);
    });
    let _ = started.recv();
}

fn fail(step: &str, error: &dyn Error) -> ! {
    let _ = io::stdout().write_all(format!("error in {step}: {error}\n").as_bytes());
    process::exit(STEP_FAILED)
}
