//! Finds and reports the processes that use the GPU with no agent.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use nix::unistd::Pid;

/// Each is looked at twice, since a child has its parent's descriptors until `exec`.
const INSPECTION_DELAY: Duration = Duration::from_millis(500);
/// One that has been reported is looked at again, so that `status` drops it once it has gone.
const REINSPECTION_DELAY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Agentless {
    pub inspect_at: Option<Instant>,
    /// With whether each has been reported.
    suspects: BTreeMap<Pid, bool>,
}

impl Agentless {
    pub fn gpu_opened(&mut self, now: Instant) {
        self.inspect_at.get_or_insert(now + INSPECTION_DELAY);
    }

    /// Given those that a scan has found, gives the ones to report.
    pub fn inspect(&mut self, found: BTreeSet<Pid>, now: Instant) -> Vec<Pid> {
        if self.inspect_at.take_if(|time| *time <= now).is_none() {
            return Vec::new();
        }
        let earlier = std::mem::take(&mut self.suspects);
        self.suspects = found.iter().map(|&pid| (pid, earlier.contains_key(&pid))).collect();
        let delay = |&is_reported| if is_reported { REINSPECTION_DELAY } else { INSPECTION_DELAY };
        self.inspect_at = self.suspects.values().map(|suspect| now + delay(suspect)).min();
        found.into_iter().filter(|pid| earlier.get(pid) == Some(&false)).collect()
    }

    pub fn reported(&self) -> impl Iterator<Item = Pid> {
        self.suspects.iter().filter(|(_, is_reported)| **is_reported).map(|(pid, _)| *pid)
    }
}
