//! A tenant's share as options, and as the variables by which the driver and frameworks keep to it.

use std::env;

use mps_shim_console::exit::{Exit, Failure};
use mps_shim_mps::limits::{self, CONTEXT_BYTES};
use mps_shim_protocol::share::{Priority, Share, Terms};
use mps_shim_protocol::{
    Gpu, MEMORY_LIMIT_VARIABLE, OwnLimits, PRIORITY_VARIABLE, THREAD_PERCENTAGE_VARIABLE,
};

use crate::progress::SeenGpu;
use crate::{memory_limit, setting};

const FRACTION_VARIABLE: &str = "MPS_SHIM_GPU_MEMORY_FRACTION";
/// JAX refuses to start if both are set. Programs that set one themselves mostly set the first.
const JAX_FRACTIONS: [&str; 2] = ["XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"];
/// Memory that is kept out of a framework's pool, for the context and for the code that libraries
/// such as cuBLAS and cuDNN load into it.
const BESIDE_THE_POOL: u64 = 1 << 30;
/// MPS's "below normal".
const LOW_PRIORITY: &str = "1";

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The memory budget of all of the tenant's processes together on each GPU, such as 8G [default: none]
    #[arg(long, env = "MPS_SHIM_GPU_MEMORY", value_name = "SIZE", value_parser = limits::budget)]
    gpu_memory: Option<u64>,
    /// `high` runs on an MPS server that only such tenants share, and `low` yields to other tenants
    #[arg(long, env = "MPS_SHIM_PRIORITY", value_name = "high|normal|low", default_value = "normal", value_parser = limits::priority)]
    priority: Priority,
    /// The part of the GPU's multiprocessors that each process may use, such as 25 [default: all]
    #[arg(long, env = "MPS_SHIM_GPU_SHARE", value_name = "PERCENT", value_parser = limits::share)]
    gpu_share: Option<f64>,
}

impl Options {
    pub fn resolve(&self) -> Result<Share, Failure> {
        match self.gpu_memory.and_then(limits::why_too_small) {
            Some(why) => Err(Failure::new(Exit::WrongSettings, why)),
            None => Ok(Share {
                budget_bytes: self.gpu_memory,
                priority: self.priority,
                share_percent: self.gpu_share,
            }),
        }
    }
}

/// A tenant's share, with what is known of the GPUs that it applies to.
#[derive(Clone, Default)]
pub struct Limits {
    pub share: Share,
    gpus: Vec<Gpu>,
    /// The value of `CUDA_VISIBLE_DEVICES` when `gpus` was listed.
    listed_under: Option<String>,
    total_bytes: Option<u64>,
    process_limit_bytes: Option<u64>,
}

impl Limits {
    /// `seen` lists the GPUs that a probe has seen from this process's environment.
    pub fn new(share: Share, seen: &[SeenGpu]) -> Self {
        Self {
            share,
            gpus: seen.iter().map(|it| it.uuid.clone()).collect(),
            listed_under: OwnLimits::from(|name| env::var_os(name)).visible_devices,
            total_bytes: seen.iter().filter_map(|it| Some(it.context.as_ref()?.total_bytes)).max(),
            process_limit_bytes: None,
        }
    }

    /// Applies the daemon's terms, which override what a probe has seen and may add a default
    /// budget.
    pub fn under(self, terms: Option<Terms>) -> Self {
        let Some(terms) = terms else { return self };
        Self {
            share: Share {
                budget_bytes: terms.budget_bytes.or(self.share.budget_bytes),
                ..self.share
            },
            gpus: terms.gpus,
            listed_under: None,
            total_bytes: terms.total_bytes.or(self.total_bytes),
            process_limit_bytes: terms.process_limit_bytes,
        }
    }

    pub fn bind_processes(&self) -> bool {
        let Share { budget_bytes, priority, share_percent } = self.share;
        budget_bytes.is_some() || share_percent.is_some() || priority == Priority::Low
    }

    /// The variables that make the driver enforce the share in a process. Where the process has set
    /// a lower limit of its own, that limit stays.
    pub fn driver_variables(&self, own: &OwnLimits) -> Vec<(String, String)> {
        let entry = |(ordinal, bytes): (usize, u64)| format!("{ordinal}={}M", bytes >> 20);
        let memory = self
            .caps(own)
            .map(|caps| caps.into_iter().enumerate().map(entry).collect::<Vec<_>>().join(","));
        let own_share =
            own.thread_percentage.as_deref().and_then(|it| limits::thread_percentage(it).ok());
        let share =
            self.share.share_percent.map(|share| share.min(own_share.unwrap_or(share)).to_string());
        let priority = (self.share.priority == Priority::Low).then(|| LOW_PRIORITY.into());
        let all = [
            (MEMORY_LIMIT_VARIABLE, memory),
            (THREAD_PERCENTAGE_VARIABLE, share),
            (PRIORITY_VARIABLE, priority),
        ];
        all.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
    }

    /// The variables for a child of this process. They include a memory fraction, since frameworks
    /// size themselves by the card's total memory, which no limit changes.
    pub fn workload_variables(&self) -> Vec<(String, String)> {
        let own = OwnLimits::from(|name| env::var_os(name));
        let mut variables = self.driver_variables(&own);
        let cap = self.caps(&own).into_iter().flatten().min();
        if let Some((cap, total)) = cap.zip(self.total_bytes) {
            let fraction = pool_fraction(cap.min(self.process_limit_bytes.unwrap_or(cap)), total);
            let for_jax = JAX_FRACTIONS
                .iter()
                .all(|name| setting(name).is_none())
                .then_some(JAX_FRACTIONS[0]);
            variables.extend(
                for_jax
                    .into_iter()
                    .chain([FRACTION_VARIABLE])
                    .map(|name| (name.into(), fraction.clone())),
            );
        }
        variables
    }

    /// The memory cap on each GPU that the process sees. The driver ignores a limit that names any
    /// other GPU.
    fn caps(&self, own: &OwnLimits) -> Option<Vec<u64>> {
        let budget = self.share.budget_bytes?;
        let visible = match &own.visible_devices {
            Some(list) if own.visible_devices != self.listed_under => self.named_in(list),
            _ => self.gpus.clone(),
        };
        let cap = |ordinal| {
            let text = own.memory_limit.as_deref()?;
            memory_limit::on_gpu(text, ordinal, visible.get(ordinal))
        };
        Some(
            (0..visible.len().max(1))
                .map(|ordinal| cap(ordinal).unwrap_or(budget).min(budget))
                .collect(),
        )
    }

    /// As in CUDA, the list ends at the first entry that names no GPU.
    fn named_in(&self, list: &str) -> Vec<Gpu> {
        let find = |name: &str| match name.parse::<usize>() {
            Ok(index) => self.gpus.get(index),
            Err(_) => self.gpus.iter().find(|gpu| {
                name.len() > 4 && gpu.0.to_lowercase().starts_with(&name.to_lowercase())
            }),
        };
        list.split(',').map_while(|name| find(name.trim())).cloned().collect()
    }
}

/// The part of the card that a framework can take as its pool, and still stay under the cap.
fn pool_fraction(cap: u64, total: u64) -> String {
    let usual = cap.saturating_sub(BESIDE_THE_POOL + cap / 32);
    let pool = usual.max(cap.saturating_sub(CONTEXT_BYTES) / 2).min(total);
    let ten_thousandths = (u128::from(pool) * 10_000 / u128::from(total.max(1))).clamp(1, 9999);
    format!("0.{ten_thousandths:04}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_visible_gpu_is_capped_and_a_lower_limit_stays() {
        let gpus = ["GPU-aaaa", "GPU-bbbb"].map(|it| Gpu(it.into())).into();
        let terms = Terms { budget_bytes: Some(8 << 30), gpus, ..Terms::default() };
        let limits = Limits::default().under(Some(terms));
        for (memory_limit, visible_devices, expected) in [
            (None, None, "0=8192M,1=8192M"),
            (Some("0=2G,1=20G"), None, "0=2048M,1=8192M"),
            (Some("GPU-bb=1G"), Some("1"), "0=1024M"),
            (Some("'0=2G'"), Some("gpu-BBBB, 7, 0"), "0=8192M"),
            (Some("5=1G"), Some("1,0"), "0=8192M,1=8192M"),
        ] {
            let (memory_limit, visible_devices) =
                (memory_limit.map(Into::into), visible_devices.map(Into::into));
            let own = OwnLimits { memory_limit, visible_devices, thread_percentage: None };
            assert_eq!(
                limits.driver_variables(&own),
                [(MEMORY_LIMIT_VARIABLE.into(), expected.into())]
            );
        }
    }

    #[test]
    fn a_pool_leaves_room_for_the_context() {
        let fractions =
            [640, 1024, 8192, 81_000].map(|cap: u64| pool_fraction(cap << 20, 80 << 30));
        assert_eq!(fractions, ["0.0001", "0.0023", "0.0843", "0.9453"]);
    }
}
