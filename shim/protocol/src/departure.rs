use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

/// How a client left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Departure {
    /// Called `exit`, and waited for its work.
    Exited,
    /// Was parked, and ended with no work on the GPU.
    Drained,
    Poisoned,
    /// Crashed, was killed by another, or called `_exit` or `exec`.
    Abrupt,
    /// Killed at the deadline, and not known to be quiet.
    Forced,
}

impl Departure {
    pub const ALL: [Self; 5] =
        [Self::Exited, Self::Drained, Self::Poisoned, Self::Abrupt, Self::Forced];

    pub fn name(self) -> &'static str {
        self.into()
    }
}
