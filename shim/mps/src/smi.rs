//! `nvidia-smi`'s queries, and what its answers say of one card.

use std::time::Duration;

use mps_shim_protocol::Gpu;
use tokio::process::Command;

use super::card::cuda_name;
use super::tool::{ToolError, ask};
use super::usage::{ReadError, Usage, User};

/// Without persistence mode, the driver first has to wake the card.
pub(crate) const CARD_DEADLINE: Duration = Duration::from_secs(30);
pub(crate) const NO_SUCH_CARD: &str = "No devices were found";
const SIGNS_OF_LOSS: [&str; 2] = ["Unable to determine the device handle", "GPU is lost"];
const FIGURES: &str = "--query-gpu=memory.used,memory.total,compute_mode";
const RECOVERY_ACTION: &str = "gpu_recovery_action";

/// Asks about one card, by its index or UUID, or else about all.
pub(crate) async fn query(
    fields: &str,
    card: Option<&str>,
    deadline: Duration,
) -> Result<String, ToolError> {
    let mut command = Command::new("nvidia-smi");
    command.args([fields, "--format=csv,noheader,nounits"]);
    ask(command.args(card.iter().flat_map(|card| ["-i", card])), "", deadline).await
}

pub(crate) fn tells_of_loss(said: &str) -> bool {
    SIGNS_OF_LOSS.iter().any(|sign| said.contains(sign))
}

pub(crate) async fn usage(gpu: &Gpu) -> Result<Usage, ReadError> {
    let query = async |fields: &str| query(fields, Some(cuda_name(gpu)), CARD_DEADLINE).await;
    let figures = match query(&format!("{FIGURES},{RECOVERY_ACTION}")).await {
        // Drivers before 570 refuse the whole query over this field.
        Err(ToolError::Refused { said, .. }) if said.contains(RECOVERY_ACTION) => {
            query(FIGURES).await
        }
        answer => answer,
    };
    let usage = parse_figures(gpu, &figures.map_err(read_error)?)?;
    let users = query("--query-compute-apps=pid,used_memory,process_name").await;
    Ok(Usage { users: parse_users(&users.map_err(read_error)?), ..usage })
}

fn read_error(error: ToolError) -> ReadError {
    match &error {
        ToolError::Refused { said, .. } if tells_of_loss(said) || said.contains(NO_SUCH_CARD) => {
            ReadError::Lost(error.cause())
        }
        _ => ReadError::Unreadable(error.cause()),
    }
}

/// Lines that are not rows are passed over, since they may be complaints about other cards.
fn parse_figures(gpu: &Gpu, table: &str) -> Result<Usage, ReadError> {
    let refusal =
        || read_error(ToolError::Refused { tool: "nvidia-smi".into(), said: table.into() });
    let mut rows = table.lines().filter(|row| !tells_of_loss(row)).map(|row| cells(row, 4));
    let row = rows.find(|row| row.len() >= 3).ok_or_else(refusal)?;
    let needs_reset = row.contains(&"[GPU requires reset]");
    let action =
        row.get(3).copied().filter(|it| !it.starts_with('[') && !["None", "N/A"].contains(it));
    Ok(Usage {
        used_bytes: bytes(row[0]),
        total_bytes: bytes(row[1]),
        is_exclusive: row[2].starts_with("Exclusive"),
        recovery_action: action.or(needs_reset.then_some("Reset")).map(String::from),
        ..Usage::without_figures(gpu.clone())
    })
}

fn parse_users(table: &str) -> Vec<User> {
    let user = |row| match cells(row, 3)[..] {
        [pid, size, path] => User::new(pid.parse().unwrap_or(0), path, bytes(size)),
        _ => None,
    };
    table.lines().filter_map(user).collect()
}

fn cells(row: &str, most: usize) -> Vec<&str> {
    row.splitn(most, ',').map(str::trim).collect()
}

fn bytes(mebibytes: &str) -> Option<u64> {
    mebibytes.parse::<u64>().ok()?.checked_mul(1 << 20)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn figures(table: &str) -> Result<Usage, ReadError> {
        parse_figures(&Gpu("GPU-a".into()), table)
    }

    #[test]
    fn figures_are_read_past_noise_and_may_be_missing() {
        let usage = figures("noise\n600, 1000, Exclusive_Process, None").unwrap();
        assert_eq!((usage.free_bytes(), usage.is_exclusive), (Some(400 << 20), true));
        assert_eq!(figures("[N/A], [N/A], [N/A]"), Ok(Usage::without_figures(usage.gpu)));
    }

    #[test]
    fn only_a_needed_recovery_action_is_given() {
        for (row, expected) in [
            ("1, 2, Default", None),
            ("1, 2, Default, None", None),
            ("1, 2, Default, [N/A]", None),
            ("1, 2, Default, Drain and Reset", Some("Drain and Reset")),
            ("[GPU requires reset], 2, Default", Some("Reset")),
        ] {
            assert_eq!(figures(row).unwrap().recovery_action.as_deref(), expected, "{row}");
        }
    }

    #[test]
    fn a_lost_card_is_told_from_a_failing_tool_and_from_a_lost_neighbour() {
        let complaint =
            "Unable to determine the device handle for GPU1: 0000:C1:00.0: Unknown Error";
        for said in [complaint, NO_SUCH_CARD, "[GPU is lost], [GPU is lost], [GPU is lost]"] {
            assert!(matches!(figures(said), Err(ReadError::Lost(_))), "{said}");
        }
        for said in ["", "Failed to initialize NVML: Driver/library version mismatch"] {
            assert!(matches!(figures(said), Err(ReadError::Unreadable(_))), "{said}");
        }
        assert!(figures(&format!("{complaint}\n1, 2, Default")).is_ok());
    }

    #[test]
    fn users_may_have_odd_names_and_no_figures() {
        let table = "5, 70, /usr/bin/nvidia-cuda-mps-server\n6, 514, /opt/a, b\n\
            7, 1, nvidia-smi\n[N/A], [N/A], [Not Found]";
        let users = parse_users(table);
        let users: Vec<_> =
            users.iter().map(|it| (it.pid, &*it.program, it.bytes, it.is_server)).collect();
        let server = (5, "nvidia-cuda-mps-server", Some(70 << 20), true);
        assert_eq!(
            users,
            [server, (6, "a, b", Some(514 << 20), false), (0, "[Not Found]", None, false)]
        );
    }
}
