//! This release beside the last one.
