//! Compares the memory limit that was asked for with the one in force.

mod syntax;

use mps_shim_protocol::share::Terms;

use super::check::Outlook::WrongSettings;
use super::check::{Check, Id};
use super::progress::SeenGpu;
use super::setting;
use syntax::{Device, Limit, MIB};

pub use syntax::parse;

pub const VARIABLE: &str = mps_shim_protocol::MEMORY_LIMIT_VARIABLE;
const FORM: &str = "write DEVICE=SIZE with a whole number of G or M, as in 0=2G or \
                    0=1536M,1=4G; DEVICE is a UUID, or counts this process's GPUs from 0";

/// More than any empty context takes.
const ROOMY: u64 = 1024 * MIB;

/// Whether only a context can show that the limit does what it says.
pub(super) fn needs_a_context() -> bool {
    let is_mig = |device: &Device| matches!(device, Device::Uuid(uuid) if uuid.starts_with("MIG-"));
    let limits = setting(VARIABLE).and_then(|text| parse(&text).ok()).unwrap_or_default();
    limits.iter().any(|limit| limit.bytes < ROOMY || !limit.has_unit || is_mig(&limit.device))
}

/// Checks the limit on these GPUs. With no GPUs, only its syntax is checked.
pub(super) fn check(gpus: &[SeenGpu]) -> Check {
    let id = Id::MemoryLimit;
    let in_force: String = gpus.iter().filter_map(room_on).collect();
    let Some(text) = setting(VARIABLE) else {
        return id.pass(format!(
            "not set here, so only the daemon's default applies, which is per process, and any budget{in_force}"
        ));
    };
    let wrong = |why: String| id.fail(WrongSettings, format!("{VARIABLE}={text:?} {why}"), FORM);
    let limits = match parse(&text) {
        Ok(limits) => limits,
        Err(misread) => return wrong(misread.to_string()),
    };
    if let Some(why) = limits.iter().find_map(|limit| why_ignored(limit, gpus)) {
        return wrong(why);
    }

    let asked = limits.iter().map(|limit| format!("{} on {}", size(limit.bytes), limit.device));
    let detail = format!(
        "{}, per process and not per container{in_force}",
        asked.collect::<Vec<_>>().join(" and ")
    );
    let is_limited = |gpu: &SeenGpu| {
        limits.iter().filter_map(|limit| find(&limit.device, gpus)).any(|it| it.uuid == gpu.uuid)
    };
    if let Some(gpu) = gpus.iter().find(|gpu| !is_limited(gpu)) {
        id.warn(
            format!("{detail}; {VARIABLE} sets no limit on {}", gpu.uuid),
            "add an entry for it",
        )
    } else if limits.iter().any(|limit| !limit.has_unit) {
        id.warn(format!("{detail}; a bare number in {VARIABLE} is MiB"), "add the unit, M or G")
    } else {
        id.pass(detail)
    }
}

/// For the log: the limit on each GPU, if the daemon's `--memory-limit` or the tenant's budget is
/// lower on any than what the tenant's own variable asks for.
pub(super) fn set_by_daemon(terms: &Terms) -> Option<String> {
    let limits = [
        (terms.process_limit_bytes, "the daemon's --memory-limit"),
        (terms.budget_bytes, "the budget"),
    ];
    let (cap, source) =
        limits.into_iter().filter_map(|(bytes, name)| Some((bytes?, name))).min()?;
    let own = |(ordinal, gpu)| on_gpu(&setting(VARIABLE)?, ordinal, Some(gpu));
    let own: Vec<_> = terms.gpus.iter().enumerate().map(own).collect();
    let on_each = own
        .iter()
        .enumerate()
        .map(|(ordinal, own)| format!("{} on device {ordinal}", size(own.unwrap_or(cap).min(cap))));
    let in_force = on_each.collect::<Vec<_>>().join(" and ");
    (own.iter().any(|own| own.is_none_or(|own| own > cap)))
        .then(|| format!("{in_force}, which {source} allows any one process"))
}

/// What is wrong with the limit of a client whose entrypoint may have changed it, with the remedy.
pub fn complaint(text: Option<&str>, gpus: &[mps_shim_protocol::Gpu]) -> Option<String> {
    let Some(text) = text.filter(|text| !text.trim().is_empty()) else {
        return setting(VARIABLE).map(|_| format!("{VARIABLE} did not reach it; pass it on"));
    };
    let seen = |uuid| SeenGpu { uuid, name: String::new(), under_mps: None, context: None };
    let gpus: Vec<_> = gpus.iter().cloned().map(seen).collect();
    let why = match parse(text) {
        Ok(limits) => limits.iter().find_map(|limit| why_ignored(limit, &gpus))?,
        Err(misread) => misread.to_string(),
    };
    Some(format!("{VARIABLE}={text} {why}; {FORM}"))
}

/// What this value of the variable allows a process on its GPU with this ordinal.
pub fn on_gpu(text: &str, ordinal: usize, gpu: Option<&mps_shim_protocol::Gpu>) -> Option<u64> {
    let is_it = |limit: &Limit| match &limit.device {
        Device::Index(index) => *index == ordinal,
        Device::Uuid(start) => {
            gpu.is_some_and(|it| it.0.to_lowercase().starts_with(&start.to_lowercase()))
        }
    };
    parse(text).ok()?.into_iter().find(is_it).map(|limit| limit.bytes)
}

/// For a probe that ran out of memory with the limit, and did not without it.
pub(super) fn too_small(text: &str, error: &str) -> Check {
    Id::MemoryLimit.fail(
        WrongSettings,
        format!("{VARIABLE}={text:?} is too small for even an empty context: {error}"),
        "raise it; a context takes several hundred MiB, which count against the limit",
    )
}

fn why_ignored(limit: &Limit, gpus: &[SeenGpu]) -> Option<String> {
    if gpus.is_empty() {
        return None;
    }
    let Some(gpu) = find(&limit.device, gpus) else {
        return Some(format!(
            "names {}, which is absent, so the driver would silently ignore all of it; this \
             process sees {}",
            limit.device,
            super::visible_devices::list(gpus)
        ));
    };
    let context = gpu.context.as_ref()?;
    let (asked, uuid) = (size(limit.bytes), &gpu.uuid);
    if context.free_bytes > limit.bytes {
        let free = size(context.free_bytes);
        Some(format!("is not in force: it asks for {asked}, yet {free} is free on {uuid}"))
    } else if !limit.has_unit && limit.bytes > context.total_bytes {
        Some(format!("is read as {asked}, which is more than {uuid} has, so it limits nothing"))
    } else {
        None
    }
}

fn find<'a>(device: &Device, gpus: &'a [SeenGpu]) -> Option<&'a SeenGpu> {
    match device {
        Device::Index(index) => gpus.get(*index),
        // The driver gives a MIG instance its parent's UUID, so only the free memory can tell.
        Device::Uuid(uuid) if uuid.starts_with("MIG-") => gpus.first(),
        Device::Uuid(start) => {
            gpus.iter().find(|gpu| gpu.uuid.0.to_lowercase().starts_with(&start.to_lowercase()))
        }
    }
}

/// Describes the memory that a process can allocate: the least of its own limit, the daemon's limit
/// and what the neighbours leave.
fn room_on(gpu: &SeenGpu) -> Option<String> {
    let context = gpu.context.as_ref()?;
    Some(format!(
        "; in force now, a process can allocate {} beyond its context on {} (of {})",
        size(context.free_bytes),
        gpu.uuid,
        size(context.total_bytes)
    ))
}

fn size(bytes: u64) -> String {
    format!("{} MiB", bytes / MIB)
}
