//! A private control daemon with neighbours at work, on which victims end one after another.

use std::time::{Duration, Instant};

use futures_util::future::{join_all, try_join_all};
use mps_shim_console::exit::{Exit, Failure};
use mps_shim_mps::control::{Control, Server, ToolError};
use mps_shim_mps::process::ControlDaemon;
use mps_shim_protocol::Gpu;
use nix::sys::prctl::set_child_subreaper;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use tempfile::TempDir;
use tokio::time::{sleep, timeout};

use super::Trial;
use super::actor::QUEUED_KERNELS;
use super::process::{Actor, PATIENCE};

pub const NEIGHBOURS: usize = 2;
/// The driver takes a while to tell the neighbours of a fault.
const SETTLE: Duration = Duration::from_millis(350);
/// A neighbour that finishes no kernel in this time has stopped.
const STALL: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(10);

pub struct Departure {
    pub hurt: bool,
    /// From the blow until the victim and its shim had gone.
    pub took: Duration,
    /// What the victim and its shim wrote.
    pub log: String,
}

pub struct Stage {
    queue: Duration,
    neighbours: Vec<Actor>,
    /// The next trial's victim, attached and idle.
    understudy: Option<Actor>,
    control: Control,
    daemon: ControlDaemon,
    _pipes: TempDir,
}

impl Stage {
    pub fn new(gpu: &Gpu, queue: Duration) -> Result<Self, Failure> {
        set_child_subreaper(true)?;
        let pipes = TempDir::with_prefix("mps-shim-drill-")?;
        let control = Control { directory: pipes.path().into(), deadline: PATIENCE };
        let daemon = ControlDaemon::spawn(pipes.path(), std::slice::from_ref(gpu), false, |_| {})
            .map_err(|error| Failure::new(Exit::MpsUnavailable, error))?;
        Ok(Self { queue, neighbours: Vec::new(), understudy: None, control, daemon, _pipes: pipes })
    }

    pub(super) async fn play(
        &mut self,
        trial: Trial,
        next: Option<Trial>,
    ) -> Result<Departure, Failure> {
        if self.neighbours.is_empty() {
            self.seat_neighbours().await?;
        }
        let pipes = &self.control.directory;
        let mut victim = match self.understudy.take() {
            Some(victim) => victim,
            None => Actor::victim(trial, self.queue, pipes).await?,
        };
        if !victim.works(PATIENCE).await {
            return Err(victim.failed("fill its queue"));
        }
        // The blow may fall at any point in a kernel.
        sleep((self.queue / QUEUED_KERNELS).mul_f64(fastrand::f64())).await;
        victim.strike(trial).await?;
        let struck = Instant::now();
        victim.gone().await?;
        let took = struck.elapsed();

        // The next victim attaches during the wait, which it then does not add to.
        let look = async {
            sleep(SETTLE).await;
            let working = join_all(self.neighbours.iter_mut().map(|one| one.works(STALL))).await;
            if working.contains(&false) { Err(()) } else { Ok(()) }
        };
        let prepare = async {
            let Some(next) = next else { return Ok(None) };
            Ok(Actor::victim(next, self.queue, pipes).await.ok())
        };
        let unhurt = tokio::try_join!(look, prepare);
        let hurt = unhurt.is_err();
        match unhurt {
            Ok(((), understudy)) => self.understudy = understudy,
            Err(()) => drop(try_join_all(self.neighbours.drain(..).map(Actor::dismiss)).await?),
        }
        Ok(Departure { hurt, took, log: victim.log() })
    }

    async fn seat_neighbours(&mut self) -> Result<(), Failure> {
        let answered = self.daemon.answers(&self.control).await;
        answered.map_err(|error| Failure::new(Exit::MpsUnavailable, error))?;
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

    async fn start_neighbours(&self) -> Result<Vec<Actor>, Failure> {
        let stuck = "the drill's MPS server stays in FAULT with no client; check the kernel log";
        let recovered = timeout(PATIENCE, self.recovered()).await;
        recovered.map_err(|_| Failure::new(Exit::MpsUnavailable, stuck))??;
        try_join_all((0..NEIGHBOURS).map(|_| Actor::neighbour(&self.control.directory))).await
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

    /// Ends everything that the drill started, and waits until it has gone.
    pub async fn clear(self) {
        drop((self.neighbours, self.understudy));
        self.daemon.end().await;
        let _ = timeout(PATIENCE, async {
            while let Ok(status) = waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                if status == WaitStatus::StillAlive {
                    sleep(POLL).await;
                }
            }
        })
        .await;
    }
}
