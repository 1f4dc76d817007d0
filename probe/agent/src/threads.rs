//! Lists the process's threads, without allocating.

use std::io::Write;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::SeqCst;

use mps_shim_protocol::Obstacle;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use nix::unistd::{gettid, read};

use crate::state::AGENT;
use crate::sys::directory;

/// The driver runs one thread of this name for each context.
const CONTEXT_THREAD: &[u8] = b"cuda-EvtHandlr";

/// The driver's other threads are named with this prefix and a number, apart from the one that runs
/// host callbacks.
const DRIVER_PREFIX: &[u8] = b"cuda0";

pub struct Thread {
    pub id: i32,
    pub is_running: bool,
    /// Grows whenever the thread has run.
    pub switches: u64,
    pub has_context_name: bool,
    pub has_driver_name: bool,
}

pub fn claim_as_ours() {
    let id = gettid().as_raw();
    let _ = AGENT.threads.iter().find(|slot| slot.compare_exchange(0, id, SeqCst, SeqCst).is_ok());
}

/// Visits each live thread but the agent's own.
pub fn for_each(mut visit: impl FnMut(Thread)) -> Result<(), Obstacle> {
    let mut buffer = [0; 16384];
    let mut unreadable = false;
    let listed = directory::for_each_number(c"/proc/self/task", |directory, number| {
        let is_ours = |id| AGENT.threads.iter().any(|ours| ours.load(SeqCst) == id);
        let length = read_status(directory, number, &mut buffer);
        match length.map(|length| parse(&buffer[..length], number)) {
            Ok(Some(thread)) if !is_ours(thread.id) => visit(thread),
            Ok(_) | Err(nix::Error::ENOENT | nix::Error::ESRCH) => {}
            Err(_) => unreadable = true,
        }
    });
    if listed.is_err() || unreadable { Err(Obstacle::ThreadsUnlisted) } else { Ok(()) }
}

/// Counts contexts by their threads' name. The count is too high if the program gives that name to
/// a thread of its own, which only a parking can detect.
pub fn count_contexts() -> Result<usize, Obstacle> {
    let mut contexts = 0;
    for_each(|thread| contexts += usize::from(thread.has_context_name)).map(|()| contexts)
}

fn read_status(directory: BorrowedFd<'_>, number: i32, buffer: &mut [u8]) -> nix::Result<usize> {
    let mut path = [0; 32];
    let _ = write!(&mut path[..], "{number}/status");
    let path = std::ffi::CStr::from_bytes_until_nul(&path).unwrap_or_default();
    read(openat(directory, path, OFlag::O_CLOEXEC, Mode::empty())?, buffer)
}

/// `None` for a thread that has ended. A thread counts as running unless its status shows that it
/// is not.
fn parse(status: &[u8], listed_as: i32) -> Option<Thread> {
    let field = |name: &[u8]| {
        status
            .split(|&byte| byte == b'\n')
            .find_map(|line| line.strip_prefix(name))
            .map(<[u8]>::trim_ascii)
    };
    let last_number = |name: &[u8]| -> Option<u64> {
        str::from_utf8(field(name)?).ok()?.split_ascii_whitespace().next_back()?.parse().ok()
    };
    let state = field(b"State:").and_then(<[u8]>::first).unwrap_or(&b'R');
    let switches = last_number(b"voluntary_ctxt_switches:")
        .and_then(|some| Some(some + last_number(b"nonvoluntary_ctxt_switches:")?));
    (!b"ZX".contains(state)).then(|| Thread {
        // `/proc` may belong to an outer pid namespace.
        id: last_number(b"NSpid:").map_or(listed_as, |id| id as i32),
        is_running: *state == b'R' || switches.is_none(),
        switches: switches.unwrap_or(0),
        has_context_name: field(b"Name:") == Some(CONTEXT_THREAD),
        has_driver_name: field(b"Name:")
            .is_some_and(|name| name == CONTEXT_THREAD || name.starts_with(DRIVER_PREFIX)),
    })
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn a_status_file_gives_the_innermost_id() {
        let status = b"Name:\tcuda-EvtHandlr\nState:\tS (sleeping)\nNSpid:\t900\t7\n\
            voluntary_ctxt_switches:\t5\nnonvoluntary_ctxt_switches:\t2\n";
        let thread = parse(status, 900).unwrap();
        assert_eq!((thread.id, thread.switches), (7, 7));
        assert!(thread.has_context_name && !thread.is_running);
    }

    #[test]
    fn a_status_that_is_cut_short_does_not_show_a_thread_at_rest() {
        for status in [&b"Name:\tx\nState:\tS (sleeping)\nGroups:\t1 2"[..], b"Name:\tx\n"] {
            assert!(parse(status, 3).unwrap().is_running);
        }
    }

    #[test]
    fn a_name_is_only_a_name() {
        let thread = parse(b"Name:\tState: Z \xff\nState:\tR (running)\n", 3).unwrap();
        assert!(thread.is_running && !thread.has_context_name);
        assert!(parse(b"Name:\tleader\nState:\tZ (zombie)\n", 3).is_none());
    }
}
