use std::ffi::{c_uint, c_void};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use mps_shim_sim::code::{self, Result};
use mps_shim_sim::machine::MEMORY_MIB;
use mps_shim_sim::protocol::Request;

use super::Out;
use crate::context::Context;
use crate::current;
use crate::shared_memory::{IpcHandle, SharedMemory};
use crate::state::{State, rounded_mib};

const LAZY_ENABLE_PEER_ACCESS: c_uint = 1;

const LARGE: u64 = 16 << 20;

static NEXT_ADDRESS: AtomicU64 = AtomicU64::new(0x7000_0000_0000);

/// Memory is freed only once all the work that might use it is done.
fn wait_before_freeing(context: &Context) -> Result {
    context.wait_for(|state| state.forbid_strict_captures().map(|()| state.mark_all()))
}

/// Small allocations are left out, so that they never wait for a server that is stopped.
fn report_allocations(context: &Context, changed_bytes: u64) {
    if let Some(link) = context.session.link().filter(|_| changed_bytes >= LARGE) {
        let sizes: Vec<_> = context.state().allocations.values().copied().collect();
        let mib = sizes.into_iter().filter(|&size| size >= LARGE).map(rounded_mib).sum();
        link.tell(&Request::Allocated { gpu: context.gpu, mib });
    }
}

export! {
    fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) {
        let context = current::context()?;
        context.locked(|_| total.set(MEMORY_MIB << 20))?;
        free.set(context.session.free_mib(context.gpu) << 20)
    }

    fn cuMemAlloc_v2(address: Out<u64>, bytes: u64) {
        let context = current::context()?;
        context.locked(State::forbid_strict_captures)?;
        if rounded_mib(bytes) > context.session.free_mib(context.gpu) {
            return Err(code::OUT_OF_MEMORY);
        }
        let start = NEXT_ADDRESS.fetch_add(rounded_mib(bytes) << 20, SeqCst);
        context.state().allocations.insert(start, bytes);
        report_allocations(&context, bytes);
        address.set(start)
    }

    fn cuMemFree_v2(address: u64) {
        let context = current::context()?;
        wait_before_freeing(&context)?;
        context.state().shared.remove(&address);
        let freed = context.locked(|state| state.allocations.remove(&address).ok_or(code::INVALID_VALUE));
        freed.map(|bytes| report_allocations(&context, bytes))
    }

    fn cuIpcGetMemHandle(handle: Out<IpcHandle>, address: u64) {
        current::context()?.locked(|state| {
            let bytes = *state.allocations.get(&address).ok_or(code::INVALID_VALUE)?;
            let memory = SharedMemory::export(bytes).map_err(|_| code::OPERATING_SYSTEM)?;
            handle.set(state.shared.entry(address).or_insert(memory).handle)
        })
    }

    fn cuIpcOpenMemHandle_v2(address: Out<u64>, handle: IpcHandle, flags: c_uint) {
        (flags == LAZY_ENABLE_PEER_ACCESS).then_some(()).ok_or(code::INVALID_VALUE)?;
        let memory = SharedMemory::import(handle).map_err(|_| code::INVALID_HANDLE)?;
        let start = NEXT_ADDRESS.fetch_add(rounded_mib(memory.bytes) << 20, SeqCst);
        current::context()?.locked(|state| {
            state.shared.insert(start, memory);
            address.set(start)
        })
    }

    fn cuMemcpyDtoH_v2(host: Out<u64>, address: u64, bytes: usize) {
        // Only one word of shared memory can be read here.
        current::context()?.locked(|state| {
            let found = state.shared_at(address).filter(|_| bytes == size_of::<u64>());
            let word = found.and_then(|(memory, offset)| memory.read(offset).ok());
            host.set(word.ok_or(code::INVALID_VALUE)?)
        })
    }

    fn cuMemsetD8_v2(address: u64, value: u8, _bytes: usize) {
        // New memory is zero here already, and nothing else can be set.
        current::context()?.locked(|state| {
            (value == 0 && state.is_allocated(address)).then_some(()).ok_or(code::INVALID_VALUE)
        })
    }

    fn cuMemAllocHost_v2(address: Out<*mut c_void>, bytes: usize) {
        current::context()?.locked(State::forbid_strict_captures)?;
        // SAFETY: takes no pointer.
        let memory = unsafe { libc::malloc(bytes) };
        if memory.is_null() { Err(code::OUT_OF_MEMORY) } else { address.set(memory) }
    }

    fn cuMemFreeHost(address: *mut c_void) {
        wait_before_freeing(&*current::context()?)?;
        // SAFETY: the driver API requires an address from `cuMemAllocHost`.
        unsafe { libc::free(address) };
        Ok(())
    }
}
