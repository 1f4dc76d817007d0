#![allow(unsafe_code)]

use std::ffi::{OsStr, c_uint};
use std::ptr;

use cudarc::driver::sys::{CUcontext, CUstreamCaptureMode};
use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};

use crate::error::{Error, LIBRARY, Result};
use crate::symbols::Symbols;

/// Names a context without keeping it alive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ContextHandle(pub(crate) CUcontext);

impl ContextHandle {
    pub fn address(self) -> usize {
        self.0.expose_provenance()
    }
}

/// The driver library, loaded for the rest of the process's life.
#[derive(Clone, Copy)]
pub struct Driver(pub(crate) &'static Symbols);

impl Driver {
    /// Loads the library, or finds it if it is loaded already. Does not call `cuInit`.
    pub fn load() -> Result<Self> {
        // SAFETY: the driver's initializers have no preconditions.
        let library =
            unsafe { Library::open(Some(LIBRARY), RTLD_LAZY | RTLD_LOCAL) }.map_err(|error| {
                let cause = std::error::Error::source(&error).map(ToString::to_string);
                Error::NoLibrary(cause.unwrap_or_else(|| error.to_string()))
            })?;
        let symbols = Symbols::resolve(&library);
        std::mem::forget(library);
        Ok(Self(Box::leak(Box::new(symbols))))
    }

    pub fn init(self) -> Result<()> {
        // SAFETY: takes no pointer.
        unsafe { self.0.cuInit(0) }
    }

    /// The newest CUDA version that the driver supports, as 1000 × major + 10 × minor.
    pub fn cuda_version(self) -> Result<i32> {
        let mut version = 0;
        // SAFETY: the pointer is to a live local.
        unsafe { self.0.cuDriverGetVersion(&mut version) }.map(|()| version)
    }

    /// Without this, calls from this thread would break graph captures in the others.
    pub fn relax_capture_mode(self) -> Result<()> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as c_uint;
        // SAFETY: the pointer is to a live local.
        unsafe { self.0.cuThreadExchangeStreamCaptureMode(&mut mode) }
    }

    /// The calling thread's context.
    pub fn current_context(self) -> Option<ContextHandle> {
        let mut context = ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe { self.0.cuCtxGetCurrent(&mut context) }.ok()?;
        (!context.is_null()).then_some(ContextHandle(context))
    }

    /// Whether there is `cuCtxRecordEvent`, which came with CUDA 12.5.
    pub fn can_record_contexts(self) -> bool {
        self.0.cuCtxRecordEvent.is_some()
    }

    /// An address inside the driver's machine code.
    pub fn code_address(self) -> Option<usize> {
        self.0.cuInit.map(|function| function as usize)
    }
}

/// Whether this process has loaded the library at `path`.
pub fn is_loaded(path: &OsStr) -> bool {
    // SAFETY: with RTLD_NOLOAD no initializer runs.
    unsafe { Library::open(Some(path), RTLD_LAZY | libc::RTLD_NOLOAD) }.is_ok()
}
