//! The child process of a [`Reader`](crate::usage::Reader), and the only code that loads NVML.
//!
//! It answers each line of its input with a line of JSON. After an error it exits, so that the next
//! read loads the library afresh, as it must after a driver upgrade or a reset.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self, Write};

use mps_shim_protocol::Gpu;
use nvml_wrapper::bitmasks::InitFlags;
use nvml_wrapper::enum_wrappers::device::ComputeMode;
use nvml_wrapper::enums::device::{SampleValue, UsedGpuMemory};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION;
use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};

use super::card::is_orin;
use super::usage::{ReadError, Usage, User};

/// The hidden verb that calls [`serve`].
pub const VERB: &str = "read-card";
const MIB: u64 = 1 << 20;
const LONGEST_PROGRAM_PATH: usize = 4096;
const TRIES_AT_A_GROWING_LIST: usize = 5;

#[derive(Serialize, Deserialize)]
pub(crate) struct Answer {
    pub result: Result<Usage, ReadError>,
    /// The child exits after this answer.
    pub is_last: bool,
}

/// Reads the card once for each line of standard input.
pub fn serve(gpu: &Gpu) -> io::Result<()> {
    // Where the driver allows it, the other cards are neither opened nor waited for.
    if let Ok(nvml) = Nvml::init_with_flags(InitFlags::NO_ATTACH)
        && let Ok(device) = nvml.device_by_uuid(gpu.0.as_str())
    {
        return answer_requests(|| read(gpu, &device));
    }
    let nvml = Nvml::init().map_err(read_error);
    let device = nvml.as_ref().map_err(Clone::clone).and_then(|nvml| search(nvml, gpu));
    answer_requests(|| read(gpu, device.as_ref().map_err(Clone::clone)?))
}

fn answer_requests(read: impl Fn() -> Result<Usage, ReadError>) -> io::Result<()> {
    for request in io::stdin().lines() {
        request?;
        let result = read();
        // To stay with another card open would keep that one from being reset once it is evacuated.
        let is_last = result.is_err() || open_cards() > 1;
        writeln!(io::stdout(), "{}", serde_json::to_string(&Answer { result, is_last })?)?;
        if is_last {
            break;
        }
    }
    Ok(())
}

/// How many of the devices `/dev/nvidiaN` this process has open.
fn open_cards() -> usize {
    let number = |descriptor: fs::DirEntry| -> Option<u32> {
        let path = fs::read_link(descriptor.path()).ok()?;
        path.file_name()?.to_str()?.strip_prefix("nvidia")?.parse().ok()
    };
    let descriptors = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    descriptors.filter_map(number).collect::<BTreeSet<_>>().len()
}

/// Goes by index, because a lookup by UUID may fail when any card is lost.
fn search<'a>(nvml: &'a Nvml, gpu: &Gpu) -> Result<Device<'a>, ReadError> {
    let candidate = |index| {
        let device = nvml.device_by_index(index)?;
        Ok((is_orin(gpu) || device.uuid()? == gpu.0).then_some(device))
    };
    let mut doubt = None;
    for index in 0..nvml.device_count().map_err(read_error)? {
        match candidate(index) {
            Ok(Some(device)) => return Ok(device),
            // A card that has fallen off the bus gives either error.
            Ok(None) | Err(NvmlError::GpuLost | NvmlError::Unknown) => {}
            Err(other) => doubt = Some(read_error(other)),
        }
    }
    Err(doubt.unwrap_or_else(|| read_error(NvmlError::GpuLost)))
}

fn read(gpu: &Gpu, device: &Device) -> Result<Usage, ReadError> {
    let recovery_action = recovery_action(device);
    match figures(gpu, device) {
        Ok(usage) => Ok(Usage { recovery_action, ..usage }),
        Err(NvmlError::ResetRequired) => Ok(Usage {
            recovery_action: recovery_action.or(Some("Reset".into())),
            ..Usage::without_figures(gpu.clone())
        }),
        Err(error) => Err(read_error(error)),
    }
}

fn figures(gpu: &Gpu, device: &Device) -> Result<Usage, NvmlError> {
    // This is the call's second version, which like `nvidia-smi` leaves reserved memory out of `used`.
    let memory = if_supported(device.memory_info())?;
    let mode = if_supported(device.compute_mode())?;
    let mut processes = BTreeMap::new();
    for list in [Device::running_compute_processes, Device::mps_running_compute_processes] {
        processes.extend(process_list(|| list(device))?.into_iter().map(|it| (it.pid, it)));
    }
    Ok(Usage {
        used_bytes: memory.as_ref().map(|memory| memory.used.next_multiple_of(MIB)),
        total_bytes: memory.map(|memory| memory.total / MIB * MIB),
        is_exclusive: matches!(
            mode,
            Some(ComputeMode::ExclusiveProcess | ComputeMode::ExclusiveThread)
        ),
        users: processes.values().filter_map(|process| user(device.nvml(), process)).collect(),
        ..Usage::without_figures(gpu.clone())
    })
}

/// A process may arrive between the call that counts them and the call that lists them.
fn process_list(
    list: impl Fn() -> Result<Vec<ProcessInfo>, NvmlError>,
) -> Result<Vec<ProcessInfo>, NvmlError> {
    let mut tries = (1..TRIES_AT_A_GROWING_LIST).map(|_| list());
    let complete = tries.find(|it| !matches!(it, Err(NvmlError::InsufficientSize(_))));
    Ok(if_supported(complete.unwrap_or_else(&list))?.unwrap_or_default())
}

fn user(nvml: &Nvml, process: &ProcessInfo) -> Option<User> {
    let bytes = match process.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => Some(bytes / MIB * MIB),
        UsedGpuMemory::Unavailable => None,
    };
    let path = nvml.sys_process_name(process.pid, LONGEST_PROGRAM_PATH);
    User::new(process.pid.try_into().unwrap_or(0), path.as_deref().unwrap_or("[Not Found]"), bytes)
}

/// In `nvidia-smi`'s words. Drivers before 570 refuse the field.
fn recovery_action(device: &Device) -> Option<String> {
    let samples = device.field_values_for(&[FieldId(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)]);
    let code = match samples.ok()?.pop()?.ok()?.value.ok()? {
        SampleValue::U32(code) => code.into(),
        SampleValue::U64(code) => code,
        SampleValue::I64(code) => code.try_into().ok()?,
        SampleValue::F64(_) => return None,
    };
    Some(match code {
        0 => return None,
        1 => "Reset".into(),
        2 => "Reboot".into(),
        3 => "Drain P2P".into(),
        4 => "Drain and Reset".into(),
        other => format!("Action {other}"),
    })
}

/// An Orin has few of the figures.
fn if_supported<T>(result: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match result {
        Err(NvmlError::NotSupported) => Ok(None),
        result => result.map(Some),
    }
}

fn read_error(error: NvmlError) -> ReadError {
    match error {
        NvmlError::GpuLost => ReadError::Lost(
            "NVML says that the card has fallen off the bus or is inaccessible".into(),
        ),
        NvmlError::LibloadingError(cause) => {
            ReadError::Unreadable(format!("cannot load NVML: {cause}"))
        }
        other => ReadError::Unreadable(format!("NVML failed: {other}")),
    }
}
