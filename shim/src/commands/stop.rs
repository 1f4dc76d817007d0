use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use mps_shim_console::exit::{Exit, Failure, Outcome};
use mps_shim_console::values::Brief;
use mps_shim_linux::process::Process;
use mps_shim_protocol::status::Status;
use mps_shim_serve::socket::{Shim, Target};
use nix::poll::{PollFd, PollFlags, poll};
use tokio::time::timeout;

use super::block_on;

/// Exits under escrow, and the hold after a crash, go on after the SIGKILL.
pub const PAST_DEADLINE: Duration = Duration::from_secs(15);
/// The workload can move the deadline, so it is read again and again.
const REREAD: Duration = Duration::from_millis(500);
/// How long the question waits for its answer.
const ANSWER_MILLIS: u16 = 30_000;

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
        let has_a_person = io::stdin().is_terminal() && io::stderr().is_terminal();
        if has_a_person && !args.target.is_named() && !is_confirmed(&shim).await? {
            return Err(Failure::new(
                Exit::NEGATIVE,
                "nothing was stopped; in a script, `mps-shim stop --shim daemon` stops it unasked",
            ));
        }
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

/// On a host, the only shim is the daemon. Someone who types a bare `stop` there may mean a tenant.
async fn is_confirmed(shim: &Shim) -> Result<bool, Failure> {
    let Ok(Status::Daemon(daemon)) = shim.status().await else { return Ok(true) };
    let consequence = match daemon.keeps_servers {
        true => "Tenants run on, but nothing holds their memory or admits new ones with budgets.",
        false => "Every tenant that is still running then loses its MPS server.",
    };
    write!(
        io::stderr(),
        "This stops the daemon (pid {}), which serves this host's GPUs. {consequence}\n\
         To stop one tenant, use `mps-shim tenant stop NAME`.\n\
         Stop the daemon? [y/N] ",
        daemon.pid
    )?;
    let mut answer = String::new();
    let input = io::stdin();
    if poll(&mut [PollFd::new(input.as_fd(), PollFlags::POLLIN)], ANSWER_MILLIS)? > 0 {
        input.read_line(&mut answer)?;
    }
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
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
