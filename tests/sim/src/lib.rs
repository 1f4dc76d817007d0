//! What the simulated driver (`driver/`) and the simulated tools (`examples/nvidia-tools/`) share.

pub mod channel;
pub mod clock;
pub mod code;
pub mod device_files;
pub mod limits;
pub mod machine;
pub mod meeting;
pub mod page;
pub mod protocol;
pub mod registry;
