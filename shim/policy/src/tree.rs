use std::collections::BTreeMap;

use nix::unistd::Pid;

/// The tenant's live processes at one moment.
#[derive(Clone, Debug, Default)]
pub struct Tree {
    pub processes: BTreeMap<Pid, Process>,
    /// Whether the shim has any child left to reap.
    pub has_children: bool,
    /// `/proc` could not be read in full, so a process that is missing may still be there.
    pub is_partial: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Process {
    /// `None` for a child of the shim, and for the topmost process of a tree that the shim has
    /// adopted.
    pub parent: Option<Pid>,
    pub origin: Origin,
    pub is_stopped: bool,
    /// In a process group to which an init below the shim passes signals on, as `tini -g` does.
    pub is_told_by_an_init: bool,
    /// Has the GPU open, with or without an agent, or cannot be shown not to.
    pub uses_gpu: bool,

    // Known only for a client with no agent, as are the two signal sets.
    pub is_outside_mps: bool,
    /// The signals that the process catches or ignores.
    pub handled: SignalSet,
    pub pending: SignalSet,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Origin {
    #[default]
    Workload,
    /// Taken in by `mps-shim exec`.
    Exec,
    /// A client that came into PID 1's namespace unannounced, as by `docker exec`.
    Outside,
}

/// Bit N is for signal N + 1, as in `/proc`.
#[derive(Clone, Copy, Debug, Default)]
pub struct SignalSet(pub u64);

impl SignalSet {
    pub fn has(self, signal: i32) -> bool {
        self.0 >> (signal - 1) & 1 == 1
    }
}

impl Process {
    pub fn dies_of(&self, signal: i32) -> bool {
        !self.handled.has(signal)
    }
}

impl Tree {
    pub fn is_empty(&self) -> bool {
        self.processes.is_empty() && !self.has_children && !self.is_partial
    }

    /// The process, its parent, and so on up to the shim.
    pub fn lineage(&self, pid: Pid) -> impl Iterator<Item = Pid> {
        std::iter::successors(Some(pid), |pid| self.processes.get(pid)?.parent)
            .take(self.processes.len() + 1)
    }
}
