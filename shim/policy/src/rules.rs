use std::time::Duration;

/// The settings that bear on decisions.
#[derive(Clone, Debug)]
pub struct Rules {
    pub stop_timeout: Duration,
    /// The last part of the stop timeout, and no longer than it.
    pub drain_timeout: Duration,
    /// No shorter than the stop timeout.
    pub max_stop_timeout: Duration,
    pub crash_hold: Duration,
    pub stop_on: Vec<i32>,
    pub stop_signal: Option<i32>,
    pub on_fault: OnFault,
    pub max_restarts: Option<u64>,
    pub fault_signal: Option<i32>,
    pub fault_grace: Duration,
    /// `None` when there is no heartbeat.
    pub stall_timeout: Option<Duration>,
    pub on_unprotected: OnUnprotected,
    /// The status after a stop that the host's daemon ordered, in place of the workload's.
    pub evacuated_status: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum OnFault {
    Exit,
    Restart,
    Report,
    Clients,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum OnUnprotected {
    Warn,
    Exit,
}

impl Rules {
    /// Before the workload starts there is nobody to forward a terminating signal to.
    pub(super) fn ends_the_wait(&self, signal: i32) -> bool {
        self.stop_on.contains(&signal)
            || [libc::SIGINT, libc::SIGTERM, libc::SIGQUIT].contains(&signal)
    }
}
