//! This machine's GPUs and their users, from `nvidia-smi`, so that the caller never loads CUDA.

use std::collections::BTreeSet;
use std::time::Duration;

use mps_shim_console::exit::{Exit, Failure};
use mps_shim_protocol::Gpu;
use serde::Serialize;
use tokio::process::Command;

use super::tool::{ToolError, ask};

/// Without persistence mode, `nvidia-smi` first wakes every GPU.
pub(crate) const DEADLINE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Card {
    pub index: u32,
    pub uuid: Gpu,
    pub name: String,
    pub driver: String,
}

impl Card {
    /// How many client contexts its MPS server takes.
    pub fn client_slots(&self) -> usize {
        let major = self.driver.split('.').next().and_then(|major| major.parse().ok());
        if major >= Some(590) { 60 } else { 48 }
    }
}

/// Every GPU; there is at least one.
pub async fn list() -> Result<Vec<Card>, Failure> {
    let table = query("--query-gpu=index,uuid,name,driver_version").await?;
    let cards: Vec<_> = table.lines().filter_map(parse_card).collect();
    if cards.is_empty() {
        let message = format!("nvidia-smi lists no GPU (it said {table:?}); check the driver");
        return Err(Failure::new(Exit::MpsUnavailable, message));
    }
    Ok(cards)
}

/// The compute processes on a GPU, each as `PID, NAME`.
pub async fn users(gpu: &Gpu) -> Result<Vec<String>, Failure> {
    let table = query("--query-compute-apps=gpu_uuid,pid,process_name").await?;
    let rows = table.lines().filter_map(|row| row.split_once(','));
    Ok(rows.filter(|(uuid, _)| uuid.trim() == gpu.0).map(|(_, user)| user.trim().into()).collect())
}

async fn query(fields: &str) -> Result<String, Failure> {
    let mut command = Command::new("nvidia-smi");
    ask(command.args([fields, "--format=csv,noheader"]), "", DEADLINE)
        .await
        .map_err(ToolError::unavailable)
}

pub fn parse_card(row: &str) -> Option<Card> {
    let (index, rest) = row.split_once(',')?;
    let (uuid, rest) = rest.split_once(',')?;
    let (name, driver) = rest.rsplit_once(',')?;
    Some(Card {
        index: index.trim().parse().ok()?,
        uuid: Gpu(uuid.trim().into()),
        name: name.trim().into(),
        driver: driver.trim().into(),
    })
}

/// The one GPU that an index, a UUID or the beginning of a UUID names.
pub fn find<'a>(cards: &'a [Card], name: &str) -> Result<&'a Card, Failure> {
    let wanted = name.trim().to_ascii_lowercase();
    let is_named = |card: &&Card| {
        let uuid = card.uuid.0.to_ascii_lowercase();
        match wanted.parse::<u32>() {
            Ok(index) => card.index == index,
            Err(_) if wanted.starts_with("gpu-") => uuid.starts_with(&wanted),
            Err(_) => uuid.strip_prefix("gpu-") == Some(&wanted),
        }
    };
    let problem = match cards.iter().filter(is_named).collect::<Vec<_>>()[..] {
        [card] => return Ok(card),
        [] => "no GPU",
        _ => "more than one GPU",
    };
    let known: Vec<_> =
        cards.iter().map(|card| format!("{} ({})", card.index, card.uuid)).collect();
    let message = format!("{name:?} names {problem}; give one of {}", known.join(", "));
    Err(Failure::new(Exit::WrongSettings, message))
}

/// The GPUs of each daemon. A value holds groups such as `0,1`, with spaces between them.
pub fn groups(cards: &[Card], values: &[String]) -> Result<Vec<Vec<Card>>, Failure> {
    let text = values.join(" ").split(',').map(str::trim).collect::<Vec<_>>().join(",");
    if text.is_empty() || text.eq_ignore_ascii_case("all") {
        return Ok(cards.iter().map(|card| vec![card.clone()]).collect());
    }
    let mut taken = BTreeSet::new();
    let mut take = |name| {
        let card = find(cards, name)?;
        if !taken.insert(card.index) {
            let message =
                format!("--gpu names GPU {} twice; a GPU can have only one daemon", card.index);
            return Err(Failure::new(Exit::WrongSettings, message));
        }
        Ok(card.clone())
    };
    text.split_whitespace().map(|group| group.split(',').map(&mut take).collect()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_as_people_name_them() {
        let table = "0, GPU-aa11-00, NVIDIA H200, 580.1\nnoise\n1, GPU-aa22-00, Odd, Name, 580.1";
        let cards: Vec<_> = table.lines().filter_map(parse_card).collect();
        assert_eq!(cards[1].name, "Odd, Name");
        for name in [" 1 ", "GPU-aa22-00", "gpu-AA2", "aa22-00"] {
            assert_eq!(find(&cards, name).unwrap().index, 1, "{name}");
        }
        for name in ["", "2", "-1", "GPU-aa", "GPU-b", "first"] {
            assert_eq!(find(&cards, name).unwrap_err().exit, Exit::WrongSettings, "{name}");
        }
    }

    #[test]
    fn groups_as_people_type_them() {
        let cards = ["0, GPU-a, A, 1", "1, GPU-b, B, 1", "2, GPU-c, C, 1"]
            .map(|row| parse_card(row).unwrap());
        let indices = |values: &[&str]| -> Option<Vec<Vec<u32>>> {
            let values: Vec<_> = values.iter().map(ToString::to_string).collect();
            let groups = groups(&cards, &values).ok()?;
            Some(groups.iter().map(|group| group.iter().map(|card| card.index).collect()).collect())
        };
        assert_eq!(indices(&[]), Some(vec![vec![0], vec![1], vec![2]]));
        assert_eq!(indices(&[" All "]), indices(&[]));
        assert_eq!(indices(&["2, GPU-a", "1"]), Some(vec![vec![2, 0], vec![1]]));
        assert_eq!(indices(&["0 1,2"]), Some(vec![vec![0], vec![1, 2]]));
        for values in [&["0", "0,1"][..], &["0,GPU-a"], &["0,"], &["3"]] {
            assert_eq!(indices(values), None, "{values:?}");
        }
    }
}
