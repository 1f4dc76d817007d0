//! The cards that this process has open, and how a call about one can fail.

use std::collections::BTreeMap;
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

/// A process that may not write to the simulator's directory has no file to show.
static ATTACHED: Mutex<BTreeMap<Gpu, Option<File>>> = Mutex::new(BTreeMap::new());

/// A handle: the card's index plus one.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Device(usize);

impl Device {
    pub fn by_index(index: usize) -> Result<Self> {
        let gpu = *machine::gpus().get(index).ok_or(INVALID_ARGUMENT)?;
        attach(gpu).map(|()| Self(index + 1))
    }

    pub fn by_uuid(uuid: &str) -> Result<Self> {
        let gpu = machine::gpus().into_iter().find(|gpu| gpu.uuid() == uuid).ok_or(NOT_FOUND)?;
        if machine::is_on("MPS_SIM_NVML_OPENS_ALL") && !ATTACHED.lock().unwrap().contains_key(&gpu)
        {
            return Err(NOT_FOUND);
        }
        Self::by_index(gpu.0)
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

fn attach(gpu: Gpu) -> Result {
    registry::wait_while_hanging(gpu);
    if registry::is_lost(gpu) {
        return Err(UNKNOWN);
    }
    ATTACHED.lock().unwrap().entry(gpu).or_insert_with(|| registry::open_card(gpu).ok());
    Ok(())
}

/// A lost card is passed over.
pub fn attach_all() -> Result {
    machine::gpus().into_iter().for_each(|gpu| _ = attach(gpu));
    Ok(())
}

pub fn detach_all() -> Result {
    ATTACHED.lock().unwrap().clear();
    Ok(())
}

pub fn forced_failure() -> Result {
    registry::machine_condition("nvml-error")
        .map_or(Ok(()), |code| Err(code.parse().unwrap_or(UNKNOWN)))
}
