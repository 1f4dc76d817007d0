//! Workloads that keep going.

use std::collections::VecDeque;
use std::time::Duration;
use std::{io, thread};

use crate::cuda::Work;
use crate::gpu_steps::Batch;
use crate::{Outcome, say};

const SHORT_KERNEL: Duration = Duration::from_millis(1);
const PAUSE: Duration = Duration::from_millis(20);

/// Keeps between three quarters of the batch and all of it queued.
pub fn stand(works: &[Work], batch: Batch, with_callbacks: bool) -> Outcome {
    let part = (batch.count / 4).max(1);
    let parts = (batch.count / part).max(1);
    let mut marks = VecDeque::new();
    for round in 1.. {
        for work in works {
            (0..part).try_for_each(|_| work.spin(batch.length))?;
            if with_callbacks {
                work.call_back()?;
            }
            marks.push_back(work.mark()?);
        }
        if round == parts {
            say!("standing");
        }
        if round >= parts {
            marks.drain(..works.len()).try_for_each(|mark| mark.wait())?;
        }
    }
    Ok(())
}

/// Spends nearly all its time inside the driver.
pub fn launch(work: Work) -> Outcome {
    work.spin(Duration::ZERO)?;
    say!("launching");
    loop {
        work.spin(Duration::ZERO)?;
    }
}

pub fn neighbour(works: &[Work], until_eof: bool) -> Outcome {
    let input = until_eof.then(|| thread::spawn(|| io::copy(&mut io::stdin(), &mut io::sink())));
    for round in (1_u64..).take_while(|_| input.as_ref().is_none_or(|input| !input.is_finished())) {
        works.iter().try_for_each(|&work| run_one(work))?;
        say!("progress {round}");
        thread::sleep(PAUSE);
    }
    Ok(())
}

pub fn swallow(work: Work) {
    say!("swallowing");
    let mut has_failed = false;
    loop {
        if let Some(error) = run_one(work).err().filter(|_| !has_failed) {
            has_failed = true;
            say!("swallowed: {error}");
        }
        thread::sleep(PAUSE);
    }
}

/// Spends most of its time inside a capture, in the mode that other threads can ruin.
pub fn capture(work: Work, rounds: usize) -> Outcome {
    const KERNELS: usize = 4;
    for round in 1..=rounds {
        work.enter()?.begin_capture()?;
        for _ in 0..KERNELS {
            work.spin(SHORT_KERNEL / 4)?;
            thread::sleep(PAUSE / 8);
        }
        match work.run_capture()? {
            KERNELS => say!("captured {round}"),
            nodes => return Err(format!("the graph has {nodes} nodes, not {KERNELS}").into()),
        }
    }
    Ok(())
}

/// Resets with work in flight.
pub fn reset(mut work: Work, rounds: usize) -> Outcome<Work> {
    for round in 1..=rounds {
        thread::sleep(PAUSE);
        work.spin(PAUSE)?;
        work.reset()?;
        work.release()?;
        work = Work::in_primary_context(work.device)?;
        run_one(work)?;
        say!("reset {round}");
    }
    Ok(work)
}

fn run_one(work: Work) -> mps_shim_probe::Result<()> {
    work.spin(SHORT_KERNEL).and_then(|()| work.synchronize())
}
