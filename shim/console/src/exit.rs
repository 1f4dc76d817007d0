//! Exit statuses, and the error that ends a command with one.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// A workload's or a tool's own status, passed on.
    Code(u8),
    Signal(i32),
    MpsUnavailable,
    GpuFault,
    WrongSettings,
    /// The shim's own usage error or failure.
    Shim,
    NotExecutable,
    NotFound,
}

impl Exit {
    pub const SUCCESS: Self = Self::Code(0);
    /// The answer "no", from `health` or `drill`.
    pub const NEGATIVE: Self = Self::Code(1);

    pub fn code(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + signal as u8,
            Self::MpsUnavailable => 69,
            Self::GpuFault => 75,
            Self::WrongSettings => 78,
            Self::Shim => 125,
            Self::NotExecutable => 126,
            Self::NotFound => 127,
        }
    }
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        exit.code().into()
    }
}

/// Ends a command. The message names the cause and the remedy.
#[derive(Debug)]
pub struct Failure {
    pub exit: Exit,
    pub message: String,
}

impl Failure {
    pub fn new(exit: Exit, message: impl Display) -> Self {
        Self { exit, message: message.to_string() }
    }

    pub fn report(self) -> Exit {
        let _ = writeln!(io::stderr(), "mps-shim: {}", self.message.trim_end());
        self.exit
    }
}

/// Any other error counts as a failure of the shim itself.
impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::new(Exit::Shim, error)
    }
}

pub fn cannot_run(program: &OsStr, error: &io::Error) -> Failure {
    let (exit, remedy) = match error.kind() {
        ErrorKind::NotFound => (Exit::NotFound, "check its name, PATH and any #! line"),
        ErrorKind::WouldBlock | ErrorKind::OutOfMemory => {
            (Exit::Shim, "raise the limits on processes and memory")
        }
        _ => (Exit::NotExecutable, "check that it is a program that this user may execute"),
    };
    Failure::new(exit, format!("cannot run {program:?}: {error}; {remedy}"))
}

pub type Outcome = Result<Exit, Failure>;
