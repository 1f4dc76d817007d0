//! Keeps scenarios from harming a real GPU: which may run there, and how their processes are ended.

use std::any::Any;
use std::cell::Cell;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::panic::{self, AssertUnwindSafe};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::{deadline, is_real_gpu, report_skip, tree};

/// In the environment of each process of a harmless scenario. Its value tells one `Gpu` from another.
pub(crate) const MARK: &str = "MPS_TEST_HARMLESS";
/// The most work that a client may have queued when it is killed.
pub(crate) const LONGEST_QUEUE_TO_KILL: Duration = Duration::from_millis(1500);

thread_local! {
    static IS_HARMLESS: Cell<bool> = const { Cell::new(false) };
}

struct Skipped;

/// Lets this scenario run on a real GPU. docs/testing.md lists what it thereby promises.
pub fn harmless() {
    IS_HARMLESS.set(true);
}

pub(crate) fn is_harmless() -> bool {
    IS_HARMLESS.get()
}

pub(crate) fn may_fault() -> bool {
    !is_real_gpu() || env::var("MPS_SHIM_TEST_MAY_FAULT").is_ok_and(|value| value == "1")
}

pub(crate) fn skip_unless_allowed() {
    if !is_harmless() && !may_fault() {
        report_skip("it may fault the GPU, and MPS_SHIM_TEST_MAY_FAULT is not 1");
        panic::resume_unwind(Box::new(Skipped));
    }
}

pub(crate) fn is_skip(payload: &(dyn Any + Send)) -> bool {
    payload.is::<Skipped>()
}

/// What the scenarios' `#[test]` wraps each of them in.
pub fn unless_skipped(scenario: impl FnOnce()) {
    IS_HARMLESS.set(false);
    match panic::catch_unwind(AssertUnwindSafe(scenario)) {
        Err(failure) if !is_skip(&*failure) => panic::resume_unwind(failure),
        _ => {}
    }
}

/// Of a process and those that would die with it, gives the ones that may now be killed.
pub(crate) fn make_safe_to_kill(root: i32, mut doomed: Vec<i32>, mark: &OsStr) -> Vec<i32> {
    // A witness ends by itself, and so does all that a killed drill has started.
    if doomed.iter().any(|&pid| name(pid) == "mps-witness") {
        return Vec::from_iter((name(root) != "mps-witness").then_some(root));
    }
    if doomed.iter().any(|&pid| is_mps(pid)) && !others_have_left(&doomed, mark) {
        eprintln!("process {root} is left running, since its MPS server still has clients");
        return Vec::new();
    }
    doomed.retain(|&pid| tree::is_alive(pid));
    let clients = || doomed.iter().copied().filter(|&pid| !is_mps(pid));
    if clients().any(uses_gpu) {
        for pid in clients() {
            let _ = kill(Pid::from_raw(pid), Signal::SIGSTOP);
        }
        thread::sleep(LONGEST_QUEUE_TO_KILL + Duration::from_millis(100));
    }
    doomed
}

fn others_have_left(doomed: &[i32], mark: &OsStr) -> bool {
    let entry = OsString::from_iter([OsStr::new(MARK), OsStr::new("="), mark]);
    let is_marked = |pid| {
        let variables = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        variables.split(|&byte| byte == 0).any(|variable| variable == entry.as_bytes())
    };
    let is_client = |pid| !doomed.contains(&pid) && is_marked(pid) && !is_mps(pid) && uses_gpu(pid);
    let began = Instant::now();
    while tree::all().any(is_client) {
        if began.elapsed() > deadline() {
            return false;
        }
        thread::sleep(Duration::from_millis(20));
    }
    true
}

pub fn name(pid: i32) -> String {
    fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default().trim_end().into()
}

/// A control daemon or a server.
fn is_mps(pid: i32) -> bool {
    name(pid).starts_with("nvidia-cuda-mps")
}

/// Whether it has a UVM descriptor, its own or another's.
pub fn uses_gpu(pid: i32) -> bool {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    descriptors
        .filter_map(|entry| fs::read_link(entry.path()).ok())
        .any(|target| target.ends_with("dev/nvidia-uvm"))
}
