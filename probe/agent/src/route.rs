//! Lets the supervisor choose the MPS server and the process's limits, before the driver reads them.
//!
//! A start-up script may have changed the pipe directory since the shim was admitted. The process
//! then waits here, inside `cuInit`, until the supervisor has an admission for the new one.

use std::ffi::OsString;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};
use std::{env, path};

use mps_shim_protocol::{
    Destination, LONGEST_PIPE_DIRECTORY, MEMORY_LIMIT_VARIABLE, OwnLimits, Report,
};

use crate::link;
use crate::state::AGENT;
use crate::sys::{descriptor, environment, signal};

const PIPE_VARIABLE: &str = "CUDA_MPS_PIPE_DIRECTORY";
/// How long to wait for a supervisor that says nothing at all. A supervisor that waits for
/// admission says so, and has its own timeout.
const PATIENCE: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// Enough to tell whether the list hides every GPU.
const VISIBLE_DEVICES_CHARACTERS: usize = 40;
const LAST_WORDS: &[u8] =
    b"mps-shim: killing this process: its supervisor has gone while it waited for admission\n";

/// The report of where this process is headed, if it needs one.
static DESTINATION: OnceLock<Report> = OnceLock::new();
static IS_QUEUED: AtomicBool = AtomicBool::new(false);
/// The supervisor's answer: the pipe directory to use, or `None` to keep the one that is named.
static REDIRECTION: OnceLock<Option<OsString>> = OnceLock::new();
/// The variables that hold the process to its tenant's share.
static LIMITS: OnceLock<Vec<(String, String)>> = OnceLock::new();
/// Set once the process has stopped waiting, with or without an answer. The value is its memory
/// limit at that moment.
static ROUTING_FINISHED: OnceLock<Option<String>> = OnceLock::new();

/// Waits for the supervisor's answer, and sets the pipe variable as that says.
///
/// Even with nothing to ask, it waits until the supervisor knows of this process. Otherwise a stop
/// could kill the process in its handshake with the MPS server, which then takes no more clients.
pub fn choose_pipe_directory() {
    let (began, mut pause, mut asked_on) = (Instant::now(), FIRST_PAUSE, None);
    while REDIRECTION.get().is_none() {
        if AGENT.is_alone.load(SeqCst) {
            if IS_QUEUED.load(SeqCst) {
                descriptor::complain(LAST_WORDS);
                signal::die_of(libc::SIGKILL);
            }
            return;
        }
        if !IS_QUEUED.load(SeqCst) && began.elapsed() > PATIENCE {
            // The supervisor must still learn where this process went, once it listens again.
            destination().map(|it| DESTINATION.set(it));
            return;
        }
        // The workload may close our socket, and each new connection must be asked again.
        let session = link::session();
        if session.is_some() && session != asked_on {
            let Some(destination) = destination() else { return };
            link::send(&Report::OwnLimits(OwnLimits::from(|name| env::var_os(name))));
            asked_on = session.filter(|_| link::send(DESTINATION.get_or_init(|| destination)));
        }
        sleep(pause);
        pause = (began.elapsed() / 8).clamp(FIRST_PAUSE, LONGEST_PAUSE);
    }
    if let Some(Some(directory)) = REDIRECTION.get() {
        environment::set(PIPE_VARIABLE, directory);
    }
    for (name, value) in LIMITS.get().into_iter().flatten() {
        environment::set(name, value.as_ref());
    }
}

/// `None` if there is nothing to ask.
fn destination() -> Option<Report> {
    let value = env::var_os(PIPE_VARIABLE).unwrap_or_default();
    if AGENT.settled_pipe_directory.get() == Some(&value) {
        return None;
    }
    let directory = path::absolute(value).ok().map(OsString::from);
    let visible_devices = env::var_os("CUDA_VISIBLE_DEVICES")
        .map(|list| list.to_string_lossy().chars().take(VISIBLE_DEVICES_CHARACTERS).collect());
    let fits = directory.as_ref().is_none_or(|it| it.len() <= LONGEST_PIPE_DIRECTORY);
    fits.then_some(Report::Destination(Destination { directory, visible_devices }))
}

pub fn note_queued() {
    IS_QUEUED.store(true, SeqCst);
}

pub fn note_limits(variables: Vec<(String, String)>) {
    LIMITS.get_or_init(|| variables);
}

pub fn note_answer(directory: Option<OsString>) {
    REDIRECTION.get_or_init(|| directory);
}

pub fn awaits_admission() -> bool {
    IS_QUEUED.load(SeqCst) && REDIRECTION.get().is_none() && ROUTING_FINISHED.get().is_none()
}

/// Tells a new connection which GPU's daemon is to hear of this client.
pub fn resend_destination() {
    if let Some(destination) = DESTINATION.get() {
        link::send(destination);
    }
}

pub fn finish() {
    ROUTING_FINISHED.get_or_init(|| {
        env::var_os(MEMORY_LIMIT_VARIABLE).map(|it| it.to_string_lossy().into_owned())
    });
}

/// The driver reads the pipe variable at its first call, so the agent must make none before this.
/// Gives the memory limit that the driver will read.
pub fn wait_until_finished() -> Option<String> {
    ROUTING_FINISHED.wait().clone()
}
