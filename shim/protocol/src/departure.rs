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
    /// Killed at the deadline, and not known to be quiet.
    Forced,
    /// Was ended while its drain still saw work running, which may never end.
    Stuck,
    /// Crashed, was killed by another, or called `_exit` or `exec`. A later release's kinds read as this.
    #[serde(other)]
    Abrupt,
}

impl Departure {
    pub const ALL: [Self; 6] =
        [Self::Exited, Self::Drained, Self::Poisoned, Self::Abrupt, Self::Forced, Self::Stuck];

    pub fn name(self) -> &'static str {
        self.into()
    }
}
