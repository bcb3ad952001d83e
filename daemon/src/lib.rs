//! The daemon and its control tool.

pub mod clock;
pub mod config;
pub mod ctl;
pub mod import;
pub mod link;
pub mod reload;
pub mod server;
