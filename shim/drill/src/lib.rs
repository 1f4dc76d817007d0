//! Ends a busy victim in each way, with and without the shim, and judges each departure.
//!
//! It never changes a setting of the GPU, and only its child processes load CUDA. Under the
//! witness it never lets work lose its memory, even if it is interrupted or killed.
#![forbid(unsafe_code)]

pub mod client;
mod health;
mod load;
mod process;
mod progress;
mod report;
mod session;
mod table;
mod timeline;
mod victim;
mod way;
pub mod witness;
mod worker;

use std::iter::repeat_n;
use std::time::Duration;

use mps_shim_console::exit::{Exit, Failure};
use mps_shim_console::values::Brief;
use serde::Serialize;

use self::load::LONGEST_QUEUE_TO_KILL;
use self::progress::Progress;
use self::report::Row;
use self::session::Session;

pub use health::Health;
pub use load::{LONGEST_QUEUE, Load};
pub use report::{Report, Verdict};
pub use way::Way;

const NEIGHBOURS: usize = 2;
/// The time allowed for any one step of another process, on a loaded machine.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    /// Time each departure while another process keeps it harmless
    Witness,
    /// Let departures fault the GPU, and count the neighbours hurt
    Fault,
}

pub struct Plan {
    pub method: Method,
    pub ways: Vec<Way>,
    pub rounds: u32,
    pub control_rounds: u32,
    pub load: Load,
}

/// One victim's end.
#[derive(Clone, Copy)]
struct Trial {
    number: usize,
    way: Way,
    protected: bool,
}

impl Plan {
    /// Whether a victim may die with its queue full, as every one without the shim does.
    fn may_kill(&self) -> bool {
        self.method == Method::Fault || self.load.may_be_killed()
    }

    async fn row(&self, way: Way) -> Row {
        let too_long = (!self.may_kill()).then(|| {
            format!("a kill with over {} queued is not safe", Brief(LONGEST_QUEUE_TO_KILL))
        });
        match way {
            Way::Stop | Way::Exit => Row::new(way, None, too_long),
            _ if too_long.is_some() => Row::new(way, too_long, None),
            _ if way.needs_container() => Row::new(way, process::no_containers().await, None),
            _ => Row::new(way, None, None),
        }
    }

    fn trials(&self, ways: &[Way]) -> Vec<Trial> {
        let controls = if self.may_kill() { self.control_rounds } else { 0 };
        let sides = repeat_n(false, controls as usize).chain(repeat_n(true, self.rounds as usize));
        let each = sides.flat_map(|protected| ways.iter().map(move |&way| (way, protected)));
        each.enumerate()
            .map(|(number, (way, protected))| Trial { number, way, protected })
            .collect()
    }
}

/// Fills the report as it goes, so that a drill that is cut short still shows what it found.
/// Whether it returns or is dropped, call [`finish`].
pub async fn perform(plan: &Plan, report: &mut Report) -> Result<(), Failure> {
    for &way in &plan.ways {
        report.ways.push(plan.row(way).await);
    }
    if report.ways_to_try().is_empty() {
        return Ok(());
    }
    let mut session = Session::start(&report.gpu.uuid, plan).await?;
    let is_contained = |row: &&mut Row| row.way.needs_container() && row.skipped.is_none();
    let contained: Vec<_> = report.ways.iter_mut().filter(is_contained).collect();
    if plan.method == Method::Witness && !contained.is_empty() {
        let skipped = session.no_sharing_with_containers().await;
        contained.into_iter().for_each(|row| *row = Row::new(row.way, skipped.clone(), None));
    }

    let trials = plan.trials(&report.ways_to_try());
    let progress = Progress::start(trials.len());
    for &trial in &trials {
        let side = if trial.protected { "with" } else { "without" };
        let label = format!("{}, {side} the shim", trial.way.label());
        progress.show(trial.number, &label);
        let departure = session.run(trial, trials.get(trial.number + 1).copied()).await?;
        let is_failure = departure.hurt && plan.method == Method::Witness;
        report.record(trial.way, trial.protected, departure);
        report.health.check_kernel_log(plan.method).await?;
        if is_failure {
            let message = format!(
                "a neighbour was hurt ({label}), which the witness should have prevented; read \
                 the kernel log before tenants return, and do not run the drill here again"
            );
            return Err(Failure::new(Exit::MpsUnavailable, message));
        }
    }
    Ok(())
}

/// Waits until all that the drill started has left, and looks at the GPU once more.
pub async fn finish(report: &mut Report) -> Result<(), Failure> {
    session::await_leaving().await;
    let log = report.health.check_kernel_log(report.method).await;
    report.health.check_recovery_action(&report.gpu.uuid).await.and(log)
}
