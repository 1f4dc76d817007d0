//! Lists `/proc` without allocating, as a forked child and a drain must.

use std::ffi::CStr;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;

/// `/proc/self/fd` is empty once the main thread has ended.
const DESCRIPTORS: &CStr = c"/proc/thread-self/fd";
const MOST_DESCRIPTORS_TRIED: RawFd = 1 << 16;

const LENGTH_OFFSET: usize = std::mem::offset_of!(libc::dirent64, d_reclen);
const NAME_OFFSET: usize = std::mem::offset_of!(libc::dirent64, d_name);

/// Visits each entry whose name is a number, with the open directory.
pub fn for_each_number(path: &CStr, mut visit: impl FnMut(BorrowedFd<'_>, i32)) -> nix::Result<()> {
    let directory = open(path, OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty())?;
    let mut buffer = [0u8; 2048];
    loop {
        // SAFETY: the kernel writes no more than the length given.
        let filled = Errno::result(unsafe {
            libc::syscall(
                libc::SYS_getdents64,
                directory.as_raw_fd(),
                buffer.as_mut_ptr(),
                buffer.len(),
            )
        })?;
        if filled == 0 {
            return Ok(());
        }
        let mut entries = &buffer[..filled as usize];
        while let Some(&[low, high]) = entries.get(LENGTH_OFFSET..LENGTH_OFFSET + 2) {
            let (entry, rest) = entries.split_at(u16::from_ne_bytes([low, high]).into());
            entries = rest;
            let name = CStr::from_bytes_until_nul(&entry[NAME_OFFSET..]).unwrap_or_default();
            if let Some(number) = name.to_str().ok().and_then(|name| name.parse().ok()) {
                visit(directory.as_fd(), number);
            }
        }
    }
}

/// Visits each open descriptor. The list itself takes one, so with none to spare it visits every
/// number that may be open.
pub fn for_each_descriptor(mut visit: impl FnMut(RawFd)) -> nix::Result<()> {
    match for_each_number(DESCRIPTORS, |_, number| visit(number)) {
        Err(Errno::EMFILE | Errno::ENFILE) => (0..MOST_DESCRIPTORS_TRIED).for_each(visit),
        listed => listed?,
    }
    Ok(())
}

/// The path that a descriptor is open on.
pub fn path_of(number: RawFd, buffer: &mut [u8]) -> Option<&[u8]> {
    let mut link = [0u8; 40];
    write!(&mut link[..], "{}/{number}", DESCRIPTORS.to_str().ok()?).ok()?;
    // SAFETY: the link's path is followed by zeroes, and the kernel writes no more than the length given.
    let length =
        unsafe { libc::readlink(link.as_ptr().cast(), buffer.as_mut_ptr().cast(), buffer.len()) };
    buffer.get(..usize::try_from(length).ok()?)
}
