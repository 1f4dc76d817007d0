//! What the drill's victim does on purpose, and real workloads do by habit or by accident.
#![allow(unsafe_code)]

use std::io;
use std::num::NonZeroUsize;

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use nix::sys::prctl::set_dumpable;
use nix::unistd::{fork, pause};

/// Dies of a real page fault, with no core dump.
pub fn segfault() -> io::Result<()> {
    set_dumpable(false)?;
    // SAFETY: the mapping is new and nothing else refers to it, so the write can only trap.
    unsafe {
        mmap_anonymous(None, NonZeroUsize::MIN, ProtFlags::PROT_NONE, MapFlags::MAP_PRIVATE)?
            .cast::<u8>()
            .write_volatile(1);
    }
    Err(io::Error::other("a write to a forbidden page did not fault"))
}

/// Forks a child that only keeps what it inherits, until its pid namespace ends.
pub fn fork_idle_child() -> io::Result<()> {
    // SAFETY: the child calls nothing but `pause`, which is async-signal-safe.
    if unsafe { fork() }?.is_child() {
        loop {
            pause();
        }
    }
    Ok(())
}
