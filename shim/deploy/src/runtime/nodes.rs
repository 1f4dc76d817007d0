//! The GPUs' device nodes in a spec. An engine that uses CDI has added them before we are called.

use std::collections::BTreeSet;

use serde_json::Value;

use super::spec::{Spec, text};
use crate::node_numbers::node_number;

const DEVICES: &str = "/devices";
const RULES: &str = "/resources/devices";
const MIG_NODES: &str = "/dev/nvidia-caps/";

impl Spec {
    fn list(&self, pointer: &str) -> impl Iterator<Item = &Value> {
        self.at("linux", pointer).as_array().into_iter().flatten()
    }

    fn is_privileged(&self) -> bool {
        self.list(RULES).any(|rule| {
            rule["allow"] == true
                && rule["major"].is_null()
                && ["", "a"].contains(&text(&rule["type"]))
        })
    }

    /// The paths of the device nodes that were asked for. A privileged container has all of the
    /// host's nodes, and those from CDI stand out only by having a cgroup rule of their own.
    fn granted_nodes(&self) -> Vec<&str> {
        let is_privileged = self.is_privileged();
        let has_rule = |device: &Value| self.list(RULES).any(|rule| is_for(rule, device));
        let devices = self.list(DEVICES).filter(|device| !is_privileged || has_rule(device));
        // A rootless engine adds the nodes as mounts.
        devices
            .map(|device| text(&device["path"]))
            .chain(self.mounted().map(|(_, path)| path))
            .collect()
    }

    pub(super) fn gpu_nodes(&self) -> Vec<&str> {
        let mut nodes = self.granted_nodes();
        let has_driver = self.mounted().any(|(_, path)| path.contains("/libcuda.so"));
        if has_driver && !nodes.iter().any(|path| node_number(path).is_some()) {
            nodes = self.list(DEVICES).map(|device| text(&device["path"])).collect();
        }
        nodes.retain(|path| node_number(path).is_some());
        nodes
    }

    /// Each MIG instance comes with two nodes, whose names do not tell which instance it is.
    pub(super) fn mig_instances(&self) -> usize {
        let nodes: BTreeSet<_> =
            self.granted_nodes().into_iter().filter(|it| it.starts_with(MIG_NODES)).collect();
        nodes.len() / 2
    }

    /// Leaves the container the cards with these node numbers, and no other.
    pub(super) fn set_gpu_nodes(&mut self, numbers: &BTreeSet<u32>) {
        if self.is_privileged() {
            return;
        }
        let is_card = |device: &&Value| node_number(text(&device["path"])).is_some();
        let before: Vec<_> = self.list(DEVICES).filter(is_card).cloned().collect();
        if let Some(devices) = self.list_mut(DEVICES) {
            replace_cards(devices, &["path"], numbers);
        }
        let after: Vec<_> = self.list(DEVICES).filter(is_card).cloned().collect();
        if let Some(rules) = self.list_mut(RULES) {
            let is_a_card_s = |rule: &mut Value| before.iter().any(|device| is_for(rule, device));
            let old: Vec<_> = rules.extract_if(.., is_a_card_s).collect();
            rules.extend(after.iter().filter_map(|device| {
                let mut rule = old.first()?.clone();
                rule["minor"] = device["minor"].clone();
                Some(rule)
            }));
        }
        self.mounts
            .iter_mut()
            .for_each(|mounts| replace_cards(mounts, &["destination", "source"], numbers));
    }

    fn list_mut(&mut self, pointer: &str) -> Option<&mut Vec<Value>> {
        self.other.get_mut("linux")?.pointer_mut(pointer)?.as_array_mut()
    }
}

fn is_for(rule: &Value, device: &Value) -> bool {
    rule["allow"] == true
        && rule["minor"].is_number()
        && ["major", "minor"].iter().all(|key| rule[key] == device[key])
}

/// Leaves exactly the cards in `numbers` in a list of devices or of mounts, whose `keys` hold a
/// node's path. A card that is missing gets a copy of the first card's entry.
fn replace_cards(entries: &mut Vec<Value>, keys: &[&str], numbers: &BTreeSet<u32>) {
    let number_of = |entry: &Value| node_number(text(&entry[keys[0]]));
    let old: Vec<_> = entries.extract_if(.., |entry| number_of(entry).is_some()).collect();
    let copy = |number: u32| {
        let mut entry = old.first()?.clone();
        keys.iter().for_each(|&key| entry[key] = format!("/dev/nvidia{number}").into());
        entry.get_mut("minor").into_iter().for_each(|minor| *minor = number.into());
        Some(entry)
    };
    let existing = |number| old.iter().find(|entry| number_of(entry) == Some(number)).cloned();
    entries.extend(numbers.iter().filter_map(|&number| existing(number).or_else(|| copy(number))));
}
