//! The cards that this process has open, and how a call about one can fail.

use std::ffi::c_uint;
use std::fs::File;
use std::sync::Mutex;

use mps_shim_sim::machine::{self, Card, Gpu};
use mps_shim_sim::registry;

pub type Result<T = ()> = std::result::Result<T, c_uint>;

const INVALID_ARGUMENT: c_uint = 2;
pub const NOT_SUPPORTED: c_uint = 3;
pub const NOT_FOUND: c_uint = 6;
pub const INSUFFICIENT_SIZE: c_uint = 7;
const GPU_IS_LOST: c_uint = 15;
const UNKNOWN: c_uint = 999;

/// The cards that NVML counts, in its order, with their nodes.
static ATTACHED: Mutex<Vec<(Gpu, Option<File>)>> = Mutex::new(Vec::new());

/// A handle: the card's index on the host plus one.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Device(usize);

impl Device {
    pub fn by_index(index: usize) -> Result<Self> {
        let gpu = ATTACHED.lock().unwrap().get(index).ok_or(INVALID_ARGUMENT)?.0;
        if registry::is_lost(gpu) { Err(UNKNOWN) } else { Ok(Self(gpu.0 + 1)) }
    }

    pub fn gpu(self) -> Result<Gpu> {
        let gpu = Gpu(self.0.checked_sub(1).ok_or(INVALID_ARGUMENT)?);
        registry::wait_while_hanging(gpu);
        if registry::is_lost(gpu) { Err(GPU_IS_LOST) } else { Ok(gpu) }
    }

    pub fn gpu_with_figures(self) -> Result<Gpu> {
        if machine::card() == Card::Orin { Err(NOT_SUPPORTED) } else { self.gpu() }
    }
}

/// A card that may not be opened is left out, and is not waited for.
pub fn attach_all() -> Result {
    let attach = |gpu| {
        let node = registry::open_card(gpu).transpose().ok()?;
        registry::wait_while_hanging(gpu);
        Some((gpu, node))
    };
    *ATTACHED.lock().unwrap() = machine::gpus().into_iter().filter_map(attach).collect();
    Ok(())
}

pub fn count() -> usize {
    ATTACHED.lock().unwrap().len()
}

pub fn detach_all() -> Result {
    ATTACHED.lock().unwrap().clear();
    Ok(())
}

pub fn forced_failure() -> Result {
    registry::machine_condition("nvml-error")
        .map_or(Ok(()), |code| Err(code.parse().unwrap_or(UNKNOWN)))
}
