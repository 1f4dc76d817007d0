//! Offers in Nomad's terms: a group of devices for each GPU, and their statistics.

use std::time::{SystemTime, UNIX_EPOCH};

use mps_shim_console::values::printable;

use crate::messages::{
    Attribute, Device, DeviceGroup, DeviceStats, Fingerprint, GroupStats, Seconds, Stat,
    StatDetails, Stats,
};
use crate::offer::{Offer, Slot};

const VENDOR: &str = "mps-shim";
/// Not `gpu`, or a job that asks for `device "gpu"` would get one GiB in place of a card.
const KIND: &str = "gpu-memory";

pub fn fingerprint(offers: &[Offer]) -> Fingerprint {
    Fingerprint { groups: offers.iter().map(device_group).collect() }
}

fn device_group(offer: &Offer) -> DeviceGroup {
    let device = |(number, slot)| {
        let why = offer.why_unhealthy(slot);
        Device {
            id: offer.device_id(number),
            is_healthy: why.is_none(),
            why_unhealthy: printable(why.unwrap_or_default()),
        }
    };
    let devices: Vec<_> = offer.slots.iter().enumerate().map(device).collect();
    let text = |text: &str| Attribute { text: Some(text.into()), ..Attribute::default() };
    let number =
        |number: i64, unit: &str| Attribute { number: Some(number), text: None, unit: unit.into() };
    let attributes = [
        ("model", text(&offer.model)),
        ("driver_version", text(&offer.driver)),
        ("memory", number(mebibytes(offer.total_bytes), "MiB")),
        ("gpus", number(offer.uuids.len() as i64, "")),
        ("state", text(&offer.state)),
        // Nomad takes nodes with equal attributes for equally fit, whatever their devices' health.
        // Without this one, it would not retry a pending job when more devices become healthy.
        ("offered_memory", number(devices.iter().filter(|it| it.is_healthy).count() as i64, "GiB")),
    ];
    DeviceGroup {
        vendor: VENDOR.into(),
        kind: KIND.into(),
        name: offer.name.clone(),
        devices,
        attributes: attributes.map(|(name, value)| (name.into(), value)).into(),
    }
}

pub fn stats(offers: &[Offer], now: SystemTime) -> Stats {
    let seconds = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() as i64;
    let group = |offer: &Offer| {
        let device = |(number, slot)| (offer.device_id(number), device_stats(offer, slot, seconds));
        GroupStats {
            vendor: VENDOR.into(),
            kind: KIND.into(),
            name: offer.name.clone(),
            by_device: offer.slots.iter().enumerate().map(device).collect(),
        }
    };
    Stats { groups: offers.iter().map(group).collect() }
}

/// `nomad node status` prints each device's summary but not its health, so a reason goes there too.
fn device_stats(offer: &Offer, slot: &Slot, seconds: i64) -> DeviceStats {
    let text = |text: &str| Stat { text: Some(printable(text)), ..Stat::default() };
    let memory = |used, whole: Option<u64>| Stat {
        number: Some(mebibytes(used)),
        out_of: whole.map(mebibytes),
        text: None,
        unit: "MiB".into(),
    };
    let mut details = StatDetails::default();
    let mut add = |name: &str, stat| details.by_name.insert(name.into(), stat);
    let mut summary = text("on offer");
    if let Some(used) = offer.used_bytes {
        add("GPU memory", memory(used, Some(offer.total_bytes)));
    }
    if let Slot::Taken(tenant) = slot {
        summary = memory(tenant.memory_bytes, tenant.budget_bytes);
        add("Tenant", text(&tenant.name));
        add("Tenant memory", summary.clone());
    }
    DeviceStats {
        summary: Some(offer.why_unhealthy(slot).map_or(summary, text)),
        details: Some(details),
        unix_time: Some(Seconds { seconds }),
    }
}

fn mebibytes(bytes: u64) -> i64 {
    (bytes >> 20) as i64
}
