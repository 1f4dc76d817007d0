//! Finds the servers that an earlier daemon left running.
//!
//! Each control daemon carries its own description in its environment, and the links say which are
//! current. So a crash at any moment, or a damaged state file, loses none.

use std::path::Path;

use mps_shim_mps::process::{ControlDaemon, Found};

use super::directory::Root;
use crate::machine::{Adopted, Place, ServerId};

/// The server's own directory. Later releases read both of these.
const SERVER_LABEL: &str = "MPS_SHIM_SERVER";
const CELL_LABEL: &str = "MPS_SHIM_SERVER_CELL";

pub fn labels(root: &Root, id: ServerId, place: &Place) -> Vec<(&'static str, String)> {
    let home = root.pipes(place.group).join(id.to_string());
    let home = home.canonicalize().unwrap_or(home).to_string_lossy().into_owned();
    [(SERVER_LABEL, home)]
        .into_iter()
        .chain(place.cell.clone().map(|it| (CELL_LABEL, it)))
        .collect()
}

pub fn find(root: &Root) -> Vec<(Adopted, ControlDaemon)> {
    let adopt = |Found { mut labels, gpus, daemon }| {
        let home = labels.remove(SERVER_LABEL)?;
        let (home, control_pid) = (Path::new(&home), daemon.pid().as_raw());
        let id = home.file_name()?.to_str()?.parse().ok()?;
        root.server(id).canonicalize().ok().filter(|ours| ours == home)?;
        let Some(group) = root.group_named(&gpus.first()?.0) else {
            tracing::warn!(
                pid = control_pid,
                "a kept control daemon is on a GPU that --gpu now leaves out or groups otherwise; \
                 kill it once its tenants have left"
            );
            return None;
        };
        let place = Place { group, cell: labels.remove(CELL_LABEL) };
        let is_current = root.leads_to(id, &place) && root.gpus(group) == gpus;
        Some((Adopted { id, place, control_pid, is_current }, daemon))
    };
    ControlDaemon::running(SERVER_LABEL).into_iter().filter_map(adopt).collect()
}
