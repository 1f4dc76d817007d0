//! Unprotected tenants that compute steadily, and so show whether something hurt them.

use std::thread;
use std::time::Duration;

use crate::{Gpu, Process, Spawn, eventually, kernel_log};

/// The harm of a death takes a while to reach a neighbour.
const HARM_DELAY: Duration = Duration::from_millis(350);

pub struct Neighbours(pub Vec<Process>);

/// Contexts that one GPU can hold.
pub const PLACES: usize = 48;

/// Starts a client for each place, and returns once they are all idle.
#[track_caller]
pub fn fill(start: impl Fn() -> Process) -> Vec<Process> {
    let clients: Vec<_> = (0..PLACES).map(|_| start()).collect();
    clients.iter().for_each(|client| drop(client.expect_stdout("idle")));
    clients
}

impl Gpu {
    /// Returns once each of them is computing, on every GPU.
    #[track_caller]
    pub fn neighbours(&self, count: usize) -> Neighbours {
        let start = |_| match self.is_harmless() {
            true => self.tenant("open=all neighbour=until-eof").start().leaving_at_end_of_input(),
            false => self.tenant("open=all neighbour").start(),
        };
        let started: Vec<_> = (0..count).map(start).collect();
        for neighbour in &started {
            neighbour.expect("progress");
        }
        Neighbours(started)
    }

    /// Idle clients in each of GPU 0's places.
    #[track_caller]
    pub fn fill(&self) -> Vec<Process> {
        fill(|| self.tenant("open idle").start())
    }

    /// Whether any was hurt. If so, they are all replaced once the GPU has recovered.
    #[track_caller]
    pub fn replace_if_hurt(&self, neighbours: &mut Neighbours) -> bool {
        let (were_hurt, count) = (neighbours.were_hurt(), neighbours.0.len());
        if were_hurt {
            neighbours.0.clear();
            self.await_recovery();
            *neighbours = self.neighbours(count);
        }
        were_hurt
    }

    #[track_caller]
    pub fn await_recovery(&self) {
        eventually("a new client can run", || self.tenant("open").finish().status == 0);
        kernel_log::check();
    }
}

impl Neighbours {
    /// Whether any has failed or stopped. Call it after the death in question.
    pub fn were_hurt(&self) -> bool {
        thread::sleep(HARM_DELAY);
        self.0.iter().for_each(Process::skip_output);
        // The first lines may be of kernels that ended before now.
        let goes_on =
            |neighbour: &Process| (0..3).all(|_| neighbour.try_expect("progress").is_some());
        let were_hurt = !self.0.iter().all(goes_on);
        kernel_log::check();
        were_hurt
    }

    #[track_caller]
    pub fn assert_unhurt(&self) {
        assert!(!self.were_hurt(), "a neighbour was hurt");
    }

    #[track_caller]
    pub fn assert_hurt(&self) {
        assert!(self.were_hurt(), "no neighbour was hurt");
    }
}
