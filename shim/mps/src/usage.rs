//! Each GPU's memory, and who has it, from `nvidia-smi`.

use mps_shim_protocol::Gpu;
use tokio::process::Command;

use super::card::{cuda_name, is_mig};
use super::gpus::DEADLINE;
use super::tool::{ToolError, ask};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Usage {
    pub gpu: Gpu,
    /// None on a GPU that has no memory of its own.
    pub used_bytes: Option<u64>,
    pub total_bytes: Option<u64>,
    /// Its compute mode allows no second server.
    pub is_exclusive: bool,
    /// All but MPS servers.
    pub users: Vec<User>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub pid: i32,
    pub program: String,
    pub bytes: Option<u64>,
}

impl Usage {
    pub fn free_bytes(&self) -> Option<u64> {
        Some(self.total_bytes?.saturating_sub(self.used_bytes?))
    }
}

/// It touches these GPUs alone. `nvidia-smi` has no such figures for a MIG instance.
pub async fn sample(gpus: &[Gpu]) -> Result<Vec<Usage>, ToolError> {
    let whole = gpus.iter().filter(|gpu| !is_mig(gpu));
    let ids = whole.map(cuda_name).collect::<Vec<_>>().join(",");
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let query = async |fields| {
        let mut command = Command::new("nvidia-smi");
        ask(command.args([fields, "--format=csv,noheader,nounits", "-i", &ids]), "", DEADLINE).await
    };
    let (cards, users) = tokio::join!(
        query("--query-gpu=uuid,memory.used,memory.total,compute_mode"),
        query("--query-compute-apps=gpu_uuid,pid,used_memory,process_name"),
    );
    Ok(parse(&cards?, &users?))
}

fn parse(cards: &str, users: &str) -> Vec<Usage> {
    let bytes = |mebibytes: &str| mebibytes.parse::<u64>().ok()?.checked_mul(1 << 20);
    let user = |[_, pid, size, path]: [&str; 4]| {
        let program = path.rsplit('/').next()?;
        let is_nvidia_s = ["nvidia-cuda-mps-server", "nvidia-smi"].contains(&program);
        let pid = pid.parse().unwrap_or(0);
        (!is_nvidia_s).then(|| User { pid, program: program.into(), bytes: bytes(size) })
    };
    let card = |[uuid, used, total, mode]: [&str; 4]| Usage {
        gpu: Gpu(uuid.into()),
        used_bytes: bytes(used),
        total_bytes: bytes(total),
        is_exclusive: mode.starts_with("Exclusive"),
        users: rows(users).filter(|row| row[0] == uuid).filter_map(user).collect(),
    };
    rows(cards).map(card).collect()
}

fn rows(table: &str) -> impl Iterator<Item = [&str; 4]> {
    table
        .lines()
        .filter_map(|row| row.splitn(4, ',').map(str::trim).collect::<Vec<_>>().try_into().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_names_and_missing_figures_are_read() {
        let cards = "GPU-a, 600, 1000, Exclusive_Process\nnoise\nGPU-b, [N/A], [N/A], Default";
        let users = "GPU-a, 5, 70, /usr/bin/nvidia-cuda-mps-server\nGPU-a, 6, 514, /opt/a, b\n\
            GPU-b, 7, [N/A], [Not Found]";
        let [first, second] = &parse(cards, users)[..] else { panic!() };
        assert_eq!((first.free_bytes(), first.is_exclusive), (Some(400 << 20), true));
        assert_eq!(first.users, [User { pid: 6, program: "a, b".into(), bytes: Some(514 << 20) }]);
        assert_eq!((second.free_bytes(), second.users[0].bytes), (None, None));
    }
}
