//! Finds the servers that an earlier daemon left running.
//!
//! Each control daemon carries its own description in its environment, and the links in the pipe
//! directories show which servers are current. So no server is lost if the daemon crashes or its
//! state file is damaged.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use mps_shim_mps::process::{ControlDaemon, Found};

use super::directory::Root;
use crate::machine::{Adopted, Place, ServerId, StoredServer};

/// The variable that holds the server's own directory, two levels below `--directory`. Later
/// releases read this label and the next, so both must keep their names.
const SERVER_LABEL: &str = "MPS_SHIM_SERVER";
const CELL_LABEL: &str = "MPS_SHIM_SERVER_CELL";

pub fn labels(root: &Root, id: ServerId, place: &Place) -> Vec<(&'static str, String)> {
    let home = real(&root.server(id)).to_string_lossy().into_owned();
    let cell = place.cell.clone().map(|cell| (CELL_LABEL, cell));
    [(SERVER_LABEL, home)].into_iter().chain(cell).collect()
}

fn real(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.into())
}

/// Every control daemon that was started for this directory, and still runs.
pub fn running(root: &Root) -> BTreeMap<ServerId, Found> {
    let ours = real(root.path());
    let id_of = |found: &Found| {
        let home = Path::new(found.labels.get(SERVER_LABEL)?);
        let id = home.file_name()?.to_str()?.parse().ok()?;
        // The server may belong to another daemon, whose directory had the same path and was
        // deleted.
        let is_ours =
            home.parent()?.parent()? == ours && root.server(id).symlink_metadata().is_ok();
        is_ours.then_some(id)
    };
    let all = ControlDaemon::running(SERVER_LABEL).into_iter();
    all.filter_map(|found| Some((id_of(&found)?, found))).collect()
}

/// `None` if this daemon does not serve the server's GPU.
pub fn describe(
    root: &Root,
    id: ServerId,
    found: &Found,
    stored: Option<StoredServer>,
) -> Option<Adopted> {
    let (gpus, control_pid) = (found.gpus.clone(), found.daemon.pid().as_raw());
    let Some(group) = root.group_named(&gpus.first()?.0) else {
        tracing::warn!(
            pid = control_pid,
            "a control daemon that an earlier daemon left running is on a GPU that is lost, or that \
             --gpu now leaves out or groups differently; kill it once its tenants have left"
        );
        return None;
    };
    let place = Place { group, cell: found.labels.get(CELL_LABEL).cloned() };
    let is_current = root.leads_to(id, &place) && root.gpus(group) == gpus;
    Some(Adopted { id, place, gpus, control_pid, is_current, stored })
}
