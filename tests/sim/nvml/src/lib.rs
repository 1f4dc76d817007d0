//! A simulated `libnvidia-ml.so.1`: the calls that mps-shim uses, with the signatures of nvml.h.
#![allow(unsafe_code, non_snake_case)]

mod cards;

use std::ffi::{c_int, c_uint};

use mps_shim_sim::machine::{self, MEMORY_MIB};
use mps_shim_sim::registry::{self, Record, User};

use crate::cards::{Device, INSUFFICIENT_SIZE, NOT_FOUND, NOT_SUPPORTED, Result};

const EXCLUSIVE_PROCESS: c_uint = 3;
const RECOVERY_ACTION_FIELD: c_uint = 230;
const RECOVERY_ACTIONS: [&str; 5] = ["None", "Reset", "Reboot", "Drain P2P", "Drain and Reset"];
const UNSIGNED_INT: c_uint = 1;

#[repr(C)]
struct Memory {
    version: c_uint,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

#[repr(C)]
struct ProcessInfo {
    pid: c_uint,
    used: u64,
    instances: [c_uint; 2],
}

#[repr(C)]
struct FieldValue {
    field: c_uint,
    scope: c_uint,
    times: [i64; 2],
    value_type: c_uint,
    result: c_uint,
    value: u64,
}

/// An array or a string of the caller's. Only a caller from C can make one.
#[repr(transparent)]
struct Buffer<T>(*mut T);

impl<T> Buffer<T> {
    /// The caller has said that it has room for these.
    fn fill(&self, values: impl Iterator<Item = T>) {
        // SAFETY: NVML's callers give a buffer of the size that they state.
        values.enumerate().for_each(|(index, value)| unsafe { self.0.add(index).write(value) });
    }
}

impl Buffer<u8> {
    fn set_text(&self, text: &str, room: c_uint) -> Result {
        let room = (room as usize).checked_sub(1).ok_or(INSUFFICIENT_SIZE)?;
        self.fill(text.bytes().take(room).chain([0]));
        Ok(())
    }
}

macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> c_uint {
            let call = || -> Result { $body };
            cards::forced_failure().and_then(|()| { call }()).err().unwrap_or(0)
        }
    )*};
}

export! {
    fn nvmlInit_v2() {
        cards::attach_all()
    }

    fn nvmlShutdown() {
        cards::detach_all()
    }

    fn nvmlSystemGetDriverVersion(text: Buffer<u8>, room: c_uint) {
        text.set_text(&machine::driver_version(), room)
    }

    fn nvmlSystemGetProcessName(pid: c_uint, text: Buffer<u8>, room: c_uint) {
        let user = registry::users().find(|user| user.pid as c_uint == pid);
        text.set_text(&user.ok_or(NOT_FOUND)?.program, room)
    }

    fn nvmlDeviceGetCount_v2(count: &mut c_uint) {
        *count = cards::count() as c_uint;
        Ok(())
    }

    fn nvmlDeviceGetHandleByIndex_v2(index: c_uint, device: &mut Device) {
        Device::by_index(index as usize).map(|found| *device = found)
    }

    fn nvmlDeviceGetMinorNumber(device: Device, minor: &mut c_uint) {
        device.gpu_with_figures().map(|gpu| *minor = registry::minor(gpu))
    }

    fn nvmlDeviceGetUUID(device: Device, text: Buffer<u8>, room: c_uint) {
        text.set_text(&device.gpu()?.uuid(), room)
    }

    fn nvmlDeviceGetMemoryInfo_v2(device: Device, memory: &mut Memory) {
        let (total, used) = (MEMORY_MIB << 20, registry::used_mib(device.gpu_with_figures()?) << 20);
        *memory = Memory { version: memory.version, total, reserved: 0, free: total - used, used };
        Ok(())
    }

    fn nvmlDeviceGetComputeMode(device: Device, mode: &mut c_uint) {
        let is_exclusive = registry::compute_mode(device.gpu_with_figures()?).starts_with("Exclusive");
        *mode = if is_exclusive { EXCLUSIVE_PROCESS } else { 0 };
        Ok(())
    }

    fn nvmlDeviceGetComputeRunningProcesses_v3(device: Device, count: &mut c_uint, list: Buffer<ProcessInfo>) {
        list_processes(device, count, &list, |record| vec![record.owner])
    }

    fn nvmlDeviceGetMPSComputeRunningProcesses_v3(device: Device, count: &mut c_uint, list: Buffer<ProcessInfo>) {
        list_processes(device, count, &list, |record| record.clients)
    }

    fn nvmlDeviceGetFieldValues(device: Device, _count: c_int, first: &mut FieldValue) {
        let action = registry::recovery_action(device.gpu_with_figures()?);
        let action = action.filter(|_| first.field == RECOVERY_ACTION_FIELD);
        match action.and_then(|action| RECOVERY_ACTIONS.iter().position(|&it| it == action)) {
            Some(code) => (first.value_type, first.value) = (UNSIGNED_INT, code as u64),
            None => first.result = NOT_SUPPORTED,
        }
        Ok(())
    }
}

fn list_processes(
    device: Device,
    count: &mut c_uint,
    list: &Buffer<ProcessInfo>,
    users_of: fn(Record) -> Vec<User>,
) -> Result {
    let gpu = device.gpu_with_figures()?;
    let users = registry::living().flat_map(users_of).filter(|user| user.gpus.contains(&gpu));
    let users: Vec<_> = users.collect();
    let room = std::mem::replace(count, users.len() as c_uint);
    if room < *count {
        return Err(INSUFFICIENT_SIZE);
    }
    list.fill(users.iter().map(|user| ProcessInfo {
        pid: user.pid as c_uint,
        used: user.used_mib(gpu) << 20,
        instances: [c_uint::MAX; 2],
    }));
    Ok(())
}
