//! Tells the driver's threads from the workload's.
//!
//! Thread names are not enough: the thread that runs host callbacks keeps the program's own name,
//! and parking it blocks every stream with a callback queued. But a driver thread's start routine
//! is inside the driver, and glibc keeps its address in the thread's descriptor.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::OnceLock;
use std::{fs, ptr};

use mps_shim_probe::Driver;

/// Past the start routine's field and short of the descriptor's end, on both x86-64 and aarch64.
const SEARCHED_WORDS: usize = 208;

/// The driver's code, and which word of a thread's descriptor holds its start routine.
static ORIGIN: OnceLock<(Range<usize>, usize)> = OnceLock::new();

/// Where this fails, no thread is taken for the driver's, and a drain parks them all.
/// Starts a thread, so call it with signals blocked.
pub fn remember_driver(driver: Driver) {
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    let code = String::from_utf8_lossy(&maps)
        .lines()
        .filter_map(address_range)
        .find(|range| driver.code_address().is_some_and(|address| range.contains(&address)));
    if let Some(found) = code.zip(start_routine_index()) {
        ORIGIN.get_or_init(|| found);
    }
}

/// Finds which word of a thread's descriptor holds the start routine. The layout is private to
/// glibc, so a thread of ours searches for its own routine. The exact word is needed because
/// another may point into the driver by chance, as the routine's argument can.
fn start_routine_index() -> Option<usize> {
    extern "C" fn search(_: *mut c_void) -> *mut c_void {
        let own = search as *const () as usize;
        let index = (0..SEARCHED_WORDS).find(|&index| descriptor_word(index) == own);
        ptr::without_provenance_mut(index.unwrap_or(SEARCHED_WORDS))
    }
    let (mut thread, mut index) = (0, ptr::null_mut());
    // SAFETY: the pointers are to live locals, and only a thread that has started is joined.
    let has_run = unsafe {
        libc::pthread_create(&mut thread, ptr::null(), search, ptr::null_mut()) == 0
            && libc::pthread_join(thread, &mut index) == 0
    };
    Some(index.addr()).filter(|&index| has_run && index < SEARCHED_WORDS)
}

fn address_range(mapping: &str) -> Option<Range<usize>> {
    let (start, end) = mapping.split_once(' ')?.0.split_once('-')?;
    Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
}

/// Async-signal-safe.
pub fn driver_started_this_thread() -> bool {
    ORIGIN.get().is_some_and(|(code, index)| code.contains(&descriptor_word(*index)))
}

pub fn can_tell_driver_threads() -> bool {
    ORIGIN.get().is_some()
}

fn descriptor_word(index: usize) -> usize {
    // SAFETY: in glibc this is the address of the thread's descriptor, which is aligned, longer
    // than `SEARCHED_WORDS`, and lives as long as the thread.
    unsafe { (libc::pthread_self() as *const usize).add(index).read_volatile() }
}
