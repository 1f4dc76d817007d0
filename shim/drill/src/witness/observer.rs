//! The CUDA process that owns the memory to which victims write the GPU's clock.

use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{env, thread};

use mps_shim_console::exit::{Exit, Failure, Outcome};
use mps_shim_mps::control::point_at;
use mps_shim_probe::DeviceMemory;
use nix::sys::prctl;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::protocol::{Answer, now};
use crate::worker::Worker;
use crate::{LONGEST_QUEUE, PATIENCE};

/// A word of memory for each live victim. There are more words than a server has client slots.
pub const VICTIMS_WORDS: std::ops::Range<usize> = 1..128;
const CLOCK_WORD: usize = 0;
const CLOCK_SAMPLES: usize = 8;
const LEAVE: &str = "leave";

/// The last time that a kernel wrote to a word.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Stamp {
    /// On the host's clock. Late by the time that a kernel's end takes to show, and never early.
    pub time: f64,
    /// On the GPU's own clock, so that a GPU that runs nothing at all does not seem to have finished.
    pub age: f64,
}

/// Writes the memory's handle, and then a [`Stamp`] for each word whose number it reads.
pub fn run() -> Outcome {
    prctl::set_name(c"mps-observer")?;
    let worker = Worker::attach(DeviceMemory::allocate).inspect_err(refuse)?;
    if !matches!(answer(&worker).inspect_err(refuse), Ok(true)) {
        // Victims may still be at work on this memory. They stop when the witness is lost.
        thread::sleep(LONGEST_QUEUE + Duration::from_secs(2));
    }
    Ok(Exit::SUCCESS)
}

/// Whether the witness has said that no victim is left.
fn answer(worker: &Worker) -> Result<bool, Failure> {
    let handle = worker.memory.export(&worker.context)?;
    // New memory holds anything, which could pass for a time in the future.
    VICTIMS_WORDS.into_iter().try_for_each(|word| worker.launch(word, Duration::ZERO))?;
    read_stamp(worker, CLOCK_WORD)?;
    say(&Ok(&handle.0[..]))?;
    for line in io::stdin().lines() {
        match line?.as_str() {
            LEAVE => return Ok(true),
            word => say(&Ok(read_stamp(worker, word.parse()?)?))?,
        }
    }
    Ok(false)
}

/// Reads a word's stamp, and converts it to the host's clock. The two clocks drift, so they are
/// compared anew each time, and the quickest sample is the most accurate.
fn read_stamp(worker: &Worker, word: usize) -> mps_shim_probe::Result<Stamp> {
    let read = |word| worker.memory.read(&worker.context, word);
    let mut samples = [(0.0, 0); CLOCK_SAMPLES];
    for sample in &mut samples {
        worker.launch(CLOCK_WORD, Duration::ZERO)?;
        worker.context.synchronize()?;
        *sample = (now(), read(CLOCK_WORD)?);
    }
    let stamp = read(word)?;
    // Nanoseconds since 1970 are too many for a float, so subtract first.
    let age_at = |clock: u64| clock.wrapping_sub(stamp).cast_signed() as f64 / 1e9;
    let times = samples.iter().map(|&(host, clock)| host - age_at(clock));
    Ok(Stamp { time: times.fold(f64::MAX, f64::min), age: age_at(samples[CLOCK_SAMPLES - 1].1) })
}

fn refuse(failure: &Failure) {
    let _ = say(&Answer::<()>::Err(failure.message.clone()));
}

fn say(answer: &Answer<impl Serialize>) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string(answer)?)
}

/// The witness's handle on the observer process. After one failure it must not be asked again.
pub struct Observer {
    child: Child,
    answers: Receiver<String>,
    pub memory: Vec<u8>,
}

impl Observer {
    /// With no pipe directory, the observer uses the one that this process's variables lead to.
    pub fn start(pipes: Option<&Path>) -> Answer<Self> {
        let mut observer =
            Self::spawn(pipes).map_err(|error| format!("cannot start the observer: {error}"))?;
        observer.memory = observer.next()?;
        Ok(observer)
    }

    fn spawn(pipes: Option<&Path>) -> io::Result<Self> {
        let mut command = tokio::process::Command::new(env::current_exe()?);
        if let Some(pipes) = pipes {
            point_at(&mut command, pipes);
        }
        command.args(["drill", "--role=observer"]).process_group(0);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).as_std_mut().spawn()?;
        let output = BufReader::new(child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
        let (sender, answers) = mpsc::channel();
        let forward =
            move || output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line));
        thread::Builder::new().spawn(forward)?;
        Ok(Self { child, answers, memory: Vec::new() })
    }

    pub fn read_stamp(&mut self, word: usize) -> Answer<Stamp> {
        self.tell(word);
        self.next()
    }

    pub fn dismiss(mut self) {
        self.tell(LEAVE);
        // Its output ends when it has gone.
        let _ = self.answers.recv_timeout(PATIENCE);
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }

    /// A failure shows as a missing answer.
    fn tell(&mut self, line: impl std::fmt::Display) {
        let _ = self.child.stdin.as_mut().map(|input| writeln!(input, "{line}"));
    }

    fn next<T: DeserializeOwned>(&mut self) -> Answer<T> {
        let line =
            self.answers.recv_timeout(PATIENCE).map_err(|_| "the observer did not answer")?;
        let answer = serde_json::from_str(&line).unwrap_or(Err(line));
        answer.map_err(|reason| format!("the observer failed: {reason}"))
    }
}
