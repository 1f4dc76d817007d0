//! The steps that need no CUDA.
#![allow(unsafe_code)]

use std::io::Read;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::{Condvar, Mutex};
use std::time::Duration;
use std::{env, io, process, ptr, thread};

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{self, SigHandler, Signal};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{self, ForkResult, Gid, Uid};
use signal_hook::low_level::pipe;

use crate::{Outcome, descriptors, handlers, parse, rest, say};

/// Handled signals that no `await-signal` has taken yet.
static HANDLED: (Mutex<usize>, Condvar) = (Mutex::new(0), Condvar::new());

/// Gives whether the step is one of these.
pub fn run(name: &str, value: &str) -> Outcome<bool> {
    match name {
        "say" => say!("{value}"),
        "pid" => say!("pid {}", process::id()),
        "sleep" => thread::sleep(Duration::from_millis(parse(value)?)),
        "wait" => {
            say!("waiting");
            io::stdin().read_line(&mut String::new())?;
        }
        "idle" => {
            say!("idle");
            rest();
        }
        "fork" => fork()?,
        "orphans" => orphans(parse(value)?)?,
        "setuid" => {
            unistd::setgid(Gid::from_raw(parse(value)?))?;
            unistd::setuid(Uid::from_raw(parse(value)?))?;
            say!("uid {value}");
        }
        "close-fds" => descriptors::close_foreign()?,
        "escrow" => descriptors::escrow(value)?,
        "pose-as-agent" => descriptors::pose_as_agent(value)?,
        "ignore" => {
            // SAFETY: ignoring a signal runs none of our code.
            unsafe { signal::signal(signal_named(value)?, SigHandler::SigIgn) }?;
            say!("ignoring {value}");
        }
        "handle" => handle(value)?,
        "reraise" => handlers::reraise(signal_named(value)?)?,
        "chain" => handlers::chain(signal_named(value)?)?,
        "witness" => descriptors::ask_to_be_held(value)?,
        "await-signal" => {
            *HANDLED.1.wait_while(HANDLED.0.lock()?, |count| *count == 0)? -= 1;
        }
        "notify" => notify(value)?,
        "exit" => process::exit(parse(value)?),
        // SAFETY: takes no pointer.
        "_exit" => unsafe { libc::_exit(parse(value)?) },
        // SAFETY: takes no pointer, and no other thread borrows from this one's stack.
        "end-thread" => drop(unsafe { libc::syscall(libc::SYS_exit, 0) }),
        "segfault" => {
            setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
            // SAFETY: none; the first page is never mapped, and the crash is the point.
            unsafe { ptr::without_provenance_mut::<u8>(8).write_volatile(0) };
        }
        _ => return Ok(false),
    }
    Ok(true)
}

fn signal_named(name: &str) -> Outcome<Signal> {
    parse(&format!("SIG{}", name.trim_start_matches("SIG")))
}

/// The child keeps whatever it inherits, as a data loader's worker does.
fn fork() -> Outcome {
    // SAFETY: the child only formats, writes and pauses, which glibc allows after a fork.
    if let ForkResult::Parent { child } = unsafe { unistd::fork() }? {
        say!("forked {child}");
        return Ok(());
    }
    say!("child running");
    loop {
        unistd::pause();
    }
}

/// Makes them in broods, whose parent leaves without reaping any.
fn orphans(count: usize) -> Outcome {
    const BROOD: usize = 10;
    for first in (0..count).step_by(BROOD) {
        // SAFETY: the children call only `fork` and `_exit`.
        let parent = unsafe {
            match unistd::fork()? {
                ForkResult::Parent { child } => child,
                ForkResult::Child => {
                    for _ in first..count.min(first + BROOD) {
                        match libc::fork() {
                            1.. => {}
                            child_or_failure => libc::_exit(-child_or_failure),
                        }
                    }
                    libc::_exit(0)
                }
            }
        };
        if waitpid(parent, None)? != WaitStatus::Exited(parent, 0) {
            return Err("no room for more processes".into());
        }
    }
    say!("orphaned {count}");
    Ok(())
}

/// `TERM` prints a line for each SIGTERM, and `TERM,7` then calls `exit(7)`.
fn handle(value: &str) -> Outcome {
    let (name, status) = match value.split_once(',') {
        Some((name, status)) => (name.to_owned(), Some(parse(status)?)),
        None => (value.to_owned(), None),
    };
    // A pipe, since `close-fds` would close a socket pair.
    let (mut arrivals, writer) = io::pipe()?;
    pipe::register(signal_named(&name)? as i32, writer)?;
    say!("handling {name}");
    thread::spawn(move || {
        while arrivals.read_exact(&mut [0]).is_ok() {
            say!("handled {name}");
            if let Some(status) = status {
                // Rust's `exit` would unmap the signal stack, on which the handler may still run.
                // SAFETY: takes no pointer.
                unsafe { libc::exit(status) };
            }
            *HANDLED.0.lock().unwrap() += 1;
            HANDLED.1.notify_all();
        }
    });
    Ok(())
}

fn notify(message: &str) -> Outcome {
    let name = env::var("NOTIFY_SOCKET").map_err(|_| "NOTIFY_SOCKET is not set")?;
    let address = match name.strip_prefix('@') {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(name)?,
    };
    UnixDatagram::unbound()?.send_to_addr(message.as_bytes(), &address)?;
    say!("notified");
    Ok(())
}
