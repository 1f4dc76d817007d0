//! The driver takes a thread percentage that it cannot use as no limit, and says nothing.

use mps_shim_mps::limits::thread_percentage;

use super::check::{Check, Id, Outlook};
use super::progress::SeenGpu;
use super::setting;

pub const VARIABLE: &str = mps_shim_protocol::THREAD_PERCENTAGE_VARIABLE;

pub(super) fn check(gpus: &[SeenGpu]) -> Check {
    let id = Id::ThreadPercentage;
    let in_force: String = gpus
        .iter()
        .filter_map(|gpu| Some((&gpu.uuid, gpu.context.as_ref()?.multiprocessors)))
        .map(|(uuid, count)| format!("; a process gets {count} multiprocessors on {uuid}"))
        .collect();
    let Some(text) = setting(VARIABLE) else {
        return id.pass(format!("not set here, so the daemon's default applies{in_force}"));
    };
    match thread_percentage(&text) {
        Ok(share) if share < 1.0 => id.warn(
            format!("{VARIABLE}={text:?} is {share}% of the GPU, not a fraction of it{in_force}"),
            "write a percentage: 50 for half",
        ),
        Ok(share) => id.pass(format!("{share}% per process{in_force}")),
        Err(why) => id.fail(
            Outlook::WrongSettings,
            format!("{VARIABLE}={text:?} {why}"),
            "give a number above 0 and at most 100, such as 50, or unset it",
        ),
    }
}
