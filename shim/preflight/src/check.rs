//! What one check found.

use std::fmt::{self, Display};

use mps_shim_console::exit::Exit;
use serde::Serialize;
use strum::{EnumIter, IntoStaticStr};

/// In the order in which causes come before their effects.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, EnumIter, IntoStaticStr,
)]
#[serde(into = "&str")]
#[strum(serialize_all = "kebab-case")]
pub enum Id {
    PipeDirectory,
    ControlDaemon,
    DefaultDirectory,
    MemoryLimit,
    ThreadPercentage,
    Driver,
    VisibleDevices,
    ServerUser,
    SharedMemory,
    ServerState,
    ClientLimit,
    UnderMps,
    Kernel,
    Agent,
    Escrow,
    Drain,
    Budget,
    Priority,
    Share,
}

impl Id {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn pass(self, detail: impl Display) -> Check {
        self.found(Status::Pass, detail, "")
    }

    pub fn skip(self, detail: impl Display) -> Check {
        self.found(Status::Skip, detail, "")
    }

    pub fn warn(self, detail: impl Display, fix: impl Display) -> Check {
        self.found(Status::Warn, detail, fix)
    }

    pub fn fail(self, outlook: Outlook, detail: impl Display, fix: impl Display) -> Check {
        self.found(Status::Fail(outlook), detail, fix)
    }

    fn found(self, status: Status, detail: impl Display, fix: impl Display) -> Check {
        Check { id: self, status, detail: detail.to_string(), fix: fix.to_string() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, IntoStaticStr)]
#[serde(into = "&str")]
#[strum(serialize_all = "lowercase")]
pub enum Status {
    Pass,
    Warn,
    Fail(Outlook),
    Skip,
}

impl Status {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// Whether a failure can go away by waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outlook {
    MayPass,
    /// No setting is wrong, yet waiting will not help, as with a missing driver.
    Lasting,
    WrongSettings,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Check {
    pub id: Id,
    pub status: Status,
    /// The cause, and what was seen.
    pub detail: String,
    /// The remedy. Empty where there is nothing to fix.
    pub fix: String,
}

impl Check {
    pub fn failed(&self) -> bool {
        matches!(self.status, Status::Fail(_))
    }

    /// For a failed check: whether waiting cannot help.
    pub fn is_final(&self) -> bool {
        self.status != Status::Fail(Outlook::MayPass)
    }

    pub fn exit(&self) -> Exit {
        match self.status {
            Status::Fail(Outlook::WrongSettings) => Exit::WrongSettings,
            Status::Fail(_) => Exit::MpsUnavailable,
            _ => Exit::SUCCESS,
        }
    }
}

/// The failure to report: wrong settings first, and then the earliest cause.
pub fn worst(checks: &[Check]) -> Option<&Check> {
    let failures = checks.iter().filter(|check| check.failed());
    failures.min_by_key(|check| (check.exit() != Exit::WrongSettings, check.id))
}

impl Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}. To mend it, {}", self.id.name(), self.detail, self.fix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrong_settings_outrank_an_earlier_cause() {
        let mut checks = vec![
            Id::Driver.fail(Outlook::Lasting, "", ""),
            Id::PipeDirectory.fail(Outlook::MayPass, "", ""),
        ];
        assert_eq!(worst(&checks).map(|check| check.id), Some(Id::PipeDirectory));
        checks.push(Id::VisibleDevices.fail(Outlook::WrongSettings, "", ""));
        assert_eq!(worst(&checks).map(Check::exit), Some(Exit::WrongSettings));
        assert_eq!(worst(&[Id::Drain.warn("", "")]), None);
    }
}
