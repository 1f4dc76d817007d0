//! The neighbours and the victims. Each takes orders on standard input and answers on standard
//! output. When its input ends it waits for its work and leaves, so none needs to be killed.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::path::Path;
use std::str::FromStr;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{env, process, thread};

use mps_shim_console::exit::{Exit, Outcome};
use mps_shim_linux::accidents;
use mps_shim_probe::{DeviceMemory, is_loaded};
use mps_shim_protocol::INJECTION_VARIABLE;
use nix::sys::prctl::set_dumpable;

use crate::witness::Link;
use crate::worker::Worker;
use crate::{Load, PATIENCE};

pub const READY: &str = "ready";
pub const READY_WITH_AGENT: &str = "ready, with an agent";
pub const WORKING: &str = "working";
const POLL: Duration = Duration::from_millis(2);
/// Time for an agent to load its heartbeat kernel. A later load would stop our launches until the
/// queue ran dry.
const AGENTS_START: Duration = Duration::from_millis(40);

#[derive(Clone, Copy, strum::EnumString, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Order {
    /// A neighbour runs a fresh kernel, and a victim fills its queue and keeps it full.
    Work,
    Exit,
    ExitAtOnce,
    Segfault,
    Abort,
    /// Wait for the queued work, and then exit.
    Leave,
}

pub fn neighbour() -> Outcome {
    let (_, orders) = listen(Duration::ZERO);
    let worker = Worker::attach(DeviceMemory::allocate)?;
    worker.run_one(0)?;
    say(READY)?;
    loop {
        let order = orders.recv_timeout(POLL);
        worker.run_one(0)?;
        match order {
            Ok(Order::Work) => say(WORKING)?,
            Err(RecvTimeoutError::Timeout) => {}
            Ok(_) | Err(RecvTimeoutError::Disconnected) => return Ok(Exit::SUCCESS),
        }
    }
}

/// Runs a victim. Given a witness's directory and a name, the victim launches nothing until that
/// witness holds its memory.
pub fn victim(load: Load, forks: bool, witness: Option<(&Path, String)>) -> Outcome {
    let (sender, orders) = listen(load.queue);
    let (worker, word) = match witness {
        None => (Worker::attach(DeviceMemory::allocate)?, 0),
        Some((directory, name)) => {
            let link = Link::open(directory)?;
            let worker = Worker::attach(|context| DeviceMemory::import(context, link.memory))?;
            let word = link.word;
            link.hold(name, load.queue)?;
            worker.run_one(word)?;
            link.check()?;
            link.watch(move || sender.send(Order::Leave).unwrap_or_default())?;
            (worker, word)
        }
    };
    worker.run_one(word)?;
    let has_agent =
        env::var_os(INJECTION_VARIABLE).is_some_and(|path| !path.is_empty() && is_loaded(&path));
    if has_agent {
        thread::sleep(AGENTS_START);
    }
    if forks {
        accidents::fork_idle_child()?;
    }
    say(if has_agent { READY_WITH_AGENT } else { READY })?;
    match orders.recv() {
        Ok(Order::Work) => keep_queue_full(&worker, word, load, &orders),
        _ => Ok(Exit::SUCCESS),
    }
}

fn keep_queue_full(worker: &Worker, word: usize, load: Load, orders: &Receiver<Order>) -> Outcome {
    // An event goes before each kernel. One behind the last might make an exit wait for that kernel.
    let mut yet_to_start = VecDeque::new();
    let mut announced = false;
    loop {
        while yet_to_start.len() < load.kernels() as usize - 1 {
            yet_to_start.push_back(worker.context.mark_stream(&worker.stream)?);
            worker.launch(word, load.kernel)?;
        }
        let full = yet_to_start.len();
        while yet_to_start.front().map_or(Ok(false), |event| event.is_complete())? {
            yet_to_start.pop_front();
        }
        // Only a full queue counts, and launching may have been held up while it ran down.
        if yet_to_start.len() < full {
            continue;
        }
        if !std::mem::replace(&mut announced, true) {
            say(WORKING)?;
        }
        match orders.recv_timeout(POLL.min(load.kernel)) {
            Ok(Order::Exit) => process::exit(0),
            Ok(Order::ExitAtOnce) => signal_hook::low_level::exit(1),
            Ok(Order::Segfault) => accidents::segfault()?,
            Ok(Order::Abort) => set_dumpable(false).map(|()| process::abort())?,
            Ok(Order::Work) | Err(RecvTimeoutError::Timeout) => {}
            Ok(Order::Leave) | Err(RecvTimeoutError::Disconnected) => return Ok(Exit::SUCCESS),
        }
    }
}

/// Reads orders from standard input. Once the input ends, a process that hangs is made to exit, but
/// only long after its work must have finished.
fn listen(queue: Duration) -> (Sender<Order>, Receiver<Order>) {
    let (sender, orders) = mpsc::channel();
    let input = sender.clone();
    thread::spawn(move || {
        let lines = io::stdin().lines().map_while(Result::ok);
        let mut given = lines.map_while(|line| Order::from_str(&line).ok());
        let _ = given.try_for_each(|order| input.send(order));
        let _ = input.send(Order::Leave);
        thread::sleep(queue + PATIENCE / 2);
        signal_hook::low_level::exit(1);
    });
    (sender, orders)
}

fn say(words: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{words}")
}
