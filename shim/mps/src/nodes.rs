//! The cards' device nodes, `/dev/nvidiaN`, and how a process is kept from opening them.
//!
//! NVML opens every card that it may open, whichever it is asked about, and leaves out the others.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use landlock::{
    AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError, RulesetStatus,
    path_beneath_rules,
};
use mps_shim_protocol::Gpu;
use serde::{Deserialize, Serialize};

/// Where NVML may write, besides the directory of the nodes.
const WRITABLE: [&str; 3] = ["/proc", "/sys", "/tmp"];

/// Which card has which node. That can change when the driver is loaded again.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Nodes(BTreeMap<PathBuf, Gpu>);

impl Nodes {
    pub const fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// The nodes that this process has open for these cards, which come with their minor numbers.
    pub fn of(cards: impl Iterator<Item = (u32, Gpu)>) -> Self {
        let cards: BTreeMap<_, _> = cards.collect();
        let with_card = |node: PathBuf| cards.get(&minor(&node)?).map(|gpu| (node, gpu.clone()));
        Self(open_nodes().into_iter().filter_map(with_card).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn update(&mut self, newer: Self) {
        self.0.retain(|_, gpu| !newer.0.values().any(|it| it == gpu));
        self.0.extend(newer.0);
    }

    /// The nodes to deny to a reader of this card. If the card's own node is unknown, as for a lost
    /// card, only the nodes known to belong to other cards are denied.
    pub fn foreign_to(&self, gpu: &Gpu) -> Vec<PathBuf> {
        match self.0.iter().find(|&(_, owner)| owner == gpu) {
            Some((own, _)) => beside(own).filter(|it| it != own && minor(it).is_some()).collect(),
            None => self.0.keys().cloned().collect(),
        }
    }
}

/// The cards' nodes that this process has open.
pub(crate) fn open_nodes() -> BTreeSet<PathBuf> {
    let descriptors = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let paths = descriptors.filter_map(|descriptor| fs::read_link(descriptor.path()).ok());
    paths.filter(|path| minor(path).is_some()).collect()
}

/// Keeps this thread, and those that it starts, from opening these nodes of one directory for
/// writing, as NVML does. False if there are none, or if the kernel has no Landlock.
pub(crate) fn deny(nodes: &[PathBuf]) -> bool {
    let Some(first) = nodes.first() else { return false };
    // Landlock takes a list of what is allowed. A rule for a link would allow the link's target.
    let neighbours = beside(first).filter(|it| !nodes.contains(it) && !it.is_symlink());
    let elsewhere = WRITABLE.into_iter().filter(|it| !first.starts_with(it)).map(PathBuf::from);
    write_only_to(neighbours.chain(elsewhere)).is_ok_and(|it| it != RulesetStatus::NotEnforced)
}

fn write_only_to(paths: impl Iterator<Item = PathBuf>) -> Result<RulesetStatus, RulesetError> {
    let ruleset = Ruleset::default().handle_access(AccessFs::WriteFile)?.create()?;
    Ok(ruleset.add_rules(path_beneath_rules(paths, AccessFs::WriteFile))?.restrict_self()?.ruleset)
}

/// Everything in the node's directory.
fn beside(node: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = node.parent().and_then(|directory| fs::read_dir(directory).ok());
    entries.into_iter().flatten().flatten().map(|entry| entry.path())
}

fn minor(node: &Path) -> Option<u32> {
    node.file_name()?.to_str()?.strip_prefix("nvidia")?.parse().ok()
}
