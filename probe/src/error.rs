use mps_shim_protocol::Code;

/// Never `libcuda.so`, which is often the toolkit's stub.
pub const LIBRARY: &str = "libcuda.so.1";

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("cannot load {LIBRARY}: {0}")]
    NoLibrary(String),
    #[error("{LIBRARY} has no {0}")]
    MissingSymbol(&'static str),
    #[error("{call} gave {code}")]
    Call { call: &'static str, code: Code },
}

impl Error {
    pub fn code(&self) -> Option<Code> {
        match self {
            Self::Call { code, .. } => Some(*code),
            Self::NoLibrary(_) | Self::MissingSymbol(_) => None,
        }
    }
}
