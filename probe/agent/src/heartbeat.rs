//! The heartbeat: an empty kernel in the workload's own context. Only a real launch notices a lost
//! server.

use std::thread::sleep;
use std::time::{Duration, Instant};

use mps_shim_probe::{BeatKernel, Context, Result, Stream};
use mps_shim_protocol::Code;

use crate::watch::is_leaving;

/// A beat is timed closely for this long, which covers a crowded GPU. A slower one is looked at
/// again on each later tick.
const PROMPT: Duration = Duration::from_millis(10);
/// A module load holds up the workload's launches, so a failed one is not tried again soon.
const RETRY_AFTER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Heartbeat {
    resources: Option<Resources>,
    due: Option<Instant>,
}

/// What a heartbeat needs in one context. It is never destroyed, since the driver frees it all with
/// the context.
struct Resources {
    generation: u64,
    kernel: BeatKernel,
    stream: Stream,
    in_flight_since: Option<Instant>,
}

impl Heartbeat {
    /// Asks for a sticky error. A stream shows a neighbour's fault up to 100 ms before its context.
    pub fn check_for_fault(&self, context: &Context) -> Result<()> {
        match &self.resources {
            Some(resources)
                if context.generation().is_ok_and(|now| now == resources.generation) =>
            {
                context.is_idle(&resources.stream).map(drop)
            }
            _ => context.check(),
        }
    }

    /// Gives the latency of a beat that has just finished.
    pub fn tick(&mut self, context: &Context, interval: Duration) -> Result<Option<Duration>> {
        let beat = self.advance(context, interval);
        if beat.as_ref().is_err_and(|error| !error.code().is_some_and(Code::is_context_gone)) {
            self.due = Some(
                Instant::now() + if self.resources.is_some() { interval } else { RETRY_AFTER },
            );
        }
        beat
    }

    fn advance(&mut self, context: &Context, interval: Duration) -> Result<Option<Duration>> {
        let generation = context.generation()?;
        if self.resources.as_ref().is_some_and(|resources| resources.generation != generation) {
            *self = Self::default();
        }
        let is_due = self.due.is_none_or(|due| Instant::now() >= due);
        let resources = match &mut self.resources {
            Some(resources) => resources,
            // Load the module as soon as the context is seen, when there is the least queued work
            // to wait for.
            None if is_due => self.resources.insert(Resources {
                generation,
                kernel: BeatKernel::load(context)?,
                stream: context.stream()?,
                in_flight_since: None,
            }),
            None => return Ok(None),
        };

        if resources.in_flight_since.is_none() && is_due {
            let now = Instant::now();
            resources.kernel.launch(context, &resources.stream)?;
            resources.in_flight_since = Some(now);
            self.due = Some(now + interval);
        }
        let Some(launched) = resources.in_flight_since else { return Ok(None) };
        while !context.is_idle(&resources.stream)? {
            if launched.elapsed() > PROMPT || is_leaving() {
                return Ok(None);
            }
            sleep((launched.elapsed() / 8).max(Duration::from_micros(20)));
        }
        resources.in_flight_since = None;
        Ok(Some(launched.elapsed()))
    }
}
