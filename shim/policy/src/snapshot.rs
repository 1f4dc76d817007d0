use std::time::Instant;

use mps_shim_protocol::Escrow;
use mps_shim_protocol::status::tenant::{Client, Snapshot, State, Stop};
use nix::unistd::Pid;

use super::Machine;
use super::life::Life;

impl Machine {
    pub fn main_process(&self) -> Option<Pid> {
        self.life.as_ref().filter(|life| life.main_exit.is_none()).map(|life| life.main)
    }

    /// Whether the workload has started, and no stop has.
    pub fn is_running(&self) -> bool {
        self.life.as_ref().is_some_and(|life| life.stop.is_none())
    }

    /// All but the shim's own pid, name and command.
    pub fn snapshot(&self, now: Instant) -> Snapshot {
        let starting = Snapshot { restarts: self.restarts, ..Snapshot::default() };
        let Some(life) = &self.life else { return starting };
        let seconds = |from: Instant, to: Instant| {
            to.saturating_duration_since(from).as_millis() as f64 / 1000.0
        };
        let stop = life.stop.as_ref().map(|stop| Stop {
            reason: stop.cause.to_string(),
            elapsed_seconds: seconds(stop.began, now),
            drain_in_seconds: seconds(now, stop.drain_at),
            deadline_in_seconds: seconds(now, stop.deadline),
        });
        let clients =
            life.clients.values().filter(|client| client.is_linked()).map(|client| Client {
                pid: client.pid.as_raw(),
                command: client.command.clone(),
                gpus: client.standing.gpus.clone(),
                under_mps: client.standing.under_mps,
                has_agent: true,
                in_escrow: client.standing.escrow == Escrow::Held,
                last_beat_seconds_ago: client.last_beat.map(|beat| seconds(beat, now)),
                error: client.standing.fault,
            });
        let strangers =
            life.suspects.iter().filter(|(_, is_reported)| **is_reported).map(|(pid, _)| Client {
                pid: pid.as_raw(),
                command: "(no agent)".into(),
                ..Client::default()
            });
        Snapshot {
            state: state(life),
            workload_pid: self.main_process().map(Pid::as_raw),
            workload_ready: life.words.ready,
            workload_status: life.words.status.clone(),
            fault: life.fault,
            stop,
            clients: clients.chain(strangers).collect(),
            ..starting
        }
    }
}

fn state(life: &Life) -> State {
    if life.fault.is_some() {
        State::Faulted
    } else if life.stop.is_some() || life.words.stopping {
        State::Stopping
    } else if life.clients.values().any(|client| client.is_stalled) {
        State::Stalled
    } else {
        State::Running
    }
}
