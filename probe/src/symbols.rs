//! The driver's entry points, each optional and each returning a plain number.
#![allow(unsafe_code, non_snake_case, clippy::too_many_arguments)]

use std::ffi::{c_char, c_int, c_uint, c_void};

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction, CUlimit, CUmodule,
    CUstream, CUuuid,
};
use libloading::os::unix::Library;
use mps_shim_protocol::Code;

use crate::{Error, Result};

/// `CUipcMemHandle`: names device memory to other processes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

macro_rules! symbols {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        pub(crate) struct Symbols {
            $(pub $name: Option<unsafe extern "C" fn($($type),*) -> u32>,)*
        }

        impl Symbols {
            /// The library must stay loaded for as long as the table is used.
            pub fn resolve(library: &Library) -> Self {
                // SAFETY: each signature below is the one that cuda.h gives the symbol.
                unsafe { Self { $($name: library.get(stringify!($name)).ok().map(|found| *found),)* } }
            }

            $(pub unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
                let call = stringify!($name);
                let function = self.$name.ok_or(Error::MissingSymbol(call))?;
                // SAFETY: the caller passes arguments that are valid for this call.
                match unsafe { function($($argument),*) } {
                    0 => Ok(()),
                    code => Err(Error::Call { call, code: Code(code) }),
                }
            })*
        }
    };
}

symbols! {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
    cuThreadExchangeStreamCaptureMode(mode: *mut c_uint);

    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, length: c_int, device: CUdevice);
    cuDeviceGetUuid(uuid: *mut CUuuid, device: CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    cuDevicePrimaryCtxGetState(device: CUdevice, flags: *mut c_uint, active: *mut c_int);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice);

    cuCtxGetCurrent(context: *mut CUcontext);
    cuCtxSetCurrent(context: CUcontext);
    cuCtxGetId(context: CUcontext, id: *mut u64);
    cuCtxGetLimit(value: *mut usize, limit: CUlimit);
    cuCtxSetLimit(limit: CUlimit, value: usize);
    cuCtxRecordEvent(context: CUcontext, event: CUevent);
    cuCtxSynchronize();

    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize);
    cuMemcpyDtoH_v2(host: *mut c_void, device: CUdeviceptr, bytes: usize);
    cuIpcGetMemHandle(handle: *mut IpcHandle, address: CUdeviceptr);
    cuIpcOpenMemHandle_v2(address: *mut CUdeviceptr, handle: IpcHandle, flags: c_uint);
    cuMemAllocHost_v2(address: *mut *mut c_void, bytes: usize);
    cuMemFreeHost(address: *mut c_void);

    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamQuery(stream: CUstream);
    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventQuery(event: CUevent);
    cuEventDestroy_v2(event: CUevent);

    cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuLaunchKernel(
        function: CUfunction,
        grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint,
        shared_bytes: c_uint, stream: CUstream,
        parameters: *mut *mut c_void, extra: *mut *mut c_void
    );
}
