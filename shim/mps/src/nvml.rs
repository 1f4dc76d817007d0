//! The child process of a [`Reader`](crate::usage::Reader), and the only code that loads NVML.
//!
//! It answers each line of its input with a line of JSON. After an error it exits, so that the next
//! read loads the library afresh, as it must after a driver upgrade or a reset.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use mps_shim_protocol::Gpu;
use nvml_wrapper::enum_wrappers::device::ComputeMode;
use nvml_wrapper::enums::device::{SampleValue, UsedGpuMemory};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION;
use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};

use super::card::is_orin;
use super::nodes::{self, Nodes};
use super::usage::{ReadError, Usage, User};

/// The hidden verb that calls [`serve`].
pub const VERB: &str = "read-card";
const MIB: u64 = 1 << 20;
const LONGEST_PROGRAM_PATH: usize = 4096;
const TRIES_AT_A_GROWING_LIST: usize = 5;

/// The paths of the card's users, by pid. Each is asked for once, since that costs more than the rest of a read.
type Programs = BTreeMap<u32, String>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Answer {
    pub result: Result<Usage, ReadError>,
    /// The child exits after this answer.
    pub is_last: bool,
    /// Set only in the child's first answer.
    pub search: Option<Search>,
}

/// What the child saw when it looked for its card.
#[derive(Serialize, Deserialize)]
pub(crate) struct Search {
    pub is_confined: bool,
    pub is_found: bool,
    /// The device nodes of every card that answered.
    pub nodes: Nodes,
}

/// Reads the card once for each line of standard input, and opens none of `denied_nodes`.
pub fn serve(gpu: &Gpu, denied_nodes: &[PathBuf]) -> io::Result<()> {
    let is_confined = nodes::deny(denied_nodes);
    let nvml = Nvml::init().map_err(read_error);
    let device = nvml.as_ref().map_err(Clone::clone).and_then(|it| find(it, gpu, is_confined));
    let mut search = nvml.as_ref().ok().map(|nvml| Search {
        is_confined,
        is_found: device.is_ok(),
        nodes: nodes_of_cards(nvml),
    });
    let mut programs = Programs::new();
    for request in io::stdin().lines() {
        request?;
        let device = device.as_ref().map_err(Clone::clone);
        let result = device.and_then(|device| read(gpu, device, &mut programs));
        // A child that has another card open exits, since it would keep that card from being reset
        // after an evacuation.
        let is_last = result.is_err() || nodes::open_nodes().len() > 1;
        let answer = Answer { result, is_last, search: search.take() };
        writeln!(io::stdout(), "{}", serde_json::to_string(&answer)?)?;
        if is_last {
            break;
        }
    }
    Ok(())
}

fn nodes_of_cards(nvml: &Nvml) -> Nodes {
    Nodes::of((0..nvml.device_count().unwrap_or(0)).filter_map(|index| {
        let device = nvml.device_by_index(index).ok()?;
        Some((device.minor_number().ok()?, Gpu(device.uuid().ok()?)))
    }))
}

/// Goes by index, because a lookup by UUID may fail when any card is lost.
fn find<'a>(nvml: &'a Nvml, gpu: &Gpu, is_confined: bool) -> Result<Device<'a>, ReadError> {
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
            // NVML's manual lets it count a card that it may not open.
            Err(NvmlError::NoPermission) if is_confined => {}
            Err(other) => doubt = Some(read_error(other)),
        }
    }
    Err(doubt.unwrap_or_else(|| read_error(NvmlError::GpuLost)))
}

fn read(gpu: &Gpu, device: &Device, programs: &mut Programs) -> Result<Usage, ReadError> {
    let recovery_action = recovery_action(device);
    match figures(gpu, device, programs) {
        Ok(usage) => Ok(Usage { recovery_action, ..usage }),
        Err(NvmlError::ResetRequired) => Ok(Usage {
            recovery_action: recovery_action.or(Some("Reset".into())),
            ..Usage::without_figures(gpu.clone())
        }),
        Err(error) => Err(read_error(error)),
    }
}

fn figures(gpu: &Gpu, device: &Device, programs: &mut Programs) -> Result<Usage, NvmlError> {
    // This is the call's second version, which like `nvidia-smi` leaves reserved memory out of `used`.
    let memory = if_supported(device.memory_info())?;
    let mode = if_supported(device.compute_mode())?;
    let mut processes = BTreeMap::new();
    for list in [Device::running_compute_processes, Device::mps_running_compute_processes] {
        processes.extend(process_list(|| list(device))?.into_iter().map(|it| (it.pid, it)));
    }
    programs.retain(|pid, _| processes.contains_key(pid));
    Ok(Usage {
        used_bytes: memory.as_ref().map(|memory| memory.used.next_multiple_of(MIB)),
        total_bytes: memory.map(|memory| memory.total / MIB * MIB),
        is_exclusive: matches!(
            mode,
            Some(ComputeMode::ExclusiveProcess | ComputeMode::ExclusiveThread)
        ),
        users: processes.values().filter_map(|it| user(device.nvml(), it, programs)).collect(),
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

fn user(nvml: &Nvml, process: &ProcessInfo, programs: &mut Programs) -> Option<User> {
    let bytes = match process.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => Some(bytes / MIB * MIB),
        UsedGpuMemory::Unavailable => None,
    };
    let pid = process.pid;
    if !programs.contains_key(&pid) {
        programs.extend(nvml.sys_process_name(pid, LONGEST_PROGRAM_PATH).map(|path| (pid, path)));
    }
    let path = programs.get(&pid).map_or("[Not Found]", String::as_str);
    User::new(pid.try_into().unwrap_or(0), path, bytes)
}

/// The recovery action that the driver asks for, in `nvidia-smi`'s words. Drivers before 570 refuse
/// the field.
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

/// Turns `NotSupported` into `None`, since an Orin supports few of the queries.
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
