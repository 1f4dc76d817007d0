#![allow(unsafe_code)]

use std::ptr;

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUevent, CUevent_flags, CUlimit, CUstream, CUstream_flags,
};
use mps_shim_protocol::Code;

use crate::bound::Bound;
use crate::{Driver, Result};

/// Names a context without keeping it alive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ContextHandle(pub(crate) CUcontext);

impl ContextHandle {
    pub fn address(self) -> usize {
        self.0.expose_provenance()
    }
}

/// A context in use by this thread. Dropping it gives back the reference that it took, if any.
pub struct Context {
    pub(crate) driver: Driver,
    pub(crate) handle: ContextHandle,
    pub(crate) retained: Option<CUdevice>,
}

pub struct Memory {
    /// Reflects an MPS memory limit, which `total` does not.
    pub free: u64,
    pub total: u64,
}

impl Context {
    /// # Safety
    /// `address` is that of a [`ContextHandle`] that stays current in some thread meanwhile.
    pub unsafe fn borrow(driver: Driver, address: usize) -> Self {
        let handle = ContextHandle(ptr::with_exposed_provenance_mut(address));
        Self { driver, handle, retained: None }
    }

    pub fn handle(&self) -> ContextHandle {
        self.handle
    }

    /// Makes the context current, and gives the table through which to call on it.
    pub(crate) fn enter(&self) -> Result<&'static crate::symbols::Symbols> {
        // SAFETY: the handle is retained, or was vouched for in `borrow`.
        unsafe { self.driver.0.cuCtxSetCurrent(self.handle.0) }.map(|()| self.driver.0)
    }

    /// Fails with the context's sticky error. Needs no stream, so it cannot disturb a capture.
    pub fn check(&self) -> Result<()> {
        // SAFETY: the pointer is to a live temporary.
        unsafe { self.enter()?.cuCtxGetLimit(&mut 0, CUlimit::CU_LIMIT_STACK_SIZE) }
    }

    /// Changes when the context is reset or made anew, whereas its handle does not.
    pub fn generation(&self) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the handle is valid as in `enter`, and the pointer is to a live local.
        unsafe { self.driver.0.cuCtxGetId(self.handle.0, &mut id) }.map(|()| id)
    }

    /// Gives up the device memory reserved for stacks, `printf` and `malloc`.
    pub fn shrink(&self) -> Result<()> {
        use CUlimit::{CU_LIMIT_MALLOC_HEAP_SIZE, CU_LIMIT_PRINTF_FIFO_SIZE, CU_LIMIT_STACK_SIZE};
        [CU_LIMIT_STACK_SIZE, CU_LIMIT_PRINTF_FIFO_SIZE, CU_LIMIT_MALLOC_HEAP_SIZE]
            .into_iter()
            // SAFETY: takes no pointer.
            .try_for_each(|limit| unsafe { self.enter()?.cuCtxSetLimit(limit, 0) })
    }

    pub fn memory(&self) -> Result<Memory> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to live locals.
        unsafe { self.enter()?.cuMemGetInfo_v2(&mut free, &mut total) }?;
        Ok(Memory { free: free as u64, total: total as u64 })
    }

    /// A non-blocking stream that lasts as long as the context.
    pub fn stream(&self) -> Result<Stream> {
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        let create = || {
            let mut stream = ptr::null_mut();
            // SAFETY: the pointer is to a live local.
            unsafe { self.enter()?.cuStreamCreate(&mut stream, flags) }.map(|()| stream)
        };
        Bound::make(self, create).map(Stream)
    }

    pub fn is_idle(&self, stream: &Stream) -> Result<bool> {
        // SAFETY: a stream is destroyed only with its context, which `get` checks.
        finished(unsafe { self.enter()?.cuStreamQuery(stream.0.get(self)?) })
    }

    /// An event that completes after the work now queued on `stream`.
    pub fn mark_stream(&self, stream: &Stream) -> Result<Event<'_>> {
        let event = self.event()?;
        // SAFETY: the event is new, and the stream is valid as in `is_idle`.
        unsafe { self.driver.0.cuEventRecord(event.handle, stream.0.get(self)?) }.map(|()| event)
    }

    /// An event that completes after the work now queued on every stream. Ruins a graph capture.
    pub fn mark_all(&self) -> Result<Event<'_>> {
        let event = self.event()?;
        // SAFETY: the event is new, and the handle is valid as in `enter`.
        unsafe { self.driver.0.cuCtxRecordEvent(self.handle.0, event.handle) }.map(|()| event)
    }

    fn event(&self) -> Result<Event<'_>> {
        let mut handle = ptr::null_mut();
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the pointer is to a live local.
        unsafe { self.enter()?.cuEventCreate(&mut handle, flags) }?;
        Ok(Event { context: self, handle })
    }

    /// Blocks until all queued work is done.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: takes no argument.
        unsafe { self.enter()?.cuCtxSynchronize() }
    }

    /// Like `synchronize`, but allowed during a graph capture: the driver waits for the whole
    /// context before it frees pinned memory.
    pub fn synchronize_beside_capture(&self) -> Result<()> {
        let symbols = self.enter()?;
        let mut address = ptr::null_mut();
        // SAFETY: frees exactly what it has just allocated.
        unsafe {
            symbols.cuMemAllocHost_v2(&mut address, 1).and_then(|()| symbols.cuMemFreeHost(address))
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: a null context unbinds the thread, and the release matches our own retain.
        unsafe {
            let _ = self.driver.0.cuCtxSetCurrent(ptr::null_mut());
            if let Some(device) = self.retained {
                let _ = self.driver.0.cuDevicePrimaryCtxRelease_v2(device);
            }
        }
    }
}

pub struct Stream(pub(crate) Bound<CUstream>);

pub struct Event<'a> {
    context: &'a Context,
    handle: CUevent,
}

impl Event<'_> {
    pub fn is_complete(&self) -> Result<bool> {
        // SAFETY: the event lives until `drop`.
        finished(unsafe { self.context.enter()?.cuEventQuery(self.handle) })
    }
}

impl Drop for Event<'_> {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and is not used again.
        let _ = unsafe { self.context.driver.0.cuEventDestroy_v2(self.handle) };
    }
}

fn finished(query: Result<()>) -> Result<bool> {
    match query {
        Ok(()) => Ok(true),
        Err(error) if error.code() == Some(Code::NOT_READY) => Ok(false),
        Err(error) => Err(error),
    }
}
