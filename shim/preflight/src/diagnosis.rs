//! Turns the way a probe ended into checks, given that the daemon is there.

use std::time::Duration;

use mps_shim_protocol::Code;

use super::check::Outlook::{Lasting, MayPass};
use super::check::{Check, Id};
use super::probe::{CannotProbe, End, Probe};
use super::progress::{DriverError, Progress};
use super::{driver, memory_limit, setting, visible_devices};

const NOT_PERMITTED: Code = Code(800);

pub(super) fn attached(seen: &Progress) -> Vec<Check> {
    let under_mps = match seen.under_mps() {
        Some(_) => Id::UnderMps.pass("the driver confirms it for each GPU"),
        None => Id::UnderMps.warn(
            "the daemon answers and the probe ran, but a driver before CUDA 12.3 cannot confirm \
             that it ran under MPS",
            "upgrade the driver, or look for the workload in the daemon's get_client_list",
        ),
    };
    let kernel = match seen.gpus.iter().find_map(|gpu| gpu.context.as_ref()?.no_compiler) {
        None => Id::Kernel.pass("one ran on each visible GPU"),
        Some(code) => Id::Kernel.warn(
            format!("contexts work, but the heartbeat kernel cannot be compiled: {code}"),
            "unset CUDA_DISABLE_PTX_JIT, and mount the driver's libnvidia-ptxjitcompiler",
        ),
    };
    vec![
        visible_devices::check(&seen.gpus),
        Id::ServerUser.pass("the server accepts this user"),
        Id::SharedMemory.pass("this driver works with this /dev/shm"),
        Id::ServerState.pass("it takes new clients"),
        Id::ClientLimit.pass("there is room for a client"),
        under_mps,
        kernel,
    ]
}

pub(super) fn outside_mps(daemon_answers: bool) -> Check {
    let detail = "CUDA works here, but outside MPS, so no MPS limit would apply";
    if !daemon_answers {
        return Id::UnderMps.fail(MayPass, detail, "mend the pipe directory and its daemon first");
    }
    Id::UnderMps.fail(
        MayPass,
        format!("{detail}, although the daemon answers"),
        "name the daemon's directory in CUDA_MPS_PIPE_DIRECTORY, and check that the daemon serves \
         this GPU and comes from the same driver version",
    )
}

/// Explains the error codes that only an MPS server gives. They prove that its control daemon
/// answers.
pub(super) fn turned_away(error: &DriverError) -> Option<Check> {
    let text = &error.text;
    Some(match error.code? {
        Code::MPS_NOT_READY => Id::ServerState.fail(
            MayPass,
            format!("the server is in FAULT after a GPU fault, or is still starting: {text}"),
            "end every client that was attached at the fault, idle ones too; `mps-shim daemon` \
             names them in its log",
        ),
        Code::MPS_CLIENT_LIMIT => Id::ClientLimit.fail(
            MayPass,
            format!("the server is full: {text}"),
            "stop a tenant or use another GPU; each CUDA context takes one of about 48 slots",
        ),
        Code::MPS_CONNECTION_LIMIT => Id::ClientLimit.fail(
            MayPass,
            format!("the server has no hardware connections left: {text}"),
            "stop a tenant, or lower CUDA_DEVICE_MAX_CONNECTIONS in the tenants",
        ),
        _ => return None,
    })
}

/// Explains the driver's error. Where a variable may be to blame, a second probe without it settles
/// the matter.
pub(super) async fn refused(
    probe: &Probe,
    patience: Duration,
    seen: &Progress,
    error: &DriverError,
) -> Result<Check, CannotProbe> {
    let text = &error.text;
    Ok(match error.code {
        Some(Code::NO_DEVICE | Code::INVALID_DEVICE) => {
            if let Some(value) = visible_devices::value() {
                let probe = Probe { init_only: true, ..probe.unsetting(visible_devices::VARIABLE) };
                let attempt = probe.run(patience).await?;
                if matches!(attempt.end, End::Attached) {
                    return Ok(visible_devices::names_none(&value, text, &attempt.seen.gpus));
                }
            }
            driver::no_gpu(text)
        }
        Some(Code::OUT_OF_MEMORY) => {
            if let Some(value) = setting(memory_limit::VARIABLE) {
                let attempt = probe.unsetting(memory_limit::VARIABLE).run(patience).await?;
                if matches!(attempt.end, End::Attached) {
                    return Ok(memory_limit::too_small(&value, text));
                }
            }
            Id::Kernel.fail(
                MayPass,
                format!("there is no room for a context: {text} {}", seen.place()),
                "free memory on the GPU, or raise the daemon's default memory limit",
            )
        }
        Some(Code::MPS_CONNECTION_FAILED | Code::MPS_CALL_FAILED) => Id::ServerState.fail(
            MayPass,
            format!("the daemon answers, but its server cannot be reached: {text}"),
            "read the daemon's log; a server fails to start when its GPU is taken, and a daemon \
             that is not root serves only its own uid",
        ),
        Some(Code::DEVICE_UNAVAILABLE) => Id::Kernel.fail(
            MayPass,
            format!("the GPU is taken: {text} {}", seen.place()),
            "end the process outside MPS that holds the GPU in exclusive mode",
        ),
        Some(NOT_PERMITTED) => Id::Driver.fail(
            Lasting,
            format!("this process lacks permission to use the GPU: {text} {}", seen.place()),
            "let its user open /dev/nvidia* (often through the group `video`), and check the \
             container's device rules and its seccomp, AppArmor or SELinux profile",
        ),
        _ => Id::Kernel.fail(
            MayPass,
            format!("{text} {}", seen.place()),
            "read the daemon's log, and look for Xid lines in the host's kernel log",
        ),
    })
}
