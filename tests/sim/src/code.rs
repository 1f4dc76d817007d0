//! The `CUresult` values that the simulator gives.

pub type Code = u32;
pub type Result<T = ()> = std::result::Result<T, Code>;

pub const INVALID_VALUE: Code = 1;
pub const OUT_OF_MEMORY: Code = 2;
pub const NOT_INITIALIZED: Code = 3;
pub const NO_DEVICE: Code = 100;
pub const INVALID_DEVICE: Code = 101;
pub const INVALID_CONTEXT: Code = 201;
pub const OPERATING_SYSTEM: Code = 304;
pub const INVALID_HANDLE: Code = 400;
pub const ILLEGAL_STATE: Code = 401;
pub const NOT_FOUND: Code = 500;
pub const NOT_READY: Code = 600;
pub const ILLEGAL_ADDRESS: Code = 700;
pub const CONTEXT_DESTROYED: Code = 709;
pub const ASSERT: Code = 710;
pub const CONNECTION_FAILED: Code = 805;
pub const SERVER_LOST: Code = 806;
pub const SERVER_NOT_READY: Code = 807;
pub const CLIENT_LIMIT: Code = 808;
pub const CAPTURE_UNSUPPORTED: Code = 900;
pub const CAPTURE_INVALIDATED: Code = 901;
pub const UNKNOWN: Code = 999;
