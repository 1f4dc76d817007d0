//! Explains a hang or a crash by what can be seen of the daemon from here, often nothing.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use mps_shim_console::values::signal_name;
use mps_shim_linux::procfs;
use mps_shim_mps::greeting::Daemon;
use nix::unistd::{Pid, Uid};

use super::check::Outlook::{MayPass, WrongSettings};
use super::check::{Check, Id};
use super::progress::{Progress, Step};

/// For a probe that hung although the daemon answers.
pub(super) fn explain_hang(seen: &Progress, daemon: Daemon, uid: Uid) -> Check {
    let hung = format!("the probe hung {}", seen.place());
    let other_user = |cause: String| {
        Id::ServerUser.fail(
            MayPass,
            format!("{hung} as uid {uid}, although the daemon answers: {cause}"),
            "run every tenant as the server's uid (--user), or start the daemon as root in \
             multi-user mode (`mps-shim daemon`, or nvidia-cuda-mps-control -M; -m in protocol 3)",
        )
    };
    let is_single_user = !is_seen_multi_user(daemon);
    match (seen.step, server_uid(daemon)) {
        (Step::Start | Step::Load, _) => Id::Driver.fail(
            MayPass,
            hung,
            "check the machine's load, and the file system that holds libcuda.so.1",
        ),
        (Step::Init, Some(server)) if is_single_user && server != uid.as_raw() => {
            other_user(format!("its server belongs to uid {server}"))
        }
        (Step::Init, None) if is_single_user => {
            other_user("its server most likely belongs to another uid, or else is stuck".into())
        }
        _ => Id::ServerState.fail(
            MayPass,
            format!("{hung}, although the daemon answers: the server is stuck or very busy"),
            "look for a tenant whose kernels fill the GPU; if there is none, restart the daemon",
        ),
    }
}

pub(super) fn explain_crash(
    seen: &Progress,
    daemon: Daemon,
    status: ExitStatus,
    last_words: &str,
) -> Check {
    let how = match status.signal() {
        Some(signal) => format!("crashed with {}", signal_name(signal)),
        None => format!("ended with {status}"),
    };
    let mut crashed = format!("the probe {how} {}", seen.place());
    if !last_words.is_empty() {
        crashed += &format!(", after printing {last_words:?}");
    }
    let is_bad_access = matches!(status.signal(), Some(libc::SIGSEGV | libc::SIGBUS));
    let shared = shares_memory_with(daemon);
    if is_bad_access && (Step::Init..=Step::Context).contains(&seen.step) && shared != Some(true) {
        let certainty = if shared.is_some() { "is not" } else { "is most likely not" };
        return Id::SharedMemory.fail(
            WrongSettings,
            format!("{crashed}: this /dev/shm {certainty} the daemon's, which older drivers need"),
            "share the daemon's IPC namespace and /dev/shm (docker run --ipc host)",
        );
    }
    let fix = match status.signal() {
        Some(libc::SIGKILL) => "raise the container's memory limit, if the OOM killer sent that",
        _ => {
            "check the libraries that LD_PRELOAD and CUDA_INJECTION64_PATH name, and the \
              kernel's log"
        }
    };
    Id::Driver.fail(MayPass, crashed, fix)
}

fn is_seen_multi_user(daemon: Daemon) -> bool {
    let words = daemon.pid.and_then(|pid| fs::read_to_string(format!("/proc/{pid}/cmdline")).ok());
    // The last two are those of protocol 3.
    let flags = ["-M", "--multiuser-server", "-multiuser-server", "-m", "--multiuser"];
    words.unwrap_or_default().split('\0').any(|word| flags.contains(&word))
}

/// The uid of the daemon's server. A daemon that is not root can start servers only as itself. For
/// root's, the uid is read from its child process.
fn server_uid(daemon: Daemon) -> Option<u32> {
    if daemon.uid != 0 {
        return Some(daemon.uid);
    }
    let server = procfs::children(Pid::from_raw(daemon.pid?)).pop()?;
    fs::metadata(format!("/proc/{server}")).ok().map(|found| found.uid())
}

fn shares_memory_with(daemon: Daemon) -> Option<bool> {
    let identity = |path: &str| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
    let theirs = identity(&format!("/proc/{}/root/dev/shm", daemon.pid?))?;
    Some(identity("/dev/shm") == Some(theirs))
}
