//! Whether the agent, the escrow and the drain can work here. Without them a workload still runs.

use std::fs;

use super::check::{Check, Id};
use super::progress::Progress;

/// The CUDA version of driver 535.
const FIRST_WITH_ESCROW: i32 = 12020;
const MM_PARAMETER: &str = "/sys/module/nvidia_uvm/parameters/uvm_enable_va_space_mm";

pub(super) fn check(seen: &Progress) -> [Check; 3] {
    [agent(seen), escrow(seen), drain(seen)]
}

fn agent(seen: &Progress) -> Check {
    if seen.agent_loaded {
        return Id::Agent.pass("the driver loads it");
    }
    Id::Agent.warn(
        "the driver did not load the agent, so a client that dies can hurt its neighbours",
        "give the shim a writable /tmp or TMPDIR that is mounted without noexec and that the \
         workload's user can read",
    )
}

fn escrow(seen: &Progress) -> Check {
    let unavailable =
        |why: &str, fix| Id::Escrow.warn(format!("escrow is not available: {why}"), fix);
    let version = seen.library.as_ref().and_then(|library| library.cuda_version);
    let descriptors = seen.uvm_descriptors.len();
    if version.is_some_and(|version| version < FIRST_WITH_ESCROW) {
        unavailable("the driver is older than 535", "upgrade the driver to 535 or later")
    } else if fs::read_to_string(MM_PARAMETER).is_ok_and(|value| value.trim() == "0") {
        unavailable(
            "the nvidia_uvm module has uvm_enable_va_space_mm=0",
            "load the module with uvm_enable_va_space_mm=1",
        )
    } else if descriptors == 0 {
        unavailable(
            "the driver has no /dev/nvidia-uvm descriptor open",
            "give the container /dev/nvidia-uvm; where the platform has none, stop tenants only \
             through the shim",
        )
    } else if descriptors == 1 {
        unavailable(
            "the driver has one /dev/nvidia-uvm descriptor open, but escrow needs two",
            "use driver 535 or later, and load nvidia_uvm with uvm_enable_va_space_mm=1",
        )
    } else {
        Id::Escrow.pass(format!(
            "the driver has {descriptors} UVM descriptors to hold; `mps-shim drill` proves the effect"
        ))
    }
}

fn drain(seen: &Progress) -> Check {
    if seen.library.as_ref().is_some_and(|library| library.records_contexts) {
        return Id::Drain.pass("the driver has cuCtxRecordEvent");
    }
    Id::Drain.warn(
        "the full drain is not available, as the driver has no cuCtxRecordEvent; a stop may have \
         to freeze a client and take its whole timeout",
        "upgrade the driver to 555 (CUDA 12.5) or later",
    )
}
