//! A GPU, or a MIG instance of one: what a control daemon is started for.

use std::ops::RangeInclusive;

use mps_shim_protocol::Gpu;
use serde::Serialize;

/// The driver versions whose log formats are known.
const KNOWN_DRIVERS: RangeInclusive<u32> = 535..=595;
const BARE_UUID_LENGTH: usize = 36;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Card {
    pub index: u32,
    pub uuid: Gpu,
    pub name: String,
    pub driver: String,
    #[serde(skip)]
    pub mig: Option<Mig>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mig {
    /// Its number among the instances of its GPU.
    pub device: u32,
    /// The instance's compute slices. `all_slices` is the total over all the instances of its GPU.
    pub slices: usize,
    pub all_slices: usize,
}

impl Card {
    /// `0`, or `0:1` for a MIG instance.
    pub fn alias(&self) -> String {
        match self.mig {
            Some(Mig { device, .. }) => format!("{}:{device}", self.index),
            None => self.index.to_string(),
        }
    }

    /// How many client contexts its MPS server takes. A GPU that is only partly cut into instances
    /// gives each fewer than this, which the server's log then tells.
    pub fn client_slots(&self) -> usize {
        let whole = if self.driver_major() >= Some(590) { 60 } else { 48 };
        self.mig.map_or(whole, |mig| whole * mig.slices / mig.all_slices.max(1))
    }

    /// A description of what the daemon cannot observe on this card, if anything.
    pub fn blind_spots(&self) -> Option<String> {
        let (first, last) = KNOWN_DRIVERS.into_inner();
        let is_known = self.driver_major().is_some_and(|major| KNOWN_DRIVERS.contains(&major));
        let driver = (!is_known).then(|| {
            format!(
                "driver {} is not among the known ones ({first} to {last}), so short faults and \
                 their culprits may go unseen",
                self.driver
            )
        });
        let mig =
            self.mig.map(|_| "a MIG instance's memory and outside users cannot be seen".into());
        driver.into_iter().chain(mig).reduce(|all, part| format!("{all}; {part}"))
    }

    fn driver_major(&self) -> Option<u32> {
        self.driver.split('.').next()?.parse().ok()
    }
}

/// Whether this is the whole UUID of a GPU or of a MIG instance.
pub fn is_uuid(text: &str) -> bool {
    let digits = bare_uuid(text);
    digits.len() == BARE_UUID_LENGTH && digits.chars().all(|it| it == '-' || it.is_ascii_hexdigit())
}

/// A UUID, or the start of one, without its prefix. An Orin's never has one.
pub fn bare_uuid(uuid: &str) -> &str {
    uuid.strip_prefix("GPU-").or(uuid.strip_prefix("MIG-")).unwrap_or(uuid)
}

pub(crate) fn is_mig(gpu: &Gpu) -> bool {
    gpu.0.starts_with("MIG-")
}

pub(crate) fn is_orin(gpu: &Gpu) -> bool {
    !is_mig(gpu) && !gpu.0.starts_with("GPU-")
}

/// The GPU's name in `CUDA_VISIBLE_DEVICES`. CUDA needs a UUID's prefix, which an Orin lacks. But
/// an Orin is its driver's only GPU, so index 0 names it.
pub(crate) fn cuda_name(gpu: &Gpu) -> &str {
    if is_orin(gpu) { "0" } else { &gpu.0 }
}
