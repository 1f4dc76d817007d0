//! A model of ranks whose kernels wait for each other's launches, and of their agents.

use std::time::Duration;

use mps_shim_protocol::{Order, Report};

const LAUNCH: Duration = Duration::from_micros(10);
const QUEUE_ROOM: u64 = 256;

/// Each rank launches `burst` kernels, may wait for them, and then pauses on the host.
#[derive(Clone, Debug)]
pub struct Program {
    pub kernel: Duration,
    pub burst: u64,
    pub synchronizes: bool,
    /// One for each rank.
    pub pauses: Vec<Duration>,
}

pub struct Job {
    pub program: Program,
    pub ranks: Vec<Rank>,
    finished: u64,
    /// How long the oldest unfinished kernel has run.
    running_for: Duration,
}

#[derive(Default)]
pub struct Rank {
    pub launched: u64,
    pub life: Life,
    pause_left: Duration,
    is_synchronizing: bool,
    has_reported_work: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Life {
    #[default]
    Running,
    /// With what is left of its turn.
    Draining(Duration),
    Quiet,
    Dead,
}

impl Job {
    pub fn new(program: Program) -> Self {
        let ranks = program.pauses.iter().map(|_| Rank::default()).collect();
        Self { program, ranks, finished: 0, running_for: Duration::ZERO }
    }

    pub fn has_work(&self, rank: usize) -> bool {
        self.ranks[rank].launched > self.finished
    }

    /// Whether a kernel of its own waits for a launch that has not been made.
    pub fn is_ahead(&self, rank: usize) -> bool {
        self.ranks[rank].launched > self.launched_by_all()
    }

    fn launched_by_all(&self) -> u64 {
        self.ranks.iter().map(|rank| rank.launched).min().unwrap_or(0)
    }

    pub fn run_gpu(&mut self, time: Duration) {
        self.running_for += time;
        while self.finished < self.launched_by_all() && self.running_for >= self.program.kernel {
            self.finished += 1;
            self.running_for -= self.program.kernel;
        }
        if self.finished == self.launched_by_all() {
            self.running_for = Duration::ZERO;
        }
    }

    /// Lets time pass for one rank, and gives what its agent says.
    pub fn run_rank(&mut self, index: usize, time: Duration) -> Vec<Report> {
        match self.ranks[index].life {
            Life::Running => self.run_program(index, time),
            Life::Draining(Duration::ZERO) => return self.watch_gpu(index),
            Life::Draining(turn) => {
                self.run_program(index, turn.min(time));
                self.ranks[index].life = Life::Draining(turn.saturating_sub(time));
            }
            Life::Quiet | Life::Dead => {}
        }
        Vec::new()
    }

    fn run_program(&mut self, index: usize, mut time: Duration) {
        let (Program { burst, synchronizes, .. }, rank) = (&self.program, &mut self.ranks[index]);
        loop {
            let room = if rank.is_synchronizing { 1 } else { QUEUE_ROOM };
            if rank.launched >= self.finished + room {
                return;
            }
            let paused = time.min(rank.pause_left);
            (rank.is_synchronizing, rank.pause_left) = (false, rank.pause_left - paused);
            let Some(left) = time.checked_sub(paused + LAUNCH) else { return };
            (time, rank.launched) = (left, rank.launched + 1);
            if rank.launched % burst == 0 {
                (rank.is_synchronizing, rank.pause_left) =
                    (*synchronizes, self.program.pauses[index]);
            }
        }
    }

    fn watch_gpu(&mut self, index: usize) -> Vec<Report> {
        let (has_work, rank) = (self.has_work(index), &mut self.ranks[index]);
        match (has_work, std::mem::replace(&mut rank.has_reported_work, has_work)) {
            (true, true) => Vec::new(),
            (true, false) => vec![Report::Work { is_running: true }, Report::Parked],
            (false, _) => {
                rank.life = Life::Quiet;
                vec![Report::Work { is_running: false }, Report::Quiet { parkings: 1 }]
            }
        }
    }

    pub fn obey(&mut self, index: usize, order: &Order) -> Option<Report> {
        let (has_work, life) = (self.has_work(index), &mut self.ranks[index].life);
        match (order, *life) {
            (Order::Arm { .. }, Life::Running) => return Some(Report::Armed),
            (Order::ReportIfIdle, Life::Running) if !has_work => return Some(Report::Idle),
            (Order::Drain, Life::Running) => *life = Life::Draining(Duration::ZERO),
            (&Order::TakeTurn { length }, Life::Quiet) => *life = Life::Draining(length),
            (Order::TakeTurn { .. } | Order::Leave, Life::Running | Life::Draining(_)) => {
                panic!("{order:?} went to a client that is not quiet")
            }
            _ => {}
        }
        None
    }
}
