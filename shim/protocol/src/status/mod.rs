//! What `status` and `ps` print.
//!
//! The reader may be of another release. So a field that is missing has its default, one that is
//! not known is skipped, and a state that is not known is `Unknown`.

pub mod daemon;
pub mod host;
pub mod tenant;

use serde::{Deserialize, Serialize};

/// The two variants are told apart by the field `daemons`, which only the daemon's status has.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Status {
    Daemon(daemon::Snapshot),
    Tenant(tenant::Snapshot),
}

impl Status {
    /// The seconds until the deadline of a stop that is under way.
    pub fn seconds_left(&self) -> Option<f64> {
        match self {
            Self::Daemon(daemon) => daemon.stop.as_ref().map(|stop| stop.deadline_in_seconds),
            Self::Tenant(tenant) => tenant.stop.as_ref().map(|stop| stop.deadline_in_seconds),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_tenant_of_another_release_is_read() {
        let said = json!({"state": "dozing", "mood": 3, "stop": {"deadline_in_seconds": 2.5}});
        let status: Status = from_value(said).unwrap();
        assert_eq!(status.seconds_left(), Some(2.5));
        assert!(matches!(status, Status::Tenant(it) if it.state == tenant::State::Unknown));
    }

    #[test]
    fn a_daemon_of_another_release_is_read() {
        let entry = json!({"state": "dozing", "replacements": {"boredom": 1}, "mood": 3});
        let Ok(Status::Daemon(status)) = from_value(json!({"daemons": [entry]})) else { panic!() };
        assert_eq!(status.daemons[0].state, daemon::State::Unknown);
    }
}
