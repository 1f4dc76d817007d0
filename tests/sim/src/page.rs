//! Memory that one client shares with the server. It outlives the client, as its GPU work does,
//! and lets the client run on while the server is stopped.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use nix::sys::time::TimeSpec;

use crate::clock::{self, Nanos};
use crate::code::{self, Code};
use crate::machine::{Gpu, MAX_GPUS};
use crate::meeting::Meeting;

const SIZE: NonZeroUsize = NonZeroUsize::new(size_of::<Page>()).unwrap();

#[repr(C)]
pub struct Page {
    changes: AtomicU32,
    work: [Work; MAX_GPUS],
}

/// One client's work on one GPU.
#[repr(C)]
pub struct Work {
    fault: AtomicU32,
    last_start: AtomicU64,
    end: AtomicU64,
    /// The fields of the last [`Meeting`] that it has launched.
    meeting: [AtomicU64; 3],
}

impl Work {
    pub fn add_kernel(&self, start: Nanos, end: Nanos) {
        self.last_start.fetch_max(start, SeqCst);
        self.end.fetch_max(end, SeqCst);
    }

    pub fn add_meeting(&self, Meeting { offset, ranks, round }: Meeting) {
        self.meeting
            .iter()
            .zip([offset, ranks, round])
            .for_each(|(word, it)| word.store(it, SeqCst));
    }

    pub fn last_meeting(&self) -> Meeting {
        let [offset, ranks, round] = self.meeting.each_ref().map(|word| word.load(SeqCst));
        Meeting { offset, ranks, round }
    }

    pub fn last_start(&self) -> Nanos {
        self.last_start.load(SeqCst)
    }

    pub fn is_running_at(&self, time: Nanos) -> bool {
        self.health().is_ok() && self.end.load(SeqCst) > time
    }

    pub fn health(&self) -> code::Result {
        match self.fault.load(SeqCst) {
            0 => Ok(()),
            code => Err(code),
        }
    }

    pub fn poison(&self, code: Code) {
        self.fault.store(code, SeqCst);
    }

    /// Forgets a fault, and the work that it cancelled.
    pub fn recover(&self) {
        if self.fault.swap(0, SeqCst) != 0 {
            self.last_start.store(0, SeqCst);
            self.end.store(0, SeqCst);
            self.add_meeting(Meeting::default());
        }
    }
}

impl Page {
    pub fn work(&self, gpu: Gpu) -> &Work {
        &self.work[gpu.0]
    }

    /// Read this before looking at a condition, and pass it to `sleep`.
    pub fn changes(&self) -> u32 {
        self.changes.load(SeqCst)
    }

    /// Returns at the deadline, after a `wake` since `seen`, or on a signal.
    pub fn sleep(&self, seen: u32, deadline: Option<Nanos>) {
        let timeout = deadline.map(|deadline| TimeSpec::from(clock::until(deadline)));
        let timeout = timeout.as_ref().map_or(ptr::null(), |time| ptr::from_ref(time.as_ref()));
        // SAFETY: the word and the timeout outlive the call.
        unsafe {
            libc::syscall(libc::SYS_futex, self.changes.as_ptr(), libc::FUTEX_WAIT, seen, timeout)
        };
    }

    pub fn wake(&self) {
        self.changes.fetch_add(1, SeqCst);
        // SAFETY: the word outlives the call.
        unsafe {
            libc::syscall(libc::SYS_futex, self.changes.as_ptr(), libc::FUTEX_WAKE, i32::MAX)
        };
    }
}

pub struct SharedPage(NonNull<Page>);

// SAFETY: a page holds only atomics.
unsafe impl Send for SharedPage {}
// SAFETY: a page holds only atomics.
unsafe impl Sync for SharedPage {}

impl SharedPage {
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let file = File::from(memfd_create("simulated-gpu", MFdFlags::MFD_CLOEXEC)?);
        file.set_len(SIZE.get() as u64)?;
        Ok((Self::map(&file)?, file.into()))
    }

    /// `file` comes from `create`.
    pub fn map(file: impl AsFd) -> io::Result<Self> {
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel picks an unused address.
        Ok(Self(unsafe { mmap(None, SIZE, access, MapFlags::MAP_SHARED, file, 0) }?.cast()))
    }
}

impl Deref for SharedPage {
    type Target = Page;

    fn deref(&self) -> &Page {
        // SAFETY: it is mapped until `drop`, and any bytes are a valid page.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for SharedPage {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no reference outlives `self`.
        let _ = unsafe { munmap(self.0.cast(), SIZE.get()) };
    }
}
