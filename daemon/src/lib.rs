//! The daemon and its control tool.

pub mod clock;
pub mod link;
