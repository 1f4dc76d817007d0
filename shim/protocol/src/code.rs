use std::fmt;

use serde::{Deserialize, Serialize};

/// A `CUresult`, kept as a number because newer drivers add codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Code(pub u32);

impl Code {
    pub const OUT_OF_MEMORY: Self = Self(2);
    pub const DEINITIALIZED: Self = Self(4);
    pub const STUB_LIBRARY: Self = Self(34);
    pub const DEVICE_UNAVAILABLE: Self = Self(46);
    pub const NO_DEVICE: Self = Self(100);
    pub const INVALID_DEVICE: Self = Self(101);
    pub const INVALID_CONTEXT: Self = Self(201);
    pub const NOT_READY: Self = Self(600);
    pub const CONTEXT_DESTROYED: Self = Self(709);
    pub const DRIVER_MISMATCH: Self = Self(803);
    pub const COMPAT_UNSUPPORTED: Self = Self(804);
    pub const MPS_CONNECTION_FAILED: Self = Self(805);
    pub const MPS_CALL_FAILED: Self = Self(806);
    pub const MPS_NOT_READY: Self = Self(807);
    pub const MPS_CLIENT_LIMIT: Self = Self(808);
    pub const MPS_CONNECTION_LIMIT: Self = Self(809);
    pub const CAPTURE_IN_PROGRESS: Self = Self(900);

    /// Whether a context that gave this code will never work again: a sticky error or a lost server.
    /// A code that we do not know is not fatal, since ending a healthy tenant is the worse mistake.
    pub fn is_fatal(self) -> bool {
        matches!(
            self.0,
            214 | 220 | 226 | 700 | 702 | 710 | 714..=719 | 721 | 805 | 806 | 810 | 911 | 999
        )
    }

    /// Whether the workload has released or reset the context, or is shutting the driver down.
    pub fn is_context_gone(self) -> bool {
        [Self::DEINITIALIZED, Self::INVALID_CONTEXT, Self::CONTEXT_DESTROYED].contains(&self)
    }

    /// What has happened when a context gives this fatal code.
    pub fn event(self) -> &'static str {
        match self.0 {
            710 => "a kernel failed",
            805 | 806 => "the MPS server was lost",
            810 => "MPS ended the context",
            _ => "the GPU faulted",
        }
    }

    /// Who or what causes this fatal code.
    pub fn cause(self) -> &'static str {
        match self.0 {
            710 => "this is the client's own error, and no other tenant is affected",
            805 | 806 => "the server or its control daemon has ended; see the daemon's log",
            810 => "someone sent terminate_client for it to the control daemon",
            214 | 220 => "this is a hardware error; look for Xid lines in the kernel log",
            _ => "any tenant may have caused it",
        }
    }

    /// Whether the GPU takes no new client for as long as a context with this code is left.
    pub fn keeps_gpu_down(self) -> bool {
        !matches!(self.0, 710 | 805 | 806 | 810)
    }

    fn meaning(self) -> Option<&'static str> {
        Some(match self.0 {
            1 => "invalid value",
            2 => "out of memory",
            3 => "driver not initialized",
            4 => "driver shutting down",
            34 => "stub library",
            46 => "device busy or unavailable",
            100 => "no device",
            101 => "invalid device",
            201 => "invalid context",
            214 => "uncorrectable ECC error",
            220 => "uncorrectable NVLink error",
            221 => "PTX compiler not found",
            223 => "PTX compilation disabled",
            226 => "contained error",
            304 => "operating system call failed",
            700 => "illegal memory access",
            702 => "launch timed out",
            709 => "context destroyed",
            710 => "device-side assert",
            714 => "hardware stack error",
            715 => "illegal instruction",
            716 => "misaligned address",
            717 => "invalid address space",
            718 => "invalid program counter",
            719 => "launch failed",
            721 => "tensor memory leak",
            802 => "system not ready",
            803 => "library and kernel module do not match",
            804 => "forward compatibility not supported",
            805 => "cannot connect to MPS",
            806 => "MPS server lost",
            807 => "MPS server not ready",
            808 => "MPS client limit reached",
            809 => "MPS connection limit reached",
            810 => "terminated by MPS",
            900 => "graph capture in progress",
            911 => "external device error",
            999 => "unknown error",
            _ => return None,
        })
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CUDA error {}", self.0)?;
        self.meaning().map_or(Ok(()), |meaning| write!(f, " ({meaning})"))
    }
}

#[cfg(test)]
mod tests {
    use super::Code;

    #[test]
    fn only_sticky_errors_and_a_lost_server_are_fatal() {
        for fatal in [700, 710, 716, 719, 806, 999] {
            assert!(Code(fatal).is_fatal(), "{fatal}");
        }
        for harmless in [2, 4, 600, 709, 807, 900, 918, 1000] {
            assert!(!Code(harmless).is_fatal(), "{harmless}");
        }
    }

    #[test]
    fn an_unknown_code_is_shown_by_its_number() {
        assert_eq!(Code(700).to_string(), "CUDA error 700 (illegal memory access)");
        assert_eq!(Code(1000).to_string(), "CUDA error 1000");
    }
}
