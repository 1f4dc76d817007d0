//! The agent: loaded by the driver into each CUDA process below the shim.
//!
//! It runs two threads. `watch` makes every CUDA call, and so may block on a driver lock at any
//! time. `link` talks to the supervisor and parks the workload; it never calls CUDA, and during a
//! drain it neither allocates nor takes a lock, since a parked thread may hold any of them.

mod arming;
mod barrier;
mod drain;
mod escrow;
mod exit;
mod fork;
mod handshake;
mod heartbeat;
mod idleness;
mod link;
mod orders;
mod park;
mod route;
mod state;
mod sys;
mod threads;
mod watch;

use std::sync::atomic::Ordering::SeqCst;
use std::{env, io, panic, process, thread};

use mps_shim_probe::Driver;
use mps_shim_protocol::{LINK_VARIABLE, NEXT_INJECTION_VARIABLE};
use nix::sys::signal::{SigSet, SigmaskHow};

/// The driver compiles the heartbeat's PTX on the calling thread's stack.
const STACK_BYTES: usize = 8 << 20;

/// Runs once, on the workload's thread, in the middle of its `cuInit`.
fn start() {
    // This library has its own copy of std, so the hook silences nobody else's panics.
    panic::set_hook(Box::new(|_| {}));

    // Our threads are born with every signal blocked, so that they take none meant for the workload.
    if let Ok(driver) = Driver::load()
        && let Ok(mask) = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)
    {
        let has_started = start_threads(driver).is_ok();
        let _ = mask.thread_set_mask();
        if has_started {
            route::choose_pipe_directory();
        }
        route::finish();
    }
    if let Some(library) = env::var_os(NEXT_INJECTION_VARIABLE) {
        sys::hooks::inject(&library);
    }
}

/// The link comes last, so that a process with half an agent is reported as having none.
fn start_threads(driver: Driver) -> io::Result<()> {
    state::AGENT.pid.store(process::id(), SeqCst);
    sys::current_contexts::remember_driver(driver);
    sys::origin::remember_driver(driver);
    sys::hooks::in_forked_child(fork::drop_inherited_state);
    spawn("mps-shim-watch", move || watch::run(driver))?;
    exit::register();
    let link = env::var(LINK_VARIABLE).ok().as_deref().and_then(link::Link::parse);
    spawn("mps-shim-link", move || orders::serve(link))
}

fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let thread = thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(|| {
        threads::claim_as_ours();
        body();
    });
    thread.map(drop)
}
