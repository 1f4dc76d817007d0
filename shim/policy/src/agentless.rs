//! Finds and reports the processes that use the GPU with no agent.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use nix::unistd::Pid;

/// Each is looked at twice, since its agent may be just about to be heard of.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long after a sign of a newcomer the looks go on.
const VIGILANCE: Duration = Duration::from_secs(1);
/// One that has been reported is looked at again, so that `status` drops it once it has gone.
const REINSPECTION_DELAY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Agentless {
    pub inspect_at: Option<Instant>,
    /// The first and the last sign in a series of them. The looks grow rarer as it goes on.
    signs: Option<(Instant, Instant)>,
    /// With whether each has been reported.
    suspects: BTreeMap<Pid, bool>,
}

impl Agentless {
    pub fn gpu_opened(&mut self, now: Instant) {
        if self.signs.is_none() {
            self.inspect_by(now + FIRST_PAUSE);
        }
        self.signs.get_or_insert((now, now)).1 = now;
    }

    pub fn inspect_by(&mut self, time: Instant) {
        self.inspect_at = Some(self.inspect_at.map_or(time, |due| due.min(time)));
    }

    /// Given those that a scan has found, gives the ones to report.
    pub fn inspect(&mut self, found: BTreeSet<Pid>, now: Instant) -> Vec<Pid> {
        if self.inspect_at.take_if(|time| *time <= now).is_none() {
            return Vec::new();
        }
        let earlier = std::mem::take(&mut self.suspects);
        self.suspects = found.iter().map(|&pid| (pid, earlier.contains_key(&pid))).collect();
        self.signs.take_if(|(_, last)| now >= *last + VIGILANCE);
        let pause = self.signs.map(|(first, _)| (now - first).clamp(FIRST_PAUSE, LONGEST_PAUSE));
        let delay = |&is_reported| if is_reported { REINSPECTION_DELAY } else { FIRST_PAUSE };
        self.inspect_at = self.suspects.values().map(delay).chain(pause).min().map(|it| now + it);
        found.into_iter().filter(|pid| earlier.get(pid) == Some(&false)).collect()
    }

    /// For one that the operator has been told of already.
    pub fn add_reported(&mut self, pid: Pid, now: Instant) {
        self.suspects.insert(pid, true);
        self.inspect_by(now + REINSPECTION_DELAY);
    }

    pub fn reported(&self) -> impl Iterator<Item = Pid> {
        self.suspects.iter().filter(|(_, is_reported)| **is_reported).map(|(pid, _)| *pid)
    }
}
