//! The daemon's own start and stop.

use mps_shim_console::values::Brief;
use tracing::info;

use super::event::Action;
use super::facts::Time;
use super::turn::Turn;

#[derive(Default)]
pub struct Life {
    stop_deadline: Option<Time>,
    is_announced: bool,
}

/// The state of the servers and the holds, which decides when the daemon is ready and when it may
/// exit.
pub struct Progress {
    /// `None` while a GPU still waits for its first server. `Err` says why no GPU got one.
    pub start: Option<Result<(), String>>,
    /// Every server has ended, or is one that the next daemon can adopt.
    pub are_servers_settled: bool,
    pub is_holding: bool,
}

impl Life {
    pub fn stop_deadline(&self) -> Option<Time> {
        self.stop_deadline
    }

    pub fn stop(&mut self, turn: &Turn) {
        if self.stop_deadline.is_some() {
            return;
        }
        self.stop_deadline = Some(turn.now + turn.rules.stop_timeout);
        if turn.rules.keep_servers {
            info!("stopping, and leaving the servers to the next daemon");
        } else {
            info!(timeout = %Brief(turn.rules.stop_timeout), "stopping once the clients have left");
        }
    }

    pub fn settle(&mut self, progress: &Progress, turn: &mut Turn) {
        match (self.stop_deadline, &progress.start) {
            (Some(deadline), _) => {
                turn.wake_at(deadline);
                // Exiting would end the holds early, so the daemon waits for them until the
                // deadline.
                if progress.are_servers_settled && (!progress.is_holding || turn.now >= deadline) {
                    turn.act(Action::Exit(Ok(())));
                }
            }
            (None, Some(Ok(()))) if !self.is_announced => {
                self.is_announced = true;
                turn.act(Action::AnnounceReady);
            }
            (None, Some(Err(why))) if !self.is_announced => {
                turn.act(Action::Exit(Err(why.clone())))
            }
            (None, _) => {}
        }
    }
}
