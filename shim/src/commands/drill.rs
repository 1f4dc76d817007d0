use std::env;
use std::io::{self, IsTerminal, Write};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ValueEnum, value_parser};
use futures_util::StreamExt;
use mps_shim_console::exit::{Exit, Failure, Outcome};
use mps_shim_console::values::{self, choice};
use mps_shim_drill::{
    Health, LONGEST_QUEUE, Load, Method, Plan, Report, Verdict, Way, client, witness,
};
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
    /// How to judge each exit; `fault` faults the GPU on purpose
    #[arg(long, default_value = "witness", value_parser = choice::<Method>())]
    method: Method,
    /// How many exits to try under the shim, for each way of ending
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..=10_000))]
    rounds: u32,
    /// How many exits to try without the shim, for each way of ending
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u32).range(0..=10_000))]
    control_rounds: u32,
    /// The ways in which the test programs, the victims, are ended [default: all]
    #[arg(long, value_delimiter = ',', value_parser = choice::<Way>())]
    way: Vec<Way>,
    /// How much work each victim keeps queued, from 20ms to 10s [default: 200ms, or two kernels]
    #[arg(long, value_name = "TIME", value_parser = within(Duration::from_millis(20)..=LONGEST_QUEUE))]
    queue: Option<Duration>,
    /// The length of each of the victim's kernels, from 500us to 5s [default: a fortieth of the queue]
    #[arg(long, value_name = "TIME", value_parser = within(Duration::from_micros(500)..=LONGEST_QUEUE / 2))]
    kernel: Option<Duration>,

    #[arg(long, hide = true)]
    role: Option<Role>,
    /// The directory of the witness that is to hold this victim, and the name that it goes by there.
    #[arg(long, hide = true, requires_all = ["role", "name"])]
    witness: Option<PathBuf>,
    #[arg(long, hide = true, requires = "witness")]
    name: Option<String>,
    #[arg(long, hide = true, requires = "role")]
    fork: bool,
}

/// The processes that a drill starts are this same command.
#[derive(Clone, Copy, ValueEnum)]
enum Role {
    Witness,
    Observer,
    Neighbour,
    Victim,
}

fn within(allowed: RangeInclusive<Duration>) -> impl Fn(&str) -> Result<Duration, String> + Clone {
    move |text| {
        Some(values::duration(text)?)
            .filter(|time| allowed.contains(time))
            .ok_or_else(|| format!("give a time from {:?} to {:?}", allowed.start(), allowed.end()))
    }
}

pub fn run(args: Args) -> Outcome {
    let load = Load::new(args.queue, args.kernel).map_err(|why| Failure::new(Exit::Shim, why))?;
    match args.role {
        None => super::block_on(drill(args, load)),
        Some(Role::Witness) => super::block_on(witness::run(args.gpu)),
        Some(Role::Observer) => witness::observer::run(),
        Some(Role::Neighbour) => client::neighbour(),
        Some(Role::Victim) => {
            client::victim(load, args.fork, args.witness.as_deref().zip(args.name))
        }
    }
}

async fn drill(args: Args, load: Load) -> Outcome {
    let Args { method, rounds, control_rounds, .. } = args;
    let card = idle_gpu(args.gpu).await?;
    let health = Health::before(&card.uuid).await?;
    if method == Method::Fault {
        let _ = writeln!(io::stderr(), "{CAUTION}");
    }
    let mut ways = Way::value_variants().to_vec();
    ways.retain(|way| args.way.is_empty() || args.way.contains(way));
    let plan = Plan { method, ways, rounds, control_rounds, load };

    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP, SIGQUIT])?;
    let mut report = Report::new(card, &plan, health);
    let performed = tokio::select! {
        performed = mps_shim_drill::perform(&plan, &mut report) => performed,
        Some(signal) = signals.next() => {
            Err(Failure::new(Exit::Signal(signal), "the drill was interrupted"))
        }
    };
    let performed = match (performed, mps_shim_drill::finish(&mut report).await) {
        (Err(first), Err(then)) => {
            Err(Failure::new(first.exit, format!("{}\n{}", first.message, then.message)))
        }
        (performed, finished) => performed.and(finished),
    };

    let exit = if report.verdict == Verdict::Protected { Exit::SUCCESS } else { Exit::NEGATIVE };
    if let Some(report) = if performed.is_ok() { Some(report) } else { report.cut_short() } {
        let in_colour =
            io::stdout().is_terminal() && env::var_os("NO_COLOR").is_none_or(|set| set.is_empty());
        let text = if args.json {
            serde_json::to_string_pretty(&report)?
        } else {
            report.to_text(in_colour)
        };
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
            "GPU {} is in use by {users:?}, and the drill needs one to itself; \
             stop those processes, or choose an idle GPU with --gpu",
            card.index
        );
        return Err(Failure::new(Exit::MpsUnavailable, message));
    }
    Ok(card.clone())
}
