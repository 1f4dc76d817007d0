//! The work that a victim keeps queued.

use std::time::Duration;

use mps_shim_console::values::Brief;

pub const LONGEST_QUEUE: Duration = Duration::from_secs(10);
/// A dying process waits about 2 s for its work. Beyond this, only the hold would prevent a fault.
pub const LONGEST_QUEUE_TO_KILL: Duration = Duration::from_millis(1500);
const USUAL_QUEUE: Duration = Duration::from_millis(200);
const USUAL_KERNELS: u32 = 40;
/// Each kernel comes with an event, and the driver lets a process queue only about a thousand
/// commands.
const MOST_KERNELS: u32 = 400;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Load {
    pub queue: Duration,
    pub kernel: Duration,
}

impl Load {
    pub fn new(queue: Option<Duration>, kernel: Option<Duration>) -> Result<Self, String> {
        let queue = queue.unwrap_or(USUAL_QUEUE.max(2 * kernel.unwrap_or_default()));
        let load = Self { queue, kernel: kernel.unwrap_or(queue / USUAL_KERNELS) };
        if (2..=MOST_KERNELS).contains(&load.kernels()) {
            return Ok(load);
        }
        Err(format!(
            "a queue of {} must hold from 2 to {MOST_KERNELS} kernels; give a --kernel from {:?} to \
             {:?}, or another --queue",
            Brief(queue),
            queue / MOST_KERNELS,
            queue / 2
        ))
    }

    pub fn kernels(self) -> u32 {
        self.queue.div_duration_f64(self.kernel) as u32
    }

    pub fn may_be_killed(self) -> bool {
        self.queue <= LONGEST_QUEUE_TO_KILL
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_length_follows_from_the_other() {
        let load = |queue: Option<u64>, kernel: Option<u64>| {
            let load =
                Load::new(queue.map(Duration::from_millis), kernel.map(Duration::from_millis));
            load.ok().map(|load| (load.kernels(), load.kernel.as_millis()))
        };
        assert_eq!(load(None, None), Some((40, 5)));
        assert_eq!(load(Some(4000), None), Some((40, 100)));
        assert_eq!(load(None, Some(30)), Some((6, 30)));
        assert_eq!(load(None, Some(500)), Some((2, 500)));
        assert_eq!(load(Some(200), Some(150)), None);
        assert_eq!(load(Some(1000), Some(1)), None);
    }
}
