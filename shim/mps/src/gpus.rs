//! This machine's GPUs and their users, from `nvidia-smi`, so that the caller never loads CUDA.

use std::time::Duration;

use futures_util::future::join_all;
use mps_shim_console::exit::{Exit, Failure};
use mps_shim_protocol::Gpu;
use tokio::process::Command;

use super::card::{cuda_name, is_mig, is_uuid};
use super::smi::{CARD_DEADLINE, NO_SUCH_CARD, query, tells_of_loss};
use super::tool::{ToolError, ask};

pub use super::card::{Card, Mig};
pub use super::naming::{Named, find, groups};

const IDENTITY: &str = "--query-gpu=index,uuid,name,driver_version";
const MIG_MODE: &str = "--query-gpu=mig.mode.current";
/// After this long without an answer about all cards, each is asked about by itself. Without
/// persistence mode, the driver first has to wake them all.
const PATIENCE_FOR_ALL: Duration = Duration::from_secs(15);
const CARDS_AT_ONCE: u32 = 8;
const MOST_CARDS: u32 = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Inventory {
    /// Every GPU that answers, with its MIG instances in its place if it has any.
    pub cards: Vec<Card>,
    pub lost: Vec<LostCard>,
}

/// A card that has fallen off the bus or does not answer. The driver gives only its index.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LostCard {
    pub index: u32,
    pub cause: String,
}

/// A line of `nvidia-smi -L`.
struct Device<'a> {
    /// The index of the GPU, which its MIG instances share.
    index: u32,
    uuid: &'a str,
    /// A MIG instance's profile and number.
    instance: Option<(&'a str, u32)>,
}

/// Fails only if `nvidia-smi` fails as a whole, or if there is no card at all.
pub async fn inventory() -> Result<Inventory, Failure> {
    let (table, devices) =
        tokio::join!(query(IDENTITY, None, PATIENCE_FOR_ALL), device_list(PATIENCE_FOR_ALL));
    let (table, mut lost) = match (table, &devices) {
        (Ok(table), Some(devices)) if is_complete(&table, devices) => (table, Vec::new()),
        _ => ask_card_by_card().await.map_err(ToolError::unavailable)?,
    };
    let mut cards = cards(&table, devices.as_deref().unwrap_or_default());
    if devices.is_none() {
        lost.extend(join_all(cards.iter().map(lost_if_in_mig_mode)).await.into_iter().flatten());
        cards.retain(|card| lost.iter().all(|it| it.index != card.index));
    }
    if cards.is_empty() && lost.is_empty() {
        let message = format!("nvidia-smi lists no GPU (it said {table:?}); check the driver");
        return Err(Failure::new(Exit::MpsUnavailable, message));
    }
    Ok(Inventory { cards, lost })
}

/// The GPUs that answer; there is at least one.
pub async fn list() -> Result<Vec<Card>, Failure> {
    let Inventory { cards, lost } = inventory().await?;
    match lost.first() {
        Some(LostCard { index, cause }) if cards.is_empty() => {
            let message = format!("GPU {index} is lost ({cause}); reset it, or reboot");
            Err(Failure::new(Exit::MpsUnavailable, message))
        }
        _ => Ok(cards),
    }
}

/// The compute processes on a GPU, each as `PID, NAME`. Those of MIG instances cannot be told apart.
pub async fn users(gpu: &Gpu) -> Result<Vec<String>, Failure> {
    let list = if is_mig(gpu) { device_list(CARD_DEADLINE).await } else { None };
    let devices = devices(list.as_deref().unwrap_or_default());
    let index = devices.iter().find(|it| it.uuid == gpu.0).map(|it| it.index);
    let parent = devices.iter().find(|it| Some(it.index) == index).map(|it| it.uuid);
    let whole = parent.unwrap_or(cuda_name(gpu));
    let table = query("--query-compute-apps=gpu_uuid,pid,process_name", Some(whole), CARD_DEADLINE);
    let table = table.await.map_err(ToolError::unavailable)?;
    let rows = table.lines().filter_map(|row| row.split_once(','));
    let rows = rows.filter(|(uuid, _)| [whole, &gpu.0].contains(&uuid.trim()));
    Ok(rows.map(|(_, user)| user.trim().into()).collect())
}

/// A lost card fails the whole query on older drivers. Newer ones leave it out of the table.
fn is_complete(table: &str, device_list: &str) -> bool {
    let mut cards = table.lines().filter_map(parse_card).zip(0..);
    !tells_of_loss(table)
        && !tells_of_loss(device_list)
        && cards.all(|(card, index)| card.index == index)
}

/// The table's rows for the cards that answer, and the other cards. Nothing says how many cards
/// there are, so it counts up to an index that the driver does not know. Each of these calls opens
/// every card, so they are the last resort.
async fn ask_card_by_card() -> Result<(String, Vec<LostCard>), ToolError> {
    let (mut table, mut lost) = (String::new(), Vec::new());
    for first in (0..MOST_CARDS).step_by(CARDS_AT_ONCE as usize) {
        let mut answers = join_all((first..first + CARDS_AT_ONCE).map(row_of)).await;
        let tells_nothing = |answer: &Result<_, ToolError>| {
            answer.as_ref().is_err_and(|error| !tells_of_loss(&error.cause()))
        };
        // If no query gave a usable answer, `nvidia-smi` itself is at fault, rather than eight
        // cards at once.
        if answers.iter().all(tells_nothing) {
            answers.swap_remove(0)?;
        }
        let is_past_the_last = matches!(answers.last(), Some(Ok(None)));
        for (index, answer) in (first..).zip(answers) {
            match answer {
                Ok(row) => table.extend(row.map(|row| row + "\n")),
                Err(error) => lost.push(LostCard { index, cause: error.cause() }),
            }
        }
        if is_past_the_last {
            break;
        }
    }
    Ok((table, lost))
}

/// None if there is no card with this index.
async fn row_of(index: u32) -> Result<Option<String>, ToolError> {
    let said = match query(IDENTITY, Some(&index.to_string()), CARD_DEADLINE).await {
        Ok(said) | Err(ToolError::Refused { said, .. }) => said,
        Err(error) => return Err(error),
    };
    match said.lines().find(|row| !tells_of_loss(row) && parse_card(row).is_some()) {
        Some(row) => Ok(Some(row.into())),
        None if said.contains(NO_SUCH_CARD) => Ok(None),
        None => Err(ToolError::Refused { tool: "nvidia-smi".into(), said }),
    }
}

/// Without the device list, a card's MIG instances are unknown, and it must not be served whole.
async fn lost_if_in_mig_mode(card: &Card) -> Option<LostCard> {
    let cause = match query(MIG_MODE, Some(&card.index.to_string()), CARD_DEADLINE).await {
        Ok(mode) if !mode.contains("Enabled") => return None,
        Ok(_) => "`nvidia-smi -L`, which lists its MIG instances, gives no answer".into(),
        Err(error) => error.cause(),
    };
    Some(LostCard { index: card.index, cause })
}

/// `nvidia-smi -L` fails if any one GPU is lost, but still lists the others. None if it hangs. It
/// cannot be asked about one card.
async fn device_list(deadline: Duration) -> Option<String> {
    match ask(Command::new("nvidia-smi").arg("-L"), "", deadline).await {
        Ok(said) | Err(ToolError::Refused { said, .. }) => Some(said),
        Err(_) => None,
    }
}

fn devices(list: &str) -> Vec<Device<'_>> {
    let mut index = None;
    let device = |line| {
        let (head, uuid) = str::rsplit_once(line, "(UUID: ")?;
        let instance = match head.split_whitespace().collect::<Vec<_>>()[..] {
            ["GPU", number, ..] => {
                index = number.trim_end_matches(':').parse().ok();
                None
            }
            ["MIG", profile, "Device", number] => {
                Some((profile, number.trim_end_matches(':').parse().ok()?))
            }
            _ => return None,
        };
        let uuid = uuid.trim_end().strip_suffix(')').filter(|uuid| is_uuid(uuid))?;
        Some(Device { index: index?, uuid, instance })
    };
    list.lines().filter_map(device).collect()
}

/// The device list has the MIG instances, and the UUID of a GPU for which the table says `[N/A]`.
fn cards(table: &str, device_list: &str) -> Vec<Card> {
    let devices = devices(device_list);
    // A profile is like `3g.40gb` or `1c.3g.40gb`.
    let slices = |profile: &str| profile.split(['c', 'g']).next()?.parse::<usize>().ok();
    let mut cards = Vec::new();
    for mut card in table.lines().filter_map(parse_card) {
        let own = devices.iter().filter(|device| device.index == card.index);
        let instances: Vec<_> = (own.clone())
            .filter_map(|it| it.instance.map(|(profile, device)| (it.uuid, profile, device)))
            .collect();
        let all_slices = instances.iter().map(|it| slices(it.1).unwrap_or(1)).sum();
        cards.extend(instances.iter().map(|&(uuid, profile, device)| Card {
            uuid: Gpu(uuid.into()),
            name: format!("{} MIG {profile}", card.name),
            mig: Some(Mig { device, slices: slices(profile).unwrap_or(1), all_slices }),
            ..card.clone()
        }));
        if !is_uuid(&card.uuid.0) {
            let Some(device) = own.into_iter().next() else { continue };
            card.uuid = Gpu(device.uuid.into());
        }
        cards.extend(instances.is_empty().then_some(card));
    }
    cards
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
        mig: None,
    })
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
    fn a_table_that_lacks_a_lost_card_is_not_complete() {
        let complaint = "Unable to determine the device handle for gpu 0000:18:00.0: Unknown Error";
        assert!(is_complete("0, GPU-a, A, 1\n1, GPU-b, B, 1", "GPU 0: A (UUID: GPU-a)"));
        assert!(!is_complete("0, GPU-a, A, 1", complaint));
        assert!(!is_complete("0, GPU-a, A, 1\n2, GPU-c, C, 1", ""));
        assert!(!is_complete("0, [GPU is lost], [GPU is lost], 1", ""));
    }

    #[test]
    fn mig_instances_take_their_gpu_s_place() {
        let [a0, a1, b0, b1] = ["a0", "a1", "b0", "b1"]
            .map(|start| format!("{start}000000-1111-5222-8333-444455556666"));
        let list = format!(
            "GPU 0: A100 (UUID: GPU-{a0})
              MIG 1c.3g.20gb  Device  0: (UUID: MIG-{b0})
              MIG 3g.20gb     Device  1: (UUID: MIG-{b1})
            GPU 1: A100 (UUID: GPU-{a1})"
        );
        let cards = cards(&format!("0, GPU-{a0}, A100, 580.1\n1, GPU-{a1}, A100, 580.1"), &list);
        assert_eq!(cards.iter().map(Card::alias).collect::<Vec<_>>(), ["0:0", "0:1", "1"]);
        assert_eq!(cards.iter().map(Card::client_slots).collect::<Vec<_>>(), [12, 36, 48]);
        for name in ["0:1", "mig-b1", &b1] {
            assert_eq!(find(&cards, name).unwrap().uuid.0, format!("MIG-{b1}"), "{name}");
        }
        let inventory = Inventory { cards, lost: Vec::new() };
        let count = |value: &str| groups(&inventory, &[value.into()]).ok().map(|it| it.0.len());
        assert_eq!(["0", "0:1 1", "0:0,0:1", "0 0:1"].map(count), [Some(2), Some(2), None, None]);
    }

    #[test]
    fn an_orin_is_known_though_its_table_says_little() {
        let uuid = "e1f0aa00-1111-5222-8333-444455556666";
        let (table, list) =
            ("0, [N/A], Orin (nvgpu), [N/A]", format!("GPU 0: Orin (nvgpu) (UUID: {uuid})"));
        let found = cards(table, &list);
        for name in ["0", uuid, "E1F0", "GPU-e1f0"] {
            assert_eq!(find(&found, name).unwrap().uuid.0, uuid, "{name}");
        }
        assert!(found[0].blind_spots().unwrap().contains("driver [N/A] is not"));
        assert_eq!(cards(table, ""), []);
    }
}
