//! The daemon and its control tool.

pub mod clock;
pub mod config;
mod corosync;
pub mod ctl;
mod demo;
mod dns;
mod driver;
mod groups;
pub mod history;
mod holder_lock;
pub mod import;
pub mod link;
mod listener;
mod log;
mod memory;
mod metrics;
pub mod net;
mod priority;
pub mod reload;
pub mod server;
pub mod service;
pub mod store;
mod systemd;
pub mod threads;
pub mod vitals;
