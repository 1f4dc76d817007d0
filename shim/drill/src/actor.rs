//! The drill's CUDA processes. Each takes cues on standard input, answers on standard output, and
//! ends when its input does, so none outlives a drill that is killed.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{process, thread};

use mps_shim_console::exit::{Exit, Failure, Outcome};
use mps_shim_linux::accidents;
use mps_shim_probe::{Context, DeviceMemory, Driver, SpinKernel, Stream};

pub const READY: &str = "ready";
pub const WORKING: &str = "working";
pub const QUEUED_KERNELS: u32 = 40;
/// Kernels between two events. The driver lets a process queue only so many commands.
const BATCH: u32 = 4;
const NEIGHBOUR_KERNEL: Duration = Duration::from_millis(1);
const POLL: Duration = Duration::from_millis(2);
const LAST_WORDS: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Role {
    Neighbour,
    /// Keeps a queue standing from its first cue, and exits on its second.
    Victim,
    ForkingVictim,
    /// Segfaults on its second cue.
    CrashingVictim,
}

struct Worker {
    context: Context,
    stream: Stream,
    kernel: SpinKernel,
    target: DeviceMemory,
}

pub fn act(role: Role, queue: Duration) -> Outcome {
    let cues = listen(queue + LAST_WORDS);
    let worker = Worker::attach()?;
    worker.run_one()?;
    if role == Role::ForkingVictim {
        accidents::fork_idle_child()?;
    }
    say(READY)?;
    match role {
        Role::Neighbour => neighbour(&worker, &cues),
        _ => victim(&worker, &cues, role, queue),
    }
}

fn neighbour(worker: &Worker, cues: &Receiver<()>) -> Outcome {
    loop {
        let cue = cues.recv_timeout(POLL);
        worker.run_one()?;
        match cue {
            Ok(()) => say(WORKING)?,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(Exit::SUCCESS),
        }
    }
}

fn victim(worker: &Worker, cues: &Receiver<()>, role: Role, queue: Duration) -> Outcome {
    if cues.recv().is_err() {
        return Ok(Exit::SUCCESS);
    }
    let mut batches = VecDeque::new();
    let mut announced = false;
    loop {
        while batches.len() < (QUEUED_KERNELS / BATCH) as usize {
            (0..BATCH).try_for_each(|_| worker.launch(queue / QUEUED_KERNELS))?;
            batches.push_back(worker.context.mark_stream(&worker.stream)?);
        }
        let full = batches.len();
        while batches.front().map_or(Ok(false), |batch| batch.is_complete())? {
            batches.pop_front();
        }
        // Only a full queue counts, and launching may have been held up while it ran down.
        if batches.len() < full {
            continue;
        }
        if !std::mem::replace(&mut announced, true) {
            say(WORKING)?;
        }
        match cues.recv_timeout(POLL) {
            Ok(()) if role == Role::CrashingVictim => accidents::segfault()?,
            Ok(()) => process::exit(0),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => {
                worker.context.synchronize()?;
                return Ok(Exit::SUCCESS);
            }
        }
    }
}

/// Once the input ends, the process has `grace` to leave by itself.
fn listen(grace: Duration) -> Receiver<()> {
    let (sender, cues) = mpsc::channel();
    thread::spawn(move || {
        let _ = io::stdin().lines().map_while(Result::ok).try_for_each(|_| sender.send(()));
        drop(sender);
        thread::sleep(grace);
        signal_hook::low_level::exit(1);
    });
    cues
}

fn say(word: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{word}")
}

impl Worker {
    fn attach() -> Result<Self, Failure> {
        let unavailable = |why| Failure::new(Exit::MpsUnavailable, why);
        let driver = Driver::load()?;
        driver.init()?;
        let device = *driver.devices()?.first().ok_or_else(|| unavailable("no GPU is visible"))?;
        // Older drivers cannot tell; the drill also looks for its actors among the server's clients.
        if device.is_under_mps() == Ok(false) {
            return Err(unavailable("the driver runs this process outside MPS"));
        }
        let context = device.open_context()?;
        let (kernel, stream) = (SpinKernel::load(&context)?, context.stream()?);
        Ok(Self { target: DeviceMemory::allocate(&context)?, kernel, stream, context })
    }

    fn launch(&self, length: Duration) -> mps_shim_probe::Result<()> {
        self.kernel.launch(&self.context, &self.stream, &self.target, 0, length)
    }

    fn run_one(&self) -> mps_shim_probe::Result<()> {
        self.launch(NEIGHBOUR_KERNEL)?;
        while !self.context.is_idle(&self.stream)? {
            thread::sleep(NEIGHBOUR_KERNEL);
        }
        Ok(())
    }
}
