#![allow(unsafe_code)]

unsafe extern "C" {
    // The linker defines these around the program's code.
    static __executable_start: u8;
    static etext: u8;
}

/// Unmaps this program's code, most of which only its start has used. What runs again comes back
/// from the page cache, and the rest is the first that the kernel can reclaim.
pub fn release() {
    let (start, end) = (&raw const __executable_start, &raw const etext);
    // SAFETY: the range is a read-only mapping of the program's file, so its contents stay the same.
    unsafe {
        libc::madvise(start.cast_mut().cast(), end.addr() - start.addr(), libc::MADV_DONTNEED)
    };
}
