//! What a tenant tells the host's daemon about itself.

use std::time::Duration;

use mps_shim_preflight::{memory_limit, setting};
use mps_shim_protocol::host::{Hello, LONGEST_NAME, NOMAD_DEVICES, VERSION};
use mps_shim_protocol::share::Share;
use nix::unistd::gethostname;

use crate::settings::Settings;
use crate::sockets;

/// More than any GPU has GiB, and few enough to fit in a message.
const MOST_NOMAD_DEVICES: usize = 512;

pub fn hello(settings: &Settings, share: Share, longest_stop: Duration) -> Hello {
    let of_nomad =
        || Some(format!("{}/{}", setting("NOMAD_JOB_NAME")?, setting("NOMAD_TASK_NAME")?));
    Hello {
        version: VERSION,
        release: env!("CARGO_PKG_VERSION").into(),
        name: settings.name.clone().or_else(of_nomad).map(|name| short_field(&name)),
        host_name: gethostname().unwrap_or_default().to_string_lossy().into_owned(),
        cell: settings.cell.clone(),
        memory_limit: setting(memory_limit::VARIABLE).map(|limit| short_field(&limit)),
        stop_timeout_millis: longest_stop.as_millis() as u64,
        crash_hold_millis: Some(settings.crash_hold.as_millis() as u64),
        share,
        instance: Some(sockets::unguessable()),
        allocation: setting("NOMAD_ALLOC_ID").map(|id| short_field(&id)),
        nomad_devices: nomad_devices(),
    }
}

fn nomad_devices() -> Vec<u16> {
    let list = setting(NOMAD_DEVICES).unwrap_or_default();
    list.split(',').filter_map(|number| number.parse().ok()).take(MOST_NOMAD_DEVICES).collect()
}

fn short_field(text: &str) -> String {
    let text = text.trim();
    text[..text.floor_char_boundary(LONGEST_NAME)].into()
}
