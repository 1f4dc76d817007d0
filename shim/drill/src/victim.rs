//! Starting a victim, and ending it in its way.

use std::env;
use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::time::Duration;

use mps_shim_console::exit::{Exit, Failure};
use mps_shim_console::values::Brief;
use mps_shim_linux::process::Process as Target;
use mps_shim_linux::procfs::children;
use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::client::{Order, READY_WITH_AGENT};
use crate::process::{self, Process};
use crate::{Load, Method, PATIENCE, Plan, Trial, Way};

/// A hold of just the queue's length would leave a margin of nothing.
const SPARE_HOLD: Duration = Duration::from_millis(50);

pub struct Victim {
    pub process: Process,
    pub trial: Trial,
    /// The victim's `TMPDIR`, since a shim that is killed can leave its agent's file behind.
    _scratch: TempDir,
}

impl Victim {
    /// Returns once the victim is attached and idle, and held if the method has a witness.
    pub async fn start(trial: Trial, plan: &Plan, directory: &Path) -> Result<Self, Failure> {
        let Load { queue, kernel } = plan.load;
        let mut wrappers = if trial.way.needs_container() { process::container() } else { vec![] };
        if trial.protected {
            wrappers.extend(shim(queue)?);
        }
        let scratch = TempDir::new_in(directory)?;
        let mut command = process::command(wrappers, "victim", directory)?;
        command.env("TMPDIR", scratch.path());
        command.arg(format!("--queue={}ns", queue.as_nanos()));
        command.arg(format!("--kernel={}ns", kernel.as_nanos()));
        command.args((trial.way == Way::ContainerFork).then_some("--fork"));
        if plan.method == Method::Witness {
            command.arg("--witness").arg(directory).arg(format!("--name={}", trial.number));
        }
        let mut process = Process::start("victim", &mut command)?;
        let ready = process.line(PATIENCE).await.ok_or_else(|| process.failed("start"))?;
        if !plan.may_kill() && ready != READY_WITH_AGENT {
            let message = "the driver did not load the shim's agent, so nothing would wait for so \
                long a queue; `mps-shim doctor` may say why";
            return Err(Failure::new(Exit::MpsUnavailable, message));
        }
        Ok(Self { process, trial, _scratch: scratch })
    }

    /// Finds whom to signal, which takes too long to do while the queue runs.
    pub fn target(&self) -> io::Result<Target> {
        let outermost = self.process.pid()?;
        if !(self.trial.way.needs_container()
            || self.trial.way == Way::Kill && self.trial.protected)
        {
            return Ok(Target::open(outermost.as_raw()));
        }
        children(outermost)
            .pop()
            .map(|pid| Target::open(pid.as_raw()))
            .ok_or_else(|| io::Error::other("the victim exited before the drill could end it"))
    }

    pub async fn strike(&mut self, target: &Target) -> io::Result<()> {
        match self.trial.way {
            Way::Segfault => self.process.order(Order::Segfault).await,
            Way::Exit => self.process.order(Order::Exit).await,
            Way::Stop => target.signal(Signal::SIGTERM),
            Way::Kill | Way::Container | Way::ContainerFork => target.kill(),
        }
    }
}

/// The timeouts are so long that the shim never has to kill.
fn shim(queue: Duration) -> io::Result<Vec<OsString>> {
    let drain = queue + PATIENCE / 3;
    let options = format!(
        "run --mps off --crash-hold {} --drain-timeout {} --stop-timeout {} --",
        Brief(queue + SPARE_HOLD),
        Brief(drain),
        Brief(2 * drain)
    );
    Ok([env::current_exe()?.into()].into_iter().chain(options.split(' ').map(Into::into)).collect())
}
