//! The agent's unsafe code.
#![allow(unsafe_code)]

pub mod current_contexts;
pub mod descriptor;
pub mod directory;
pub mod environment;
pub mod futex;
pub mod hooks;
pub mod origin;
pub mod rehearsal;
pub mod signal;
