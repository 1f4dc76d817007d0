//! The steps that benchmarks take their figures from.

use std::thread;
use std::time::{Duration, Instant, UNIX_EPOCH};

use mps_shim_probe::Device;

use crate::cuda::Work;
use crate::gpu_steps::Batch;
use crate::{Outcome, say};

/// Queues kernels until the batch's whole time is ahead of the GPU, even if a launch had to wait.
pub fn backlog(work: Work, batch: Batch) -> Outcome {
    let mut earliest_end = Instant::now();
    for _ in 0..2 * batch.count {
        earliest_end = earliest_end.max(Instant::now()) + batch.length;
        work.spin(batch.length)?;
        if earliest_end - Instant::now() >= batch.length * batch.count as u32 {
            break;
        }
    }
    say!("backlog {} ms", (earliest_end - Instant::now()).as_millis());
    Ok(())
}

pub fn time_launches(work: Work, window: Duration) -> Outcome {
    rate(work, window, 1000, || work.spin(Duration::ZERO))
}

pub fn time_compute(work: Work, window: Duration) -> Outcome {
    rate(work, window, 8, work.cruncher()?)
}

/// One kernel of 100 µs at a time.
pub fn time_pauses(work: Work, window: Duration) -> Outcome {
    say!("timing");
    let (start, mut kernels, mut longest) = (Instant::now(), 0, Duration::ZERO);
    while start.elapsed() < window {
        let launched = Instant::now();
        work.spin(Duration::from_micros(100))?;
        work.synchronize()?;
        (kernels, longest) = (kernels + 1, longest.max(launched.elapsed()));
    }
    say!("rate {:.0}", f64::from(kernels) / start.elapsed().as_secs_f64());
    say!("pause {} us", longest.as_micros());
    Ok(())
}

fn rate(
    work: Work,
    window: Duration,
    between_waits: u32,
    launch: impl Fn() -> mps_shim_probe::Result<()>,
) -> Outcome {
    let (start, mut kernels) = (Instant::now(), 0);
    while start.elapsed() < window {
        (0..between_waits).try_for_each(|_| launch())?;
        work.synchronize()?;
        kernels += between_waits;
    }
    say!("rate {}", f64::from(kernels) / start.elapsed().as_secs_f64());
    Ok(())
}

pub fn poll(device: Device) -> Outcome {
    let context = device.open_context()?;
    // A stream shows a fault sooner than its context does.
    let stream = context.stream()?;
    say!("polling");
    while context.is_idle(&stream).is_ok() {
        thread::sleep(Duration::from_millis(1));
    }
    say!("seen {}", UNIX_EPOCH.elapsed()?.as_secs_f64());
    Ok(())
}
