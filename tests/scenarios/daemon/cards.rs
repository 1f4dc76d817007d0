//! Cards that are lost, hang or need a reset.
