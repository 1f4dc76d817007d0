//! Signs that the GPU itself is in trouble: an Xid in the kernel log, or a call for recovery.

use std::collections::HashSet;

use mps_shim_console::exit::{Exit, Failure};
use mps_shim_mps::tool::ask;
use mps_shim_protocol::Gpu;
use serde::Serialize;
use tokio::process::Command;

use crate::{Method, PATIENCE};

/// What the faults of `--method fault` log when all goes well.
const EXPECTED_OF_A_FAULT: [u32; 4] = [13, 31, 43, 45];

#[derive(Default, Serialize)]
pub struct Health {
    pub new_xids: Vec<String>,
    /// Why the kernel log could not be read.
    pub kernel_log_unread: Option<String>,
    /// The GPU's recovery action, as `nvidia-smi` last gave it. Drivers before 570 have none.
    pub recovery_action: Option<String>,
    #[serde(skip)]
    known_xids: HashSet<String>,
}

impl Health {
    /// Refuses a GPU that is in trouble already.
    pub async fn before(gpu: &Gpu) -> Result<Self, Failure> {
        let mut health = Self::default();
        match xids().await {
            Ok(xids) => health.known_xids.extend(xids),
            Err(reason) => health.kernel_log_unread = Some(reason),
        }
        health.check_recovery_action(gpu).await.map(|()| health)
    }

    pub async fn check_kernel_log(&mut self, method: Method) -> Result<(), Failure> {
        if self.kernel_log_unread.is_some() {
            return Ok(());
        }
        let mut new = xids().await.map_err(|reason| {
            let reason = self.kernel_log_unread.insert(reason);
            Failure::new(
                Exit::MpsUnavailable,
                format!("cannot read the kernel log any more: {reason}"),
            )
        })?;
        new.retain(|line| self.known_xids.insert(line.clone()));
        self.new_xids.extend_from_slice(&new);
        let is_expected = |line: &str| {
            method == Method::Fault
                && number(line).is_some_and(|xid| EXPECTED_OF_A_FAULT.contains(&xid))
        };
        let Some(line) = new.iter().find(|line| !is_expected(line)) else { return Ok(()) };
        let message = format!(
            "the drill has stopped, since the kernel logged {line:?}; look that Xid up in NVIDIA's \
             catalogue before tenants return"
        );
        Err(Failure::new(Exit::MpsUnavailable, message))
    }

    pub async fn check_recovery_action(&mut self, gpu: &Gpu) -> Result<(), Failure> {
        let query = ["--query-gpu=uuid,gpu_recovery_action", "--format=csv,noheader"];
        let table = ask(Command::new("nvidia-smi").args(query), "", 2 * PATIENCE).await;
        let table = table.unwrap_or_default();
        let action = table.lines().find_map(|row| row.strip_prefix(&gpu.0)?.strip_prefix(','));
        let is_known = |action: &&str| !["[N/A]", "N/A", "[Not Supported]"].contains(action);
        self.recovery_action = action.map(str::trim).filter(is_known).map(Into::into);
        match &self.recovery_action {
            Some(action) if !action.eq_ignore_ascii_case("none") => {
                let message = format!(
                    "nvidia-smi gives {action:?} as this GPU's recovery action; see to that before \
                     the GPU is used again"
                );
                Err(Failure::new(Exit::MpsUnavailable, message))
            }
            _ => Ok(()),
        }
    }
}

async fn xids() -> Result<Vec<String>, String> {
    let log = ask(&mut Command::new("dmesg"), "", PATIENCE).await.map_err(|error| error.cause())?;
    Ok(log.lines().filter(|line| line.contains("NVRM: Xid")).map(Into::into).collect())
}

/// From `NVRM: Xid (PCI:0000:53:00): 31, pid=9, …`.
fn number(line: &str) -> Option<u32> {
    line.split_once("): ")?.1.split(',').next()?.parse().ok()
}
