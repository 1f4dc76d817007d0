//! Finds out whether a signal would kill the process, by raising it in a throwaway copy.
//!
//! The copy has its own memory, and may make no system call but those that deal with its own
//! signals. So the program's handler runs there, and can change nothing but memory that is mapped shared.

use std::ffi::{c_int, c_long};
use std::mem::offset_of;
use std::thread::sleep;
use std::time::{Duration, Instant};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter};

use super::signal;

/// How long the copy may run, since the program's handler may wait for something in a loop.
const PATIENCE: Duration = Duration::from_millis(200);
const POLL: Duration = Duration::from_micros(200);
const HARMLESS_CALLS: [c_long; 6] = [
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_getpid,
    libc::SYS_gettid,
    libc::SYS_exit_group,
];
/// Allowed where their first argument is the copy's own pid.
const SIGNALLING_CALLS: [c_long; 2] = [libc::SYS_tgkill, libc::SYS_kill];

/// False whenever the rehearsal fails, or the handler tries to do anything else first.
pub fn dies_of(signal: c_int) -> bool {
    // The descriptors are shared, since copies would defeat the escrow. With no exit signal, the
    // program hears nothing of this child, and its own waits pass it over.
    // SAFETY: with this flag the call is a `fork`, and the child never returns from `rehearse`.
    let copy = match unsafe { libc::syscall(libc::SYS_clone, libc::CLONE_FILES, 0, 0, 0, 0) } {
        0 => rehearse(signal),
        ..0 => return false,
        copy => copy as libc::pid_t,
    };
    let (began, mut status) = (Instant::now(), 0);
    // SAFETY: the pointer is to a live local, and the pid is that of a child that is not yet reaped.
    unsafe {
        while libc::waitpid(copy, &mut status, libc::__WCLONE | libc::WNOHANG) == 0 {
            if began.elapsed() > PATIENCE {
                libc::kill(copy, libc::SIGKILL);
            }
            sleep(POLL);
        }
    }
    libc::WIFSIGNALED(status) && libc::WTERMSIG(status) == signal
}

fn rehearse(signal: c_int) -> ! {
    // A forbidden call ends the copy with SIGSYS, which must not dump its core.
    signal::restore_default(libc::SIGSYS);
    let mut filter = filter(std::process::id());
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the only pointers are to live locals, and all of these calls are allowed after a fork.
    unsafe {
        if libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL, 0, 0, 0) == 0
            && libc::prctl(libc::PR_SET_DUMPABLE, 0, 0, 0, 0) == 0
            && libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
            && libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) == 0
        {
            signal::raise_here(signal);
        }
        libc::_exit(0)
    }
}

/// A seccomp program. A jump's two numbers are how many instructions it skips if true and if false.
fn filter(own_pid: u32) -> [sock_filter; 13] {
    let instruction = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset: usize| instruction(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
    let jump_if = |value: c_long, yes, no| instruction(BPF_JMP | BPF_JEQ, value as u32, yes, no);
    let give = |verdict| instruction(BPF_RET | BPF_K, verdict, 0, 0);
    [
        load(offset_of!(seccomp_data, nr)),
        jump_if(HARMLESS_CALLS[0], 9, 0),
        jump_if(HARMLESS_CALLS[1], 8, 0),
        jump_if(HARMLESS_CALLS[2], 7, 0),
        jump_if(HARMLESS_CALLS[3], 6, 0),
        jump_if(HARMLESS_CALLS[4], 5, 0),
        jump_if(HARMLESS_CALLS[5], 4, 0),
        jump_if(SIGNALLING_CALLS[0], 1, 0),
        jump_if(SIGNALLING_CALLS[1], 0, 3),
        // The first argument's low half, on the little-endian machines that CUDA runs on.
        load(offset_of!(seccomp_data, args)),
        jump_if(own_pid.into(), 0, 1),
        give(libc::SECCOMP_RET_ALLOW),
        give(libc::SECCOMP_RET_TRAP),
    ]
}
