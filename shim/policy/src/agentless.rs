//! Finds and reports the processes that use the GPU with no agent.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use nix::unistd::Pid;

/// A process is reported only if a second scan finds it too, since its agent may be about to
/// connect.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long the scans go on after the GPU was last opened.
const SCAN_AFTER_OPEN: Duration = Duration::from_secs(1);
/// A reported process is scanned for again, so that `status` drops it once it has gone.
const REINSPECTION_DELAY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Agentless {
    pub inspect_at: Option<Instant>,
    /// The times of the first and the last open of the GPU in a burst. Scans grow rarer as the
    /// burst goes on.
    opens: Option<(Instant, Instant)>,
    /// The processes that the last scan found, and whether each has been reported.
    suspects: BTreeMap<Pid, bool>,
}

impl Agentless {
    pub fn gpu_opened(&mut self, now: Instant) {
        if self.opens.is_none() {
            self.inspect_by(now + FIRST_PAUSE);
        }
        self.opens.get_or_insert((now, now)).1 = now;
    }

    pub fn inspect_by(&mut self, time: Instant) {
        self.inspect_at = Some(self.inspect_at.map_or(time, |due| due.min(time)));
    }

    /// Takes the agentless processes that a scan has found, and returns the ones to report now.
    pub fn inspect(&mut self, found: BTreeSet<Pid>, now: Instant) -> Vec<Pid> {
        if self.inspect_at.take_if(|time| *time <= now).is_none() {
            return Vec::new();
        }
        let earlier = std::mem::take(&mut self.suspects);
        self.suspects = found.iter().map(|&pid| (pid, earlier.contains_key(&pid))).collect();
        self.opens.take_if(|(_, last)| now >= *last + SCAN_AFTER_OPEN);
        let pause = self.opens.map(|(first, _)| (now - first).clamp(FIRST_PAUSE, LONGEST_PAUSE));
        let delay = |&is_reported| if is_reported { REINSPECTION_DELAY } else { FIRST_PAUSE };
        self.inspect_at = self.suspects.values().map(delay).chain(pause).min().map(|it| now + it);
        found.into_iter().filter(|pid| earlier.get(pid) == Some(&false)).collect()
    }

    /// Tracks a process that the operator has already been warned about.
    pub fn add_reported(&mut self, pid: Pid, now: Instant) {
        self.suspects.insert(pid, true);
        self.inspect_by(now + REINSPECTION_DELAY);
    }

    pub fn reported(&self) -> impl Iterator<Item = Pid> {
        self.suspects.iter().filter(|(_, is_reported)| **is_reported).map(|(pid, _)| *pid)
    }
}
