use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use mps_shim_console::exit::{Exit, Failure, Outcome};
use mps_shim_console::values::Brief;
use mps_shim_serve::socket::{Shim, Target};
use nix::poll::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::block_on;

/// Exits under escrow, and the hold after a crash, go on after the SIGKILL.
const PAST_DEADLINE: Duration = Duration::from_secs(15);
/// The workload can move the deadline, so it is read again and again.
const REREAD_MILLIS: u16 = 500;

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
        let end = args.wait.then(|| end_of(&shim)).transpose().map_err(|error| {
            let message =
                format!("cannot watch the shim: {error}; --wait needs Linux 5.3 or later");
            Failure::new(Exit::Shim, message)
        })?;
        shim.stop().await?;
        match end {
            Some(end) => wait(&shim, end).await,
            None => Ok(Exit::SUCCESS),
        }
    })
}

/// Becomes readable when the shim has exited.
fn end_of(shim: &Shim) -> io::Result<OwnedFd> {
    let pid = Pid::from_raw(shim.pid()).ok_or(io::ErrorKind::NotFound)?;
    Ok(pidfd_open(pid, PidfdFlags::empty())?)
}

async fn wait(shim: &Shim, end: OwnedFd) -> Outcome {
    let mut deadline = Instant::now();
    while poll(&mut [PollFd::new(end.as_fd(), PollFlags::POLLIN)], REREAD_MILLIS)? == 0 {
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
