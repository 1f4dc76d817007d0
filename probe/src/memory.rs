//! Device memory, as an array of 64-bit words that other processes can map.
#![allow(unsafe_code)]

use cudarc::driver::sys::{CUdeviceptr, CUipcMem_flags};
use mps_shim_protocol::Code;

use crate::bound::Bound;
use crate::{Context, Error, IpcHandle, Result};

const WORD: usize = size_of::<u64>();
/// The driver shares whole blocks of this size, so a smaller allocation would share others too.
const BYTES: usize = 2 << 20;
const INVALID_VALUE: Code = Code(1);

/// One block, which lasts as long as the context.
pub struct DeviceMemory(Bound<CUdeviceptr>);

impl DeviceMemory {
    pub fn allocate(context: &Context) -> Result<Self> {
        let allocate = || {
            let mut start = 0;
            // SAFETY: the pointer is to a live local.
            unsafe { context.enter()?.cuMemAlloc_v2(&mut start, BYTES) }.map(|()| start)
        };
        Bound::make(context, allocate).map(Self)
    }

    /// This context must then outlive the work that other processes do on the memory.
    pub fn export(&self, context: &Context) -> Result<IpcHandle> {
        let (start, mut handle) = (self.0.get(context)?, IpcHandle([0; 64]));
        // SAFETY: the pointer is to a live local, and `start` is that of an allocation.
        unsafe { context.enter()?.cuIpcGetMemHandle(&mut handle, start) }.map(|()| handle)
    }

    /// Maps what another process has exported.
    pub fn import(context: &Context, handle: IpcHandle) -> Result<Self> {
        let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let open = || {
            let mut start = 0;
            // SAFETY: the pointer is to a live local, and the driver checks the handle.
            unsafe { context.enter()?.cuIpcOpenMemHandle_v2(&mut start, handle, flags) }?;
            Ok(start)
        };
        Bound::make(context, open).map(Self)
    }

    /// Does not wait for the work on a [`crate::Stream`].
    pub fn read(&self, context: &Context, word: usize) -> Result<u64> {
        let (address, mut value) = (self.address(context, word)?, 0_u64);
        // SAFETY: one word is copied, from inside the block to a live local.
        unsafe { context.enter()?.cuMemcpyDtoH_v2((&raw mut value).cast(), address, WORD) }?;
        Ok(value)
    }

    /// A kernel that wrote outside the block would fault every tenant of the GPU.
    pub(crate) fn address(&self, context: &Context, word: usize) -> Result<CUdeviceptr> {
        if word >= BYTES / WORD {
            return Err(Error::Call { call: "an access to device memory", code: INVALID_VALUE });
        }
        Ok(self.0.get(context)? + (word * WORD) as u64)
    }
}
