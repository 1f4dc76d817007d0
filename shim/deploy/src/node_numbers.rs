//! Which device node each GPU has. The number in `/dev/nvidiaN` need not be the GPU's index.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use mps_shim_mps::card::is_uuid;

/// The `1` of `/dev/nvidia1`.
pub fn node_number(path: &str) -> Option<u32> {
    path.strip_prefix("/dev/nvidia")?.parse().ok()
}

/// The node number of each GPU in a daemon's directory, by UUID. A MIG instance has the number of
/// its card.
pub fn node_numbers(directory: &Path) -> BTreeMap<String, u32> {
    let cards = cards();
    let aliased = fs::read_dir(directory).into_iter().flatten().flatten().filter_map(|alias| {
        let index: u32 = alias.file_name().to_str()?.split(':').next()?.parse().ok()?;
        let uuid = fs::read_link(alias.path()).ok()?.file_name()?.to_str()?.to_owned();
        Some((uuid, cards.get(index as usize).map_or(index, |card| card.1)))
    });
    aliased.chain(cards.iter().cloned()).collect()
}

/// The UUID and node number of each card, in index order, which is the order of their PCI
/// addresses.
fn cards() -> Vec<(String, u32)> {
    let entries = fs::read_dir("/proc/driver/nvidia/gpus").into_iter().flatten().flatten();
    let by_address = entries.filter_map(|gpu| {
        let text = fs::read_to_string(gpu.path().join("information")).ok()?;
        let field = |name| text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let uuid = field("GPU UUID:").filter(|uuid| is_uuid(uuid)).unwrap_or_default();
        Some((gpu.file_name(), (uuid.into(), field("Device Minor:")?.parse().ok()?)))
    });
    by_address.collect::<BTreeMap<_, _>>().into_values().collect()
}
