//! Every call that mps-shim makes to the CUDA driver.
//!
//! cudarc supplies the handle types and nothing else. Its own loader prefers a stub library, panics
//! on a missing symbol and reads result codes into an enum; `symbols` avoids all three.

mod bound;
mod context;
mod device;
mod driver;
mod error;
mod kernel;
mod memory;
mod stream;
mod symbols;

pub use context::{Context, Memory};
pub use device::Device;
pub use driver::{ContextHandle, Driver, is_loaded};
pub use error::{Error, LIBRARY, Result};
pub use kernel::{BeatKernel, SpinKernel};
pub use memory::DeviceMemory;
pub use stream::{Event, Stream};
pub use symbols::IpcHandle;
