//! The drill's witness, for scenarios: departures that are timed, and can do no harm.

use std::cell::OnceCell;
use std::fmt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use serde_json::Value;

use crate::safety::{LONGEST_QUEUE_TO_KILL, may_fault};
use crate::{Gpu, Process, Signal, Spawn, in_pid_namespace, kernel_log, signal};

/// It outlives the harness for as long as it holds anything.
pub struct Witness {
    process: Process,
    directory: PathBuf,
    victims: AtomicUsize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    /// SIGTERM to the outermost process.
    Stop,
    /// SIGKILL to the victim itself.
    Kill,
    /// The command runs in a pid namespace, whose first process gets SIGKILL.
    Container,
    ContainerFork,
    Segfault,
    Abort,
    Exit,
    ExitAtOnce,
}

impl Way {
    pub const ALL: [Self; 8] = [
        Self::Stop,
        Self::Kill,
        Self::Container,
        Self::ContainerFork,
        Self::Segfault,
        Self::Abort,
        Self::Exit,
        Self::ExitAtOnce,
    ];

    pub fn is_contained(self) -> bool {
        matches!(self, Self::Container | Self::ContainerFork)
    }
}

/// So many kernels, of so many milliseconds each.
#[derive(Clone, Copy)]
pub struct Queue(pub u64, pub u64);

/// Dropped before its end, it waits for its work and leaves.
pub struct Victim<'a> {
    pub process: Process,
    pub way: Way,
    witness: &'a Witness,
    name: String,
    queue: Duration,
    /// Its pid, whether it has an agent, and the process that its way signals.
    ready: OnceCell<(i32, bool, i32)>,
    struck: OnceCell<f64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Departure {
    pub way: Way,
    /// Of the outermost process.
    pub status: i32,
    /// From the blow to the end of the work. If this is not positive, the trial shows nothing.
    pub work_ms: f64,
    /// From the end of the work until its memory would have gone.
    pub margin_ms: f64,
}

impl Departure {
    pub fn is_exposed(&self) -> bool {
        self.margin_ms < 0.0
    }
}

impl fmt::Display for Departure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { way, status, work_ms, margin_ms } = self;
        write!(out, "{way:?}: status {status}, work ran {work_ms:.0} ms, margin {margin_ms:+.0} ms")
    }
}

impl Gpu {
    /// A witness at this GPU's own control daemon.
    pub fn witness(&self) -> Witness {
        Witness::start(self.shim(""))
    }
}

impl Witness {
    /// `shim` is `mps-shim` with no arguments. The observer attaches wherever its variables lead,
    /// when the first victim comes.
    #[track_caller]
    pub fn start(mut shim: Command) -> Self {
        let process = shim.args(["drill", "--role=witness"]).start().leaving_at_end_of_input();
        let ready = event(&process, r#""event":"ready""#);
        let directory = ready["directory"].as_str().expect("a directory").into();
        Self { process, directory, victims: AtomicUsize::new(0) }
    }

    /// Where any CUDA program can ask to be held, as `tests/workloads/rounds.py` does.
    pub fn socket(&self) -> PathBuf {
        self.directory.join("witness")
    }

    pub fn has_held(&self, pid: i32) -> bool {
        self.process.has_said(|line| line.ends_with(&format!(r#""pid":{pid}}}"#)))
    }

    /// `command` makes the command from the words that follow `mps-shim`. For a bare victim it is
    /// `|words| gpu.shim(words)`, and else like `|words| gpu.shim(&format!("run -- mps-shim {words}"))`.
    pub fn victim(
        &self,
        way: Way,
        queue: Queue,
        command: impl FnOnce(&str) -> Command,
    ) -> Victim<'_> {
        let (name, Queue(kernels, kernel_ms)) =
            (self.victims.fetch_add(1, SeqCst).to_string(), queue);
        let queue_ms = kernels * kernel_ms;
        let mut command = command(&format!(
            "drill --role=victim --witness={} --name={name} --queue={queue_ms}ms --kernel={kernel_ms}ms{}",
            self.directory.display(),
            if way == Way::ContainerFork { " --fork" } else { "" }
        ));
        let process =
            if way.is_contained() { in_pid_namespace(&command).start() } else { command.start() };
        Victim {
            process: process.leaving_at_end_of_input(),
            way,
            witness: self,
            name,
            queue: Duration::from_millis(queue_ms),
            ready: OnceCell::new(),
            struck: OnceCell::new(),
        }
    }
}

impl Victim<'_> {
    /// Waits until it is attached, held and idle.
    #[track_caller]
    pub fn pid(&self) -> i32 {
        self.ready().0
    }

    #[track_caller]
    fn ready(&self) -> (i32, bool, i32) {
        *self.ready.get_or_init(|| {
            let has_agent = self.process.expect_stdout("ready").contains("agent");
            let held = event(&self.witness.process, &format!(r#""name":"{}","pid""#, self.name));
            let pid = held["pid"].as_i64().expect("a pid") as i32;
            let target = match self.way {
                Way::Container | Way::ContainerFork => self.process.child(),
                Way::Stop => self.process.pid(),
                _ => pid,
            };
            (pid, has_agent, target)
        })
    }

    /// Returns once its queue is full, as it then stays.
    #[track_caller]
    pub fn work(&self) {
        self.ready();
        kernel_log::assert_no_alarm();
        self.process.send("work");
        self.process.expect_stdout("working");
    }

    #[track_caller]
    pub fn strike(&self) {
        let (_, has_agent, target) = self.ready();
        let is_drained = has_agent && matches!(self.way, Way::Stop | Way::Exit);
        assert!(
            self.queue <= LONGEST_QUEUE_TO_KILL || is_drained || may_fault(),
            "a kill with so much queued is not safe on a real GPU"
        );
        assert!(self.witness.process.is_running(), "the witness has gone");
        kernel_log::assert_no_alarm();
        let now = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("a monotonic clock");
        self.struck.get_or_init(|| Duration::from(now).as_secs_f64());
        match self.way {
            Way::Stop => signal(target, Signal::SIGTERM),
            Way::Kill | Way::Container | Way::ContainerFork => signal(target, Signal::SIGKILL),
            Way::Segfault => self.process.send("segfault"),
            Way::Abort => self.process.send("abort"),
            Way::Exit => self.process.send("exit"),
            Way::ExitAtOnce => self.process.send("exit-at-once"),
        }
    }

    /// Waits until it has gone and its decoy has been released, and then reads the kernel log.
    #[track_caller]
    pub fn departure(&self) -> Departure {
        departures(std::slice::from_ref(self))[0]
    }

    #[track_caller]
    fn judge(&self) -> Departure {
        let struck = self.struck.get().expect("the victim has been struck");
        let seen = event(&self.witness.process, &format!(r#""name":"{}","#, self.name));
        let time = |field| seen[field].as_f64().unwrap_or_else(|| panic!("no {field} in {seen}"));
        Departure {
            way: self.way,
            status: self.process.wait(),
            work_ms: (time("work_ended") - struck) * 1e3,
            margin_ms: (time("released") - time("work_ended")) * 1e3,
        }
    }
}

/// For victims that were struck together.
#[track_caller]
pub fn departures(victims: &[Victim<'_>]) -> Vec<Departure> {
    let departures = victims.iter().map(Victim::judge).collect();
    kernel_log::check();
    departures
}

#[track_caller]
fn event(witness: &Process, text: &str) -> Value {
    serde_json::from_str(&witness.expect_stdout(text)).expect("the witness writes JSON")
}
