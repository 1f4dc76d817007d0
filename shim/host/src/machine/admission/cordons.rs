//! Which GPUs the operator has closed, since when, and why.

use std::collections::BTreeMap;

use mps_shim_protocol::status::host::Cordon;

use super::Admissions;
use crate::machine::facts::{Group, Time};
use crate::machine::stored::{CordonNote, Maintenance};

impl Admissions {
    pub fn stored(&self) -> (BTreeMap<String, Maintenance>, BTreeMap<String, CordonNote>) {
        (self.maintenance.clone(), self.cordon_notes.clone())
    }

    /// A cordon does not cancel an evacuation. A later order keeps the time of the first order, and
    /// also its reason unless it gives a new one.
    pub fn close(&mut self, group: &Group, how: Maintenance, reason: Option<&str>, now: Time) {
        for gpu in group.gpus() {
            let standing = self.maintenance.entry(gpu.0.clone()).or_insert(how);
            *standing = how.max(*standing);
            let first = CordonNote { since: now.as_secs(), reason: None };
            let note = self.cordon_notes.entry(gpu.0.clone()).or_insert(first);
            note.reason = reason.map(Into::into).or(note.reason.take());
        }
    }

    pub fn open(&mut self, group: &Group) {
        for gpu in group.gpus() {
            self.maintenance.remove(&gpu.0);
            self.cordon_notes.remove(&gpu.0);
        }
    }

    pub fn cordon(&self, group: &Group) -> Option<Cordon> {
        Some(match group.gpus().filter_map(|gpu| self.maintenance.get(&gpu.0)).max()? {
            Maintenance::Cordon => Cordon::Cordoned,
            Maintenance::Evacuation => Cordon::Evacuating,
        })
    }

    pub fn cordon_note(&self, group: &Group) -> Option<&CordonNote> {
        group.gpus().find_map(|gpu| self.cordon_notes.get(&gpu.0))
    }

    pub fn is_evacuating(&self, group: &Group) -> bool {
        self.cordon(group) == Some(Cordon::Evacuating)
    }

    pub fn why_cordoned(&self, group: &Group) -> Option<String> {
        let index = self.cordon(group).map(|_| group.cards[0].alias())?;
        let reason = self.given_reason(group);
        Some(format!("GPU {index} is cordoned{reason}, until `mps-shim gpu uncordon {index}`"))
    }

    /// The operator's reason as ` (reason)`, or an empty string if there is none.
    pub(super) fn given_reason(&self, group: &Group) -> String {
        let reason = self.cordon_note(group).and_then(|note| note.reason.as_ref());
        reason.map(|reason| format!(" ({reason})")).unwrap_or_default()
    }
}
