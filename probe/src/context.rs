#![allow(unsafe_code)]

use std::ptr;

use cudarc::driver::sys::{CUdevice, CUlimit};

use crate::{ContextHandle, Driver, Result};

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
