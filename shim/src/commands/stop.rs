use std::time::{Duration, Instant};

use mps_shim_console::exit::{Exit, Failure, Outcome};
use mps_shim_console::values::Brief;
use mps_shim_linux::process::Process;
use mps_shim_serve::socket::{Shim, Target};
use tokio::time::timeout;

use super::block_on;

/// Exits under escrow, and the hold after a crash, go on after the SIGKILL.
const PAST_DEADLINE: Duration = Duration::from_secs(15);
/// The workload can move the deadline, so it is read again and again.
const REREAD: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// Return only once the shim has ended
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    target: Target,
}

pub fn run(args: Args) -> Outcome {
    block_on(async {
        let shim = args.target.find().await?;
        // Opened before the request, whose answer then proves that the pid was still the shim's.
        let process = args.wait.then(|| Process::with_pidfd(shim.pid())).transpose();
        let process = process.map_err(|error| {
            let message =
                format!("cannot watch the shim: {error}; --wait needs Linux 5.3 or later");
            Failure::new(Exit::Shim, message)
        })?;
        shim.stop().await?;
        match process {
            Some(process) => wait(&shim, &process).await,
            None => Ok(Exit::SUCCESS),
        }
    })
}

async fn wait(shim: &Shim, process: &Process) -> Outcome {
    let mut deadline = Instant::now();
    while timeout(REREAD, process.ended()).await.is_err() {
        if deadline.elapsed() > PAST_DEADLINE {
            let message = format!(
                "the shim with pid {} is still running {} after its stop's deadline; see its log",
                shim.pid(),
                Brief(PAST_DEADLINE)
            );
            return Err(Failure::new(Exit::Shim, message));
        }
        deadline = coming_deadline(shim).await.unwrap_or(deadline);
    }
    Ok(Exit::SUCCESS)
}

async fn coming_deadline(shim: &Shim) -> Option<Instant> {
    let status = shim.status().await.ok()?;
    let left = status.seconds_left().filter(|&left| left > 0.0)?;
    Instant::now().checked_add(Duration::try_from_secs_f64(left).ok()?)
}
