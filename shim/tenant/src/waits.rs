//! How long the tenant's recent heartbeats have waited for the GPU. That shows who is being starved.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

const BEATS_KEPT: usize = 15;
const REPORT_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Waits {
    recent: VecDeque<Duration>,
    reported_at: Option<Instant>,
}

impl Waits {
    /// Records a wait. Returns the median of the recent ones whenever a report to the daemon is
    /// due.
    pub fn add(&mut self, wait: Duration, now: Instant) -> Option<Duration> {
        if self.recent.len() == BEATS_KEPT {
            self.recent.pop_front();
        }
        self.recent.push_back(wait);
        if self.reported_at.is_some_and(|time| now < time + REPORT_INTERVAL) {
            return None;
        }
        self.reported_at = Some(now);
        let mut sorted = Vec::from(self.recent.clone());
        sorted.sort_unstable();
        Some(sorted[(sorted.len() - 1) / 2])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_beat_moves_nothing_and_a_run_of_them_does() {
        let (mut waits, began) = (Waits::default(), Instant::now());
        let (quick, slow) = (Duration::from_micros(30), Duration::from_millis(2));
        let beats = [[quick; 20], [slow; 20]].concat().into_iter().zip(0..);
        let medians: Vec<_> =
            beats.map(|(wait, index)| waits.add(wait, began + REPORT_INTERVAL * index)).collect();
        assert_eq!((medians[21], medians[30]), (Some(quick), Some(slow)));
        assert_eq!(waits.add(slow, began + REPORT_INTERVAL * 39), None);
    }
}
