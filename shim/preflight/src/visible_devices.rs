//! A daemon numbers its own GPUs from 0, so a host's index names another GPU here, or none.

use std::env;

use super::check::{Check, Id, Outlook};
use super::progress::SeenGpu;

pub(super) const VARIABLE: &str = "CUDA_VISIBLE_DEVICES";
const BY_UUID: &str =
    "name GPUs by UUID in CUDA_VISIBLE_DEVICES, or unset it to get all of the daemon's";

/// Unlike other variables, this one means something when empty: no GPU.
pub(super) fn value() -> Option<String> {
    env::var_os(VARIABLE).map(|value| value.to_string_lossy().into_owned())
}

pub(super) fn hides_all() -> bool {
    value().as_deref().is_some_and(hides_all_gpus)
}

/// The usual ways of asking for no GPU. Any other value that names none may be a mistake.
pub fn hides_all_gpus(value: &str) -> bool {
    let value = value.trim().trim_matches(['"', '\'']).to_ascii_lowercase();
    value.starts_with('-') || ["", "none", "void", "nodevfiles"].contains(&value.as_str())
}

pub(super) fn list(gpus: &[SeenGpu]) -> String {
    let described = gpus.iter().enumerate();
    let described = described.map(|(index, gpu)| format!("{index} = {} ({})", gpu.uuid, gpu.name));
    described.collect::<Vec<_>>().join(", ")
}

pub(super) fn check(gpus: &[SeenGpu]) -> Check {
    let (id, text, seen) = (Id::VisibleDevices, value().unwrap_or_default(), list(gpus));
    // A negative index is the usual way to end the list early.
    let named: Vec<_> = text
        .split(',')
        .map(str::trim)
        .take_while(|entry| !entry.is_empty() && !entry.starts_with('-'))
        .collect();
    if named.len() > gpus.len() {
        id.fail(
            Outlook::WrongSettings,
            format!(
                "{VARIABLE}={text:?} names {} GPUs, but this process gets only {seen}; the daemon \
                 renumbers its GPUs from 0",
                named.len()
            ),
            BY_UUID,
        )
    } else if named != ["0"] && named.iter().any(|entry| entry.parse::<u32>().is_ok()) {
        id.warn(
            format!(
                "{VARIABLE}={text:?} counts the daemon's GPUs, not the host's, and gives {seen}"
            ),
            BY_UUID,
        )
    } else {
        id.pass(seen)
    }
}

/// For a probe that found no GPU with the variable set, and found the GPUs in `daemons` without it.
pub(super) fn names_none(text: &str, error: &str, daemons: &[SeenGpu]) -> Check {
    Id::VisibleDevices.fail(
        Outlook::WrongSettings,
        format!(
            "{VARIABLE}={text:?} names no GPU of the daemon's, which renumbers its own from 0: \
             {}; {error}",
            list(daemons)
        ),
        BY_UUID,
    )
}
