//! A child process, watched under deadlines and killed with its descendants when dropped.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use crate::{deadline, eventually, safety, tree};

/// How long to wait for the rest of a dead process's output, which an orphan may hold open.
const LAST_OUTPUT: Duration = Duration::from_secs(2);
const LINES_SHOWN: usize = 150;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stream {
    Out,
    Err,
}

struct Line {
    stream: Stream,
    text: String,
    taken: bool,
}

#[derive(Default)]
struct Seen {
    lines: Vec<Line>,
    closed_streams: u8,
    status: Option<i32>,
}

#[derive(Default)]
struct Watch(Mutex<Seen>, Condvar);

impl Watch {
    fn now(&self) -> MutexGuard<'_, Seen> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut Seen)) {
        change(&mut self.now());
        self.1.notify_all();
    }

    fn when(&self, limit: Duration, is_ready: impl Fn(&Seen) -> bool) -> MutexGuard<'_, Seen> {
        let waited = self.1.wait_timeout_while(self.now(), limit, |seen| !is_ready(seen));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }
}

#[derive(Debug)]
pub struct Finished {
    /// As a shell gives it: 128 + N after signal N.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

pub trait Spawn {
    /// Starts the command in a process group of its own, with its three streams piped.
    fn start(&mut self) -> Process;

    /// Runs the command to its end, with nothing on standard input.
    #[track_caller]
    fn finish(&mut self) -> Finished {
        self.start().finish()
    }
}

impl Spawn for Command {
    #[track_caller]
    fn start(&mut self) -> Process {
        let words = [self.get_program()].into_iter().chain(self.get_args());
        let name = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        self.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = self.spawn().unwrap_or_else(|error| panic!("cannot run {name}: {error}"));
        let watch = Arc::new(Watch::default());
        collect(child.stdout.take().unwrap(), Stream::Out, Arc::clone(&watch));
        collect(child.stderr.take().unwrap(), Stream::Err, Arc::clone(&watch));
        await_status(Pid::from_raw(child.id() as i32), Arc::clone(&watch));
        let mark = self.get_envs().find_map(|(name, value)| value.filter(|_| name == safety::MARK));
        Process { name, child, watch, mark: mark.map(Into::into), leaves_by_itself: false }
    }
}

fn collect(pipe: impl Read + Send + 'static, stream: Stream, watch: Arc<Watch>) {
    thread::spawn(move || {
        for bytes in BufReader::new(pipe).split(b'\n').map_while(Result::ok) {
            let text = String::from_utf8_lossy(&bytes).into_owned();
            watch.change(|seen| seen.lines.push(Line { stream, text, taken: false }));
        }
        watch.change(|seen| seen.closed_streams += 1);
    });
}

/// Leaves a zombie, so that the pid and the group's id are still ours when the process is dropped.
fn await_status(pid: Pid, watch: Arc<Watch>) {
    thread::spawn(move || {
        let status = match waitid(Id::Pid(pid), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT) {
            Ok(WaitStatus::Exited(_, code)) => code,
            Ok(WaitStatus::Signaled(_, signal, _)) => 128 + signal as i32,
            // nix has no name for a real-time signal.
            _ => -1,
        };
        watch.change(|seen| seen.status = Some(status));
    });
}

pub struct Process {
    name: String,
    child: Child,
    watch: Arc<Watch>,
    /// Given in a harmless scenario.
    mark: Option<OsString>,
    leaves_by_itself: bool,
}

impl Process {
    /// For a process that waits for its work and leaves when its input ends. A drop lets it.
    pub fn leaving_at_end_of_input(mut self) -> Self {
        self.leaves_by_itself = true;
        self
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    /// Waits for the process to have a child: under `unshare`, the namespace's PID 1.
    #[track_caller]
    pub fn child(&self) -> i32 {
        let mut children = Vec::new();
        eventually("the process has a child", || {
            children = tree::children(self.pid());
            !children.is_empty()
        });
        children[0]
    }

    /// Waits for a line that contains `text`, on either stream. Each line is given only once.
    #[track_caller]
    pub fn expect(&self, text: &str) -> String {
        self.expect_on(None, text)
    }

    #[track_caller]
    pub fn expect_stdout(&self, text: &str) -> String {
        self.expect_on(Some(Stream::Out), text)
    }

    #[track_caller]
    pub fn expect_stderr(&self, text: &str) -> String {
        self.expect_on(Some(Stream::Err), text)
    }

    /// Waits for a line with `prefix` and a number, as in `pid 12` or `free=1534`.
    #[track_caller]
    pub fn expect_number(&self, prefix: &str) -> i32 {
        let line = self.expect_stdout(prefix);
        let word = line.split_once(prefix).and_then(|(_, rest)| rest.split_whitespace().next());
        word.and_then(|word| word.parse().ok()).unwrap_or_else(|| panic!("no number in {line:?}"))
    }

    /// Like `expect`, but gives nothing if the output ends or the deadline passes.
    pub fn try_expect(&self, text: &str) -> Option<String> {
        self.take(None, text, deadline())
    }

    /// For a cue that the shim's log may hold too, where it quotes a command line.
    pub fn try_expect_stdout(&self, text: &str) -> Option<String> {
        self.stdout_within(deadline(), text)
    }

    pub fn stdout_within(&self, limit: Duration, text: &str) -> Option<String> {
        self.take(Some(Stream::Out), text, limit)
    }

    /// Looks at the lines so far, without waiting or taking any.
    pub fn has_said(&self, fits: impl Fn(&str) -> bool) -> bool {
        self.watch.now().lines.iter().any(|line| fits(&line.text))
    }

    /// Makes later waits pass over the lines that have come so far.
    pub fn skip_output(&self) {
        self.watch.now().lines.iter_mut().for_each(|line| line.taken = true);
    }

    #[track_caller]
    fn expect_on(&self, stream: Option<Stream>, text: &str) -> String {
        let Some(line) = self.take(stream, text, deadline()) else {
            panic!("no line with {text:?} came from {}", self.name)
        };
        line
    }

    fn take(&self, stream: Option<Stream>, text: &str, limit: Duration) -> Option<String> {
        let fits = |line: &Line| {
            !line.taken && stream.is_none_or(|s| s == line.stream) && line.text.contains(text)
        };
        let is_settled = |seen: &Seen| seen.closed_streams == 2 || seen.lines.iter().any(fits);
        let mut seen = self.watch.when(limit, is_settled);
        let line = seen.lines.iter_mut().find(|line| fits(line))?;
        line.taken = true;
        Some(line.text.clone())
    }

    /// All of it so far, whether waited for or not.
    pub fn stdout(&self) -> String {
        self.output(Stream::Out)
    }

    pub fn stderr(&self) -> String {
        self.output(Stream::Err)
    }

    fn output(&self, stream: Stream) -> String {
        let is_complete = |seen: &Seen| seen.status.is_none() || seen.closed_streams == 2;
        let seen = self.watch.when(LAST_OUTPUT, is_complete);
        let lines = seen.lines.iter().filter(|line| line.stream == stream);
        lines.flat_map(|line| [line.text.as_str(), "\n"]).collect()
    }

    #[track_caller]
    pub fn send(&self, line: &str) {
        let mut input = self.child.stdin.as_ref().expect("standard input is open");
        input.write_all(format!("{line}\n").as_bytes()).expect("the process reads its input");
    }

    pub fn close_input(&mut self) {
        self.child.stdin = None;
    }

    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        tree::signal(self.pid(), signal);
    }

    pub fn is_running(&self) -> bool {
        self.watch.now().status.is_none()
    }

    /// The status as a shell gives it: 128 + N after signal N.
    #[track_caller]
    pub fn wait(&self) -> i32 {
        let Some(status) = self.wait_at_most(deadline()) else {
            panic!("{} did not end", self.name)
        };
        status
    }

    /// For showing that something hangs.
    pub fn wait_at_most(&self, limit: Duration) -> Option<i32> {
        self.watch.when(limit, |seen| seen.status.is_some()).status
    }

    #[track_caller]
    pub fn finish(mut self) -> Finished {
        self.close_input();
        Finished { status: self.wait(), stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if thread::panicking() {
            let seen = self.watch.now();
            eprintln!("---- {} (pid {}, status {:?})", self.name, self.pid(), seen.status);
            for line in &seen.lines[seen.lines.len().saturating_sub(LINES_SHOWN)..] {
                eprintln!("{:?}| {}", line.stream, line.text);
            }
        }
        if self.leaves_by_itself {
            self.close_input();
            self.wait_at_most(deadline());
        }
        let mut doomed = if self.is_running() { tree::descendants(self.pid()) } else { Vec::new() };
        doomed.push(self.pid());
        if let Some(mark) = &self.mark {
            doomed.extend(tree::group(self.pid()));
            doomed = safety::make_safe_to_kill(self.pid(), doomed, mark);
        } else {
            let _ = killpg(Pid::from_raw(self.pid()), Signal::SIGKILL);
        }
        for &pid in &doomed {
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
        let patience = if doomed.contains(&self.pid()) { deadline() } else { Duration::ZERO };
        if self.wait_at_most(patience).is_some() {
            let _ = self.child.wait();
        }
    }
}
