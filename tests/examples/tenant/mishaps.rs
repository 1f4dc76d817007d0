//! Steps that take the process where an agent can see less.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::sync::Mutex;
use std::{mem, process, ptr};

use mps_shim_probe::Driver;
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd;

use crate::gpu_steps::Tenant;
use crate::{Outcome, parse, say};

/// Gives whether the step is one of these.
pub fn run(tenant: &Tenant, name: &str, value: &str) -> Outcome<bool> {
    match name {
        "clone" => clone((!value.is_empty()).then(|| parse(value)).transpose()?)?,
        "use-up-fds" => {
            let limit = if value.is_empty() { 512 } else { parse(value)? };
            setrlimit(Resource::RLIMIT_NOFILE, limit, limit)?;
            while File::open("/dev/null").map(mem::forget).is_ok() {}
            say!("no descriptor is free");
        }
        "as-driver-thread" => {
            let (mut tenant, step) = (tenant.clone(), value.to_owned());
            let thread = std::thread::Builder::new().name("cuda-EvtHandlr".into());
            thread.spawn(move || crate::run(&mut tenant, &step))?;
        }
        "lookalike" => lookalike(tenant.clone(), value.into())?,
        _ => return Ok(false),
    }
    Ok(true)
}

/// No fork handler runs. The child calls `exit` with the status, or idles with none.
fn clone(status: Option<i32>) -> Outcome {
    // SAFETY: with these flags the call is a `fork`, and the child only exits or pauses.
    match (unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) }, status) {
        (..0, _) => return Err(std::io::Error::last_os_error().into()),
        (0, Some(status)) => process::exit(status),
        (0, None) => loop {
            unistd::pause();
        },
        (child, _) => say!("cloned {child}"),
    }
    Ok(())
}

/// Runs the step on a thread whose argument is the address of a function of the driver's.
fn lookalike(tenant: Tenant, step: String) -> Outcome {
    static JOB: Mutex<Option<(Tenant, String)>> = Mutex::new(None);
    extern "C" fn start(_: *mut c_void) -> *mut c_void {
        let (mut tenant, step) = JOB.lock().unwrap().take().unwrap();
        crate::run(&mut tenant, &step);
        ptr::null_mut()
    }
    *JOB.lock()? = Some((tenant, step));
    let function = ptr::without_provenance_mut(Driver::load()?.code_address().ok_or("no cuInit")?);
    // SAFETY: the pointer is to a live temporary, and `start` does not use its argument.
    match unsafe { libc::pthread_create(&mut 0, ptr::null(), start, function) } {
        0 => Ok(()),
        error => Err(std::io::Error::from_raw_os_error(error).into()),
    }
}
