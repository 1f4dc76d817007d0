//! The simulated machine, as the environment describes it.

use std::env;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub const GPU_NAME: &str = "Simulated GPU (no hardware)";
pub const MAX_GPUS: usize = 16;
pub const MEMORY_MIB: u64 = 81_920;
pub const MULTIPROCESSORS: u64 = 132;

/// A GPU, by its index on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Gpu(pub usize);

impl Gpu {
    pub fn uuid(self) -> String {
        let prefix = match card() {
            Card::Whole => "GPU-",
            Card::Mig => "MIG-",
            Card::Orin => "",
        };
        format!("{prefix}{}", self.digits())
    }

    fn digits(self) -> String {
        format!("51a0{0:04x}-0000-4000-8000-{0:012x}", self.0)
    }

    pub fn uuid_bytes(self) -> [u8; 16] {
        let digits = self.digits().replace('-', "");
        u128::from_str_radix(&digits, 16).expect("a UUID is hexadecimal").to_be_bytes()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Card {
    Whole,
    /// The GPUs are the instances of one card.
    Mig,
    Orin,
}

pub fn card() -> Card {
    match setting::<String>("MPS_SIM_CARD").as_deref() {
        None => Card::Whole,
        Some("mig") => Card::Mig,
        Some("orin") => Card::Orin,
        Some(other) => panic!("MPS_SIM_CARD is mig or orin, not {other}"),
    }
}

/// A variable's value, unless it is unset or empty. A mistyped one must not pass for the default.
pub fn setting<T: FromStr>(name: &str) -> Option<T> {
    let text = env::var(name).ok().filter(|text| !text.is_empty())?;
    Some(text.parse().unwrap_or_else(|_| panic!("the simulator cannot read {name}={text}")))
}

pub fn is_on(name: &str) -> bool {
    setting::<u8>(name).is_some_and(|value| value != 0)
}

pub fn gpus() -> Vec<Gpu> {
    let count = setting("MPS_SIM_GPUS").unwrap_or(1);
    assert!(count <= MAX_GPUS, "MPS_SIM_GPUS can be at most {MAX_GPUS}");
    (0..count).map(Gpu).collect()
}

/// The position in `among` of the GPU that an index, a UUID or the start of one names.
pub fn find(among: &[Gpu], name: &str) -> Option<usize> {
    let name = name.trim();
    if let Ok(index) = name.parse() {
        return (index < among.len()).then_some(index);
    }
    let mut matches = (0..among.len()).filter(|&index| among[index].uuid().starts_with(name));
    let has_prefix = name.starts_with("GPU-") || name.starts_with("MIG-");
    matches.next().filter(|_| has_prefix && matches.next().is_none())
}

/// Applies `CUDA_VISIBLE_DEVICES`, whose list ends at the first entry that names nothing.
pub fn visible(among: &[Gpu]) -> Vec<Gpu> {
    match env::var("CUDA_VISIBLE_DEVICES") {
        Ok(list) => list.split(',').map_while(|name| Some(among[find(among, name)?])).collect(),
        Err(_) => among.to_vec(),
    }
}

pub fn cuda_version() -> i32 {
    setting("MPS_SIM_CUDA_VERSION").unwrap_or(13_000)
}

pub fn driver_version() -> String {
    setting("MPS_SIM_DRIVER_VERSION").unwrap_or_else(|| "580.0.0".into())
}

pub fn driver_major() -> u32 {
    driver_version().split('.').next().and_then(|major| major.parse().ok()).unwrap_or(0)
}

pub fn pipe_directory() -> PathBuf {
    setting("CUDA_MPS_PIPE_DIRECTORY").unwrap_or_else(|| "/tmp/nvidia-mps".into())
}

/// Equal in two processes if they see the same `/dev/shm`.
pub fn shared_memory_identity() -> Option<(u64, u64)> {
    fs::metadata("/dev/shm").ok().map(|found| (found.dev(), found.ino()))
}
