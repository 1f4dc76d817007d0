//! The two kernels, embedded as PTX so that the driver compiles them for whatever GPU it has.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr;
use std::time::Duration;

use cudarc::driver::sys::CUfunction;

use crate::bound::Bound;
use crate::{Context, DeviceMemory, Result, Stream};

/// Does nothing, which proves that the GPU still runs this context's kernels.
pub struct BeatKernel(Kernel);

impl BeatKernel {
    /// Waits for the context's queued work, as every module load does.
    pub fn load(context: &Context) -> Result<Self> {
        Kernel::load(context, concat!(include_str!("beat.ptx"), "\0"), c"mps_shim_beat").map(Self)
    }

    pub fn launch(&self, context: &Context, stream: &Stream) -> Result<()> {
        self.0.launch(context, stream, &mut [])
    }
}

/// Writes the GPU's clock to device memory for a given time: the drill's work in flight.
pub struct SpinKernel(Kernel);

impl SpinKernel {
    pub fn load(context: &Context) -> Result<Self> {
        Kernel::load(context, concat!(include_str!("spin.ptx"), "\0"), c"mps_shim_spin").map(Self)
    }

    /// Writes at least once, in nanoseconds, to that word of `memory`.
    pub fn launch(
        &self,
        context: &Context,
        stream: &Stream,
        memory: &DeviceMemory,
        word: usize,
        length: Duration,
    ) -> Result<()> {
        let mut target = memory.address(context, word)?;
        let mut nanoseconds = length.as_nanos() as u64;
        let mut parameters = [(&raw mut target).cast(), (&raw mut nanoseconds).cast()];
        self.0.launch(context, stream, &mut parameters)
    }
}

struct Kernel(Bound<CUfunction>);

impl Kernel {
    fn load(context: &Context, terminated_ptx: &str, name: &CStr) -> Result<Self> {
        let symbols = context.enter()?;
        let load = || {
            let (mut module, mut function) = (ptr::null_mut(), ptr::null_mut());
            // SAFETY: both strings end in NUL, and the other pointers are to live locals.
            unsafe {
                symbols.cuModuleLoadData(&mut module, terminated_ptx.as_ptr().cast())?;
                symbols.cuModuleGetFunction(&mut function, module, name.as_ptr())?;
            }
            Ok(function)
        };
        Bound::make(context, load).map(Self)
    }

    fn launch(
        &self,
        context: &Context,
        stream: &Stream,
        parameters: &mut [*mut c_void],
    ) -> Result<()> {
        let parameters =
            if parameters.is_empty() { ptr::null_mut() } else { parameters.as_mut_ptr() };
        // SAFETY: the callers above pass the parameters that their PTX declares.
        unsafe {
            context.enter()?.cuLaunchKernel(
                self.0.get(context)?,
                1,
                1,
                1,
                1,
                1,
                1,
                0,
                stream.0.get(context)?,
                parameters,
                ptr::null_mut(),
            )
        }
    }
}
