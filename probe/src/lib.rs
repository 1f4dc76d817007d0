//! Every call that mps-shim makes to the CUDA driver.
//!
//! cudarc supplies the handle types and nothing else. Its own loader prefers a stub library, panics
//! on a missing symbol and reads result codes into an enum; `symbols` avoids all three.

mod bound;
mod context;
mod device;
mod driver;
mod kernel;
mod memory;
mod symbols;

pub use context::{Context, ContextHandle, Event, Memory, Stream};
pub use device::Device;
pub use driver::{Driver, Error, LIBRARY, Result, is_loaded};
pub use kernel::{BeatKernel, SpinKernel};
pub use memory::{DeviceMemory, IpcHandle};
