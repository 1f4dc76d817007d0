//! Whether there is a real driver library, and one that matches the kernel module.

use std::fs;

use mps_shim_protocol::Code;

use super::check::{Check, Id, Outlook};
use super::progress::{DriverError, Library, Progress};

const TOO_OLD_A_MODULE: Code = Code(35);
const GIVE_GPU: &str = "give the container a GPU through the NVIDIA runtime (docker run --gpus), \
                        with the `compute` driver capability; on a host, install the driver";

/// `None` if the probe did not get far enough to tell.
pub(super) fn check(seen: &Progress) -> Option<Check> {
    let broken = |detail: String, fix| Some(Id::Driver.fail(Outlook::Lasting, detail, fix));
    let Some(library) = &seen.library else {
        return broken(format!("there is no driver: {}", seen.error.as_ref()?.text), GIVE_GPU);
    };
    let name = describe(library);
    match &seen.error {
        Some(DriverError { code: Some(Code::STUB_LIBRARY), text }) => broken(
            format!("{name} is the toolkit's stub library, not a driver: {text}"),
            "take the stubs directory out of LD_LIBRARY_PATH and the loader's cache, and remove \
             any libcuda.so.1 link to it",
        ),
        Some(DriverError { code: None, text }) => broken(
            format!("{name} is a stub library, or too old: {text}"),
            "remove that copy, so that the host's own libcuda.so.1 is found, or upgrade the driver",
        ),
        Some(DriverError {
            code: Some(Code::DRIVER_MISMATCH | Code::COMPAT_UNSUPPORTED | TOO_OLD_A_MODULE),
            text,
        }) => broken(
            format!("{name} does not match the kernel module{}: {text}", module_version()),
            "remove the image's own libcuda (often in a `compat` directory); after a driver \
             upgrade, reboot the host",
        ),
        _ => Some(Id::Driver.pass(name)),
    }
}

/// For a driver that finds no GPU, whatever `CUDA_VISIBLE_DEVICES` says.
pub(super) fn no_gpu(error: &str) -> Check {
    let detail = format!("the driver finds no GPU, or none that the daemon serves: {error}");
    Id::Driver.fail(Outlook::MayPass, detail, format!("{GIVE_GPU}; it must be the daemon's GPU"))
}

fn describe(library: &Library) -> String {
    let path = library.path.as_deref().unwrap_or(mps_shim_probe::LIBRARY);
    match library.cuda_version {
        Some(version) => format!("{path:?} (CUDA {}.{})", version / 1000, version % 1000 / 10),
        None => format!("{path:?}"),
    }
}

fn module_version() -> String {
    let version = fs::read_to_string("/sys/module/nvidia/version");
    version.map(|version| format!(" ({})", version.trim())).unwrap_or_default()
}
