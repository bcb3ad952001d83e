//! The daemon and its control tool.

pub mod clock;
pub mod config;
pub mod import;
pub mod link;
