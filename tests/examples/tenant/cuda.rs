//! The driver calls of a workload. mps-shim-probe keeps its handles to itself and has no call that
//! resets, captures or blocks, so the work goes through a table of its own.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;
use std::time::Duration;
use std::{mem, ptr, thread};

use libloading::os::unix::Library;
use mps_shim_probe::{Error, LIBRARY, Result};
use mps_shim_protocol::Code;

pub static CALLBACK_LOCK: std::sync::Mutex<()> = std::sync::Mutex::new(());

const SPIN: &str = concat!(include_str!("../../../probe/src/spin.ptx"), "\0");
const ASSERT: &str = concat!(include_str!("assert.ptx"), "\0");
const CRUNCH: &str = concat!(include_str!("crunch.ptx"), "\0");
const MEET: &str = concat!(include_str!("meet.ptx"), "\0");
const LAZY_PEER_ACCESS: u32 = 1;
const NON_BLOCKING: u32 = 1;
const BLOCKING_SYNC_WITHOUT_TIMING: u32 = 1 | 2;
const GLOBAL_CAPTURE: u32 = 0;

type Handle = usize;

fn address_of(name: &str) -> Option<usize> {
    // SAFETY: the driver's initializers have no preconditions, and the symbol is only an address.
    unsafe {
        let library = mem::ManuallyDrop::new(Library::new(LIBRARY).ok()?);
        library.get::<*mut c_void>(name).ok().map(|symbol| symbol.into_raw().expose_provenance())
    }
}

/// Calls the driver, with each argument's type as cuda.h has it.
macro_rules! call {
    ($name:ident($($value:expr => $type:ty),*)) => {{
        static ADDRESS: OnceLock<Option<usize>> = OnceLock::new();
        let call = stringify!($name);
        let address = ADDRESS.get_or_init(|| address_of(call)).ok_or(Error::MissingSymbol(call))?;
        // SAFETY: in this file, handles come from the driver and pointers are to live values.
        match unsafe { mem::transmute::<usize, extern "C" fn($($type),*) -> u32>(address) }($($value),*) {
            0 => Ok(()),
            code => Err(Error::Call { call, code: Code(code) }),
        }
    }};
}

/// The same, for a call that gives a handle through its first argument.
macro_rules! make {
    ($name:ident($($value:expr => $type:ty),*)) => {{
        let mut made: Handle = 0;
        call!($name(&mut made => *mut Handle $(, $value => $type)*)).map(|()| made)
    }};
}

/// A context, with what it takes to run kernels in it.
#[derive(Clone, Copy)]
pub struct Work {
    pub device: i32,
    context: Handle,
    stream: Handle,
    spin: Handle,
    target: usize,
}

#[derive(Clone, Copy)]
pub struct Event(Handle);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

impl Work {
    pub fn in_primary_context(device: i32) -> Result<Self> {
        Self::new(device, make!(cuDevicePrimaryCtxRetain(device => i32))?)
    }

    pub fn in_new_context(device: i32) -> Result<Self> {
        Self::new(device, make!(cuCtxCreate_v2(0 => u32, device => i32))?)
    }

    fn new(device: i32, context: Handle) -> Result<Self> {
        call!(cuCtxSetCurrent(context => Handle))?;
        let stream = make!(cuStreamCreate(NON_BLOCKING => u32))?;
        let target = make!(cuMemAlloc_v2(8 => usize))?;
        Ok(Self { device, context, stream, spin: load(SPIN, c"mps_shim_spin")?, target })
    }

    pub fn enter(self) -> Result<Self> {
        call!(cuCtxSetCurrent(self.context => Handle)).map(|()| self)
    }

    pub fn pop(self) -> Result<()> {
        make!(cuCtxPopCurrent_v2()).map(drop)
    }

    pub fn reset(self) -> Result<()> {
        call!(cuDevicePrimaryCtxReset_v2(self.device => i32))
    }

    pub fn release(self) -> Result<()> {
        call!(cuDevicePrimaryCtxRelease_v2(self.device => i32))
    }

    pub fn spin(self, length: Duration) -> Result<()> {
        let (target, nanoseconds) = (self.target as u64, length.as_nanos() as u64);
        self.launch(self.spin, [&raw const target, &raw const nanoseconds].as_ptr())
    }

    pub fn access_illegally(self) -> Result<()> {
        Self { target: 8, ..self }.spin(Duration::from_millis(1))
    }

    pub fn fail_assertion(self) -> Result<()> {
        self.enter()?.launch(load(ASSERT, c"mps_shim_assert")?, ptr::null())
    }

    /// Gives what launches a kernel that fills the GPU with arithmetic.
    pub fn cruncher(self) -> Result<impl Fn() -> Result<()>> {
        self.enter()?;
        let function = load(CRUNCH, c"mps_shim_crunch")?;
        let (target, rounds) = (self.target as u64, 20_000_u64);
        Ok(move || {
            self.launch_grid(function, (2048, 256), [&raw const target, &raw const rounds].as_ptr())
        })
    }

    /// Gives what launches, for a round, a kernel that waits for the other ranks' kernels of that round.
    pub fn meeter(self, words: u64, rank: u64, ranks: u64) -> Result<impl Fn(u64) -> Result<()>> {
        self.enter()?;
        let function = load(MEET, c"mps_shim_meet")?;
        Ok(move |round| {
            self.launch(function, [&words, &rank, &ranks, &round].map(ptr::from_ref).as_ptr())
        })
    }

    pub fn allocate(self, bytes: usize) -> Result<()> {
        make!(cuMemAlloc_v2(bytes => usize)).map(drop)
    }

    /// New memory, set to zero, that other processes can map.
    pub fn export(self, bytes: usize) -> Result<(u64, IpcHandle)> {
        self.enter()?;
        let (address, mut handle) = (make!(cuMemAlloc_v2(bytes => usize))?, IpcHandle([0; 64]));
        call!(cuMemsetD8_v2(address => usize, 0 => u8, bytes => usize))?;
        call!(cuCtxSynchronize())?;
        call!(cuIpcGetMemHandle(&mut handle => *mut IpcHandle, address => usize))?;
        Ok((address as u64, handle))
    }

    pub fn import(self, handle: IpcHandle) -> Result<u64> {
        self.enter()?;
        make!(cuIpcOpenMemHandle_v2(handle => IpcHandle, LAZY_PEER_ACCESS => u32))
            .map(|it| it as u64)
    }

    pub fn read(self, address: u64) -> Result<u64> {
        self.enter()?;
        make!(cuMemcpyDtoH_v2(address => u64, 8 => usize)).map(|word| word as u64)
    }

    fn launch(self, function: Handle, parameters: *const *const u64) -> Result<()> {
        self.launch_grid(function, (1, 1), parameters)
    }

    fn launch_grid(
        self,
        function: Handle,
        (blocks, threads): (u32, u32),
        parameters: *const *const u64,
    ) -> Result<()> {
        self.enter()?;
        call!(cuLaunchKernel(
            function => Handle, blocks => u32, 1 => u32, 1 => u32, threads => u32, 1 => u32, 1 => u32,
            0 => u32, self.stream => Handle, parameters => *const *const u64, 0 => usize
        ))
    }

    /// Queues a host function that takes a millisecond, and needs [`CALLBACK_LOCK`].
    pub fn call_back(self) -> Result<()> {
        extern "C" fn pause(_: usize) {
            let _held = CALLBACK_LOCK.lock();
            thread::sleep(Duration::from_millis(1));
        }
        call!(cuLaunchHostFunc(self.stream => Handle, pause => extern "C" fn(usize), 0 => usize))
    }

    pub fn synchronize(self) -> Result<()> {
        call!(cuStreamSynchronize(self.stream => Handle))
    }

    pub fn mark(self) -> Result<Event> {
        self.enter()?;
        let event = make!(cuEventCreate(BLOCKING_SYNC_WITHOUT_TIMING => u32))?;
        call!(cuEventRecord(event => Handle, self.stream => Handle)).map(|()| Event(event))
    }

    pub fn begin_capture(self) -> Result<()> {
        call!(cuStreamBeginCapture_v2(self.stream => Handle, GLOBAL_CAPTURE => u32))
    }

    /// Ends the capture, runs its graph and gives the number of nodes in it.
    pub fn run_capture(self) -> Result<usize> {
        let (mut graph, mut nodes) = (0, 0);
        call!(cuStreamEndCapture(self.stream => Handle, &mut graph => *mut Handle))?;
        call!(cuGraphGetNodes(graph => Handle, 0 => usize, &mut nodes => *mut usize))?;
        let executable = make!(cuGraphInstantiateWithFlags(graph => Handle, 0 => u64))?;
        call!(cuGraphLaunch(executable => Handle, self.stream => Handle))?;
        self.synchronize()?;
        call!(cuGraphExecDestroy(executable => Handle))?;
        call!(cuGraphDestroy(graph => Handle)).map(|()| nodes)
    }
}

impl Event {
    pub fn wait(self) -> Result<()> {
        call!(cuEventSynchronize(self.0 => Handle))?;
        call!(cuEventDestroy_v2(self.0 => Handle))
    }
}

fn load(terminated_ptx: &str, name: &CStr) -> Result<Handle> {
    let module = make!(cuModuleLoadData(terminated_ptx.as_ptr() => *const u8))?;
    make!(cuModuleGetFunction(module => Handle, name.as_ptr().cast() => *const u8))
}
