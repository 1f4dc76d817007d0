//! A private control daemon with neighbours at work, on which victims end one after another.

use std::path::Path;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use mps_shim_console::exit::{Exit, Failure};
use mps_shim_linux::child::{has_children, reap_orphans};
use mps_shim_mps::control::{Control, Server, ToolError};
use mps_shim_protocol::Gpu;
use nix::sys::prctl::set_child_subreaper;
use tokio::time::{sleep, timeout};

use crate::process::{self, Process};
use crate::report::{Departure, Timeline};
use crate::victim::Victim;
use crate::witness::{Event, now};
use crate::{LONGEST_QUEUE, Method, NEIGHBOURS, PATIENCE, Plan, Trial, Way};

/// The driver takes a while to tell the neighbours of a fault.
const SETTLE: Duration = Duration::from_millis(350);
/// A neighbour that finishes no kernel in this time has stopped.
const STALL: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(10);

pub struct Session<'a> {
    plan: &'a Plan,
    neighbours: Vec<Process>,
    /// The next trial's victim, which is already attached and idle.
    next_victim: Option<Victim>,
    control: Control,
    /// The witness owns the control daemon and the directory, under either method.
    witness: Process,
}

impl<'a> Session<'a> {
    pub async fn start(gpu: &Gpu, plan: &'a Plan) -> Result<Self, Failure> {
        set_child_subreaper(true)?;
        let mut command = process::command(Vec::new(), "witness", Path::new(""))?;
        let mut witness = Process::start("witness", command.args(["--gpu", &gpu.0]))?;
        // So that the server outlasts every client, even if this process is killed.
        witness.share_input()?;
        let Some(Event::Ready { directory }) = next_event(&mut witness).await else {
            return Err(witness.failed("start"));
        };
        let control = Control { directory, deadline: PATIENCE };
        let mut session =
            Self { plan, neighbours: Vec::new(), next_victim: None, control, witness };
        session.attach_neighbours().await.map(|()| session)
    }

    /// Why a victim in a pid namespace cannot be watched, if it cannot.
    pub async fn no_sharing_with_containers(&self) -> Option<String> {
        let trial = Trial { number: usize::MAX, way: Way::Container, protected: true };
        let failure = Victim::start(trial, self.plan, &self.control.directory).await.err()?;
        let reason = "this driver shares no memory with another pid namespace";
        failure.message.contains("cuIpcOpenMemHandle").then(|| reason.into())
    }

    pub async fn run(&mut self, trial: Trial, next: Option<Trial>) -> Result<Departure, Failure> {
        if self.neighbours.is_empty() {
            self.attach_neighbours().await?;
        }
        let (plan, directory) = (self.plan, &self.control.directory);
        let mut victim = match self.next_victim.take() {
            Some(victim) => victim,
            None => Victim::start(trial, plan, directory).await?,
        };
        let target = victim.target()?;
        if !victim.process.works(PATIENCE).await {
            return Err(victim.process.failed("fill its queue"));
        }
        // The victim should be ended at a random point in a kernel.
        sleep(plan.load.kernel.mul_f64(fastrand::f64())).await;
        if !self.witness.is_running() {
            return Err(self.witness.failed("keep running"));
        }
        let struck = now();
        victim.strike(&target).await?;

        let (mut took, mut timeline) = (0.0, None);
        let judge = async {
            victim.process.gone(plan.load.queue + PATIENCE).await?;
            took = now() - struck;
            if plan.method == Method::Witness {
                timeline = Some(await_departure(&mut self.witness, trial, struck).await?);
            }
            // Under the witness, harm that shows late is found after the next departure.
            if plan.method == Method::Fault || next.is_none() {
                sleep(SETTLE).await;
            }
            let working = join_all(self.neighbours.iter_mut().map(|one| one.works(STALL))).await;
            Ok::<_, Failure>(working.contains(&false))
        };
        // The next victim attaches meanwhile. It waits until this one's work is over, since making
        // a context takes locks that could delay a release.
        let prepare = async {
            let next = next.filter(|_| plan.method == Method::Witness)?;
            sleep(plan.load.queue).await;
            Victim::start(next, plan, directory).await.ok()
        };
        let (hurt, next_victim) = tokio::join!(judge, prepare);
        let hurt = hurt?;
        self.next_victim = next_victim;
        if hurt && plan.method == Method::Fault {
            try_join_all(self.neighbours.drain(..).map(Process::kill)).await?;
        }
        Ok(Departure { hurt, took, timeline, log: victim.process.log() })
    }

    async fn attach_neighbours(&mut self) -> Result<(), Failure> {
        // A server that has only just left FAULT may still turn a newcomer away.
        self.neighbours = match self.start_neighbours().await {
            Ok(neighbours) => neighbours,
            Err(_) => {
                sleep(SETTLE).await;
                self.start_neighbours().await?
            }
        };
        let servers = self.servers().await?;
        for neighbour in &mut self.neighbours {
            let pid = neighbour.pid()?.as_raw();
            if !servers.iter().any(|server| server.clients.contains(&pid)) {
                return Err(neighbour.failed("attach to MPS"));
            }
        }
        Ok(())
    }

    async fn start_neighbours(&self) -> Result<Vec<Process>, Failure> {
        let stuck = "the drill's MPS server stays in FAULT with no client; check the kernel log";
        let recovered = timeout(PATIENCE, self.recovered()).await;
        recovered.map_err(|_| Failure::new(Exit::MpsUnavailable, stuck))??;
        let start = |_| async {
            let mut command = process::command(Vec::new(), "neighbour", &self.control.directory)?;
            let mut neighbour = Process::start("neighbour", &mut command)?;
            match neighbour.line(PATIENCE).await {
                Some(_) => Ok(neighbour),
                None => Err(neighbour.failed("start")),
            }
        };
        try_join_all((0..NEIGHBOURS).map(start)).await
    }

    async fn recovered(&self) -> Result<(), Failure> {
        while self.servers().await?.iter().any(Server::is_faulted) {
            sleep(POLL).await;
        }
        Ok(())
    }

    async fn servers(&self) -> Result<Vec<Server>, Failure> {
        self.control.servers().await.map_err(ToolError::unavailable)
    }
}

/// Waits until all that a dropped session started has left.
pub async fn await_leaving() {
    let _ = timeout(LONGEST_QUEUE + PATIENCE, async {
        while has_children() {
            sleep(POLL).await;
            reap_orphans();
        }
    })
    .await;
}

async fn next_event(witness: &mut Process) -> Option<Event> {
    serde_json::from_str(&witness.line(2 * PATIENCE).await?).ok()
}

async fn await_departure(
    witness: &mut Process,
    trial: Trial,
    struck: f64,
) -> Result<Timeline, Failure> {
    let number = trial.number.to_string();
    loop {
        match next_event(witness).await.ok_or_else(|| witness.failed("answer"))? {
            Event::Departed { name, work_ended, released } if name == number => {
                return Ok(Timeline {
                    work_ended: work_ended - struck,
                    released: released - struck,
                });
            }
            Event::Unjudged { name, reason } if name == number => {
                let message = format!("the witness could not judge a departure: {reason}");
                return Err(Failure::new(Exit::MpsUnavailable, message));
            }
            _ => {}
        }
    }
}
