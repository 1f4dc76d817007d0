use std::env;
use std::io::{self, Write};
use std::time::Duration;

use clap::{ValueEnum, value_parser};
use futures_util::StreamExt;
use mps_shim_console::exit::{Exit, Failure, Outcome};
use mps_shim_console::values::{self, choice};
use mps_shim_drill::actor::{self, Role};
use mps_shim_drill::{Plan, Report, Stage, Verdict, Way};
use mps_shim_mps::gpus::{self, Card};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook_tokio::Signals;

const CAUTION: &str = "warning: the drill faults this GPU on purpose. Such a fault has been followed \
    by Xid 109, for which NVIDIA advises a GPU reset, so read the kernel log afterwards";

#[derive(clap::Args)]
pub struct Args {
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// The GPU's index or UUID [default: the first in CUDA_VISIBLE_DEVICES, or 0]
    #[arg(long)]
    gpu: Option<String>,
    /// Departures under the shim, for each way
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..=10_000))]
    rounds: u32,
    /// Departures without the shim, for each way
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u32).range(0..=10_000))]
    control_rounds: u32,
    /// The ways in which victims end [default: all]
    #[arg(long, value_delimiter = ',', value_parser = choice::<Way>())]
    way: Vec<Way>,
    /// How much work each victim keeps queued, from 20ms to 10s
    #[arg(long, value_name = "DURATION", default_value = "200ms", value_parser = queue)]
    queue: Duration,
    #[arg(long, hide = true)]
    actor: Option<Role>,
}

fn queue(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(20)..=Duration::from_secs(10);
    Some(values::duration(text)?)
        .filter(|queue| allowed.contains(queue))
        .ok_or_else(|| "give a time from 20ms to 10s".into())
}

pub fn run(args: Args) -> Outcome {
    match args.actor {
        Some(role) => actor::act(role, args.queue),
        None => super::block_on(direct(args)),
    }
}

async fn direct(args: Args) -> Outcome {
    let card = idle_gpu(args.gpu).await?;
    let _ = writeln!(io::stderr(), "{CAUTION}");
    let mut ways = Way::value_variants().to_vec();
    ways.retain(|way| args.way.is_empty() || args.way.contains(way));
    let plan =
        Plan { ways, rounds: args.rounds, control_rounds: args.control_rounds, queue: args.queue };

    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP, SIGQUIT])?;
    let mut stage = Stage::new(&card.uuid, plan.queue)?;
    let mut rows = Vec::new();
    let performed = tokio::select! {
        performed = mps_shim_drill::perform(&plan, &mut stage, &mut rows) => performed,
        Some(signal) = signals.next() => {
            Err(Failure::new(Exit::Signal(signal), "the drill was interrupted"))
        }
    };
    stage.clear().await;

    let report = Report::new(card, plan.queue, rows);
    let exit = if report.verdict == Verdict::Protected { Exit::SUCCESS } else { Exit::NEGATIVE };
    if let Some(report) = if performed.is_ok() { Some(report) } else { report.cut_short() } {
        let text =
            if args.json { serde_json::to_string_pretty(&report)? } else { report.to_string() };
        writeln!(io::stdout(), "{text}")?;
    }
    performed.map(|()| exit)
}

async fn idle_gpu(name: Option<String>) -> Result<Card, Failure> {
    let visible = env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
    let first_visible = visible.split(',').next().filter(|first| !first.trim().is_empty());
    let cards = gpus::list().await?;
    let card = gpus::find(&cards, name.as_deref().or(first_visible).unwrap_or("0"))?;
    let users = gpus::users(&card.uuid).await?;
    if !users.is_empty() {
        let message = format!(
            "GPU {} is in use by {users:?}, and the drill faults its GPU on purpose; \
             stop those processes, or choose an idle GPU with --gpu",
            card.index
        );
        return Err(Failure::new(Exit::MpsUnavailable, message));
    }
    Ok(card.clone())
}
