use std::time::Instant;

use mps_shim_protocol::Escrow;
use mps_shim_protocol::status::tenant::{Client, Snapshot, State, Stop};
use nix::unistd::Pid;

use crate::timeline::Timeline;
use crate::workload::Workload;

pub fn of(workload: &Workload, timeline: Option<&Timeline>, now: Instant) -> Snapshot {
    let seconds =
        |from: Instant, to: Instant| to.saturating_duration_since(from).as_millis() as f64 / 1000.0;
    let stop = timeline.map(|timeline| Stop {
        reason: timeline.cause.to_string(),
        elapsed_seconds: seconds(timeline.began, now),
        drain_in_seconds: seconds(now, timeline.drain_at),
        deadline_in_seconds: seconds(now, timeline.deadline),
    });
    let linked = workload.clients.present.values().filter(|client| client.is_linked());
    let clients = linked.map(|client| Client {
        pid: client.pid.as_raw(),
        command: client.command.clone(),
        gpus: client.state.gpus.clone(),
        under_mps: client.state.under_mps,
        has_agent: true,
        in_escrow: client.state.escrow == Escrow::Held,
        last_beat_seconds_ago: client.last_beat.map(|beat| seconds(beat, now)),
        error: client.state.fault,
    });
    let agentless = workload.agentless.reported().map(|pid| Client {
        pid: pid.as_raw(),
        command: "(no agent)".into(),
        ..Client::default()
    });
    let state = if workload.fault.is_some() {
        State::Faulted
    } else if stop.is_some() || workload.notified.stopping {
        State::Stopping
    } else if workload.clients.any(|client| client.is_stalled) {
        State::Stalled
    } else {
        State::Running
    };
    Snapshot {
        state,
        workload_pid: workload.main.pid().map(Pid::as_raw),
        workload_ready: workload.notified.ready,
        workload_status: workload.notified.status.clone(),
        fault: workload.fault,
        stop,
        clients: clients.chain(agentless).collect(),
        ..Snapshot::default()
    }
}
