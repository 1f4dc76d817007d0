use std::collections::BTreeMap;

use nix::unistd::Pid;

/// The tenant's live processes at one moment.
#[derive(Clone, Debug, Default)]
pub struct Tree {
    pub processes: BTreeMap<Pid, Process>,
    /// Whether the shim has any child left to reap.
    pub has_children: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Process {
    /// `None` for a child of the shim's and for a guest.
    pub parent: Option<Pid>,
    /// Taken in by `mps-shim exec`.
    pub is_guest: bool,
    /// Has the GPU open, with or without an agent.
    pub uses_gpu: bool,
}

impl Tree {
    pub fn is_empty(&self) -> bool {
        self.processes.is_empty() && !self.has_children
    }

    /// The process, its parent, and so on up to the shim.
    pub fn lineage(&self, pid: Pid) -> impl Iterator<Item = Pid> {
        std::iter::successors(Some(pid), |pid| self.processes.get(pid)?.parent)
            .take(self.processes.len() + 1)
    }
}
