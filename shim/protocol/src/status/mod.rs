//! What `status` prints.

pub mod tenant;
