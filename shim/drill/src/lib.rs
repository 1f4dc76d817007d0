//! Ends a busy victim in each way, with and without the shim, and counts the neighbours hurt.
//!
//! It never changes a setting of the GPU, and only its child processes load CUDA.
#![forbid(unsafe_code)]

pub mod actor;
mod process;
mod report;
mod stage;
mod way;

use std::iter::repeat_n;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use mps_shim_console::exit::Failure;

pub use report::{Report, Row, Verdict};
pub use stage::Stage;
pub use way::Way;

pub struct Plan {
    pub ways: Vec<Way>,
    pub rounds: u32,
    pub control_rounds: u32,
    pub queue: Duration,
}

/// One victim's end.
#[derive(Clone, Copy)]
struct Trial {
    way: Way,
    protected: bool,
}

/// Fills `rows` as it goes, so that a drill that is cut short still shows what it found.
pub async fn perform(plan: &Plan, stage: &mut Stage, rows: &mut Vec<Row>) -> Result<(), Failure> {
    let mut playable = Vec::new();
    for &way in &plan.ways {
        let skipped = if way.needs_container() { process::no_containers().await } else { None };
        if skipped.is_none() {
            playable.push((rows.len(), way));
        }
        rows.push(Row::new(way, skipped));
    }
    let sides =
        repeat_n(false, plan.control_rounds as usize).chain(repeat_n(true, plan.rounds as usize));
    let trials: Vec<_> = sides
        .flat_map(|protected| {
            playable.iter().map(move |&(row, way)| (row, Trial { way, protected }))
        })
        .collect();

    let style = ProgressStyle::with_template("{bar:30} {pos}/{len}, {eta} left: {msg}")?;
    let progress = ProgressBar::new(trials.len() as u64)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    for (index, &(row, trial)) in trials.iter().enumerate() {
        let side = if trial.protected { "with" } else { "without" };
        progress.set_message(format!("{}, {side} the shim", trial.way.label()));
        let next = trials.get(index + 1).map(|&(_, next)| next);
        rows[row].record(trial.protected, stage.play(trial, next).await?);
        progress.inc(1);
    }
    Ok(())
}
