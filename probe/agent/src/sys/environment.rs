//! Changes the environment of a process that may have other threads.

use std::ffi::OsStr;

/// Only for the thread that is in `cuInit`, before the agent's own threads have called the driver.
pub fn set(name: &str, value: &OsStr) {
    if std::env::var_os(name).as_deref() == Some(value) {
        return;
    }
    // SAFETY: glibc serializes writers, and never frees a value. For a variable that is already set
    // it stores one pointer, so a concurrent reader sees the old value or the new one. To add a
    // variable it may move the array, which before glibc 2.41 races with a `getenv` in another of
    // the workload's threads, as the workload's own `setenv` calls do. That happens only where
    // a script has removed a variable that the shim set, or has made GPUs visible that the shim
    // did not see. The driver takes these settings from nowhere else, and neither its threads nor
    // ours read the environment yet.
    unsafe { std::env::set_var(name, value) };
}
