//! Handles that die with their context.
//!
//! A lifetime cannot say so, since any thread of a workload may reset the device, and the context
//! then keeps its handle. So each remembers where it was made, and cannot be used without a check.

use mps_shim_protocol::Code;

use crate::{Context, ContextHandle, Error, Result};

#[derive(Clone, Copy)]
pub(crate) struct Bound<T> {
    handle: T,
    origin: Origin,
}

/// Drivers before CUDA 12.0 have no generations, so there a reset goes unseen.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Origin(ContextHandle, Option<u64>);

impl Origin {
    fn of(context: &Context) -> Result<Self> {
        match context.generation() {
            Err(Error::MissingSymbol(_)) => Ok(Self(context.handle(), None)),
            generation => Ok(Self(context.handle(), Some(generation?))),
        }
    }
}

impl<T: Copy> Bound<T> {
    /// The origin is read first, so a reset in the middle of `make` shows at the first use.
    pub fn make(context: &Context, make: impl FnOnce() -> Result<T>) -> Result<Self> {
        Ok(Self { origin: Origin::of(context)?, handle: make()? })
    }

    /// Returns the handle if `context` is the one that made it. Otherwise fails as the driver does
    /// on a destroyed context.
    pub fn get(&self, context: &Context) -> Result<T> {
        if Origin::of(context)? != self.origin {
            return Err(Error::Call { call: "cuCtxGetId", code: Code::CONTEXT_DESTROYED });
        }
        Ok(self.handle)
    }
}
