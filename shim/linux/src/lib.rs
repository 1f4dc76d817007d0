//! Processes, their containers, descriptors and signals. All the unsafe code that is not CUDA's or
//! the agent's is here.
//!
//! It decides nothing and logs nothing. Each function is safe to call.

pub mod accidents;
pub mod child;
pub mod docker;
pub mod inherited;
pub mod packet;
pub mod process;
pub mod procfs;
pub mod signal;
mod terminal;
pub mod unread;
mod user;

pub use terminal::Terminal;
pub use user::User;
