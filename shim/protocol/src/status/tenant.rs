//! A tenant's state at one moment.

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use crate::share::InForce;
use crate::{Code, Gpu};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Snapshot {
    pub state: State,
    /// The pid of the shim itself.
    pub pid: i32,
    pub name: Option<String>,
    pub command: Vec<String>,
    pub workload_pid: Option<i32>,
    /// Whether the workload has sent `READY=1`.
    pub workload_ready: bool,
    /// The workload's last `STATUS=`.
    pub workload_status: Option<String>,
    pub fault: Option<Code>,
    pub stop: Option<Stop>,
    pub clients: Vec<Client>,
    pub restarts: u64,
    /// `None` until the workload has started under MPS.
    pub share: Option<InForce>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum State {
    #[default]
    Starting,
    Running,
    Stalled,
    Stopping,
    Faulted,
    #[serde(other)]
    Unknown,
}

impl State {
    /// The states that a tenant of this release can be in.
    pub const ALL: [Self; 5] =
        [Self::Starting, Self::Running, Self::Stalled, Self::Stopping, Self::Faulted];

    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Stop {
    pub reason: String,
    pub elapsed_seconds: f64,
    /// The time until clients are drained, which is how long the workload has to finish.
    pub drain_in_seconds: f64,
    /// The time until SIGKILL.
    pub deadline_in_seconds: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Client {
    pub pid: i32,
    pub command: String,
    pub gpus: Vec<Gpu>,
    pub under_mps: Option<bool>,
    pub has_agent: bool,
    pub in_escrow: bool,
    pub last_beat_seconds_ago: Option<f64>,
    pub error: Option<Code>,
}

impl Snapshot {
    pub fn live(&self) -> Result<(), String> {
        self.fault.map_or(Ok(()), |code| Err(format!("{}: {code}", code.event())))
    }

    pub fn ready(&self) -> Result<(), String> {
        self.live()?;
        match self.state {
            State::Running => Ok(()),
            State::Starting if self.workload_pid.is_some() => {
                Err("the workload has not sent READY=1".into())
            }
            State::Starting => Err("the workload has not started".into()),
            State::Stalled => Err("no heartbeat has finished within the stall timeout".into()),
            State::Stopping | State::Faulted => Err("the workload is stopping".into()),
            State::Unknown => Err("its state is one of another release".into()),
        }
    }
}
