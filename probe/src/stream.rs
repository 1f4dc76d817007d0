//! Streams, and the events that tell when their work is done.
#![allow(unsafe_code)]

use std::ptr;

use cudarc::driver::sys::{CUevent, CUevent_flags, CUstream, CUstream_flags};
use mps_shim_protocol::Code;

use crate::bound::Bound;
use crate::{Context, Result};

impl Context {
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
