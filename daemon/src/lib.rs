//! The daemon. `service` starts it, `driver` runs the node, and all other threads reach that through `handle`.

pub mod clients;
pub mod config_watcher;
mod driver;
pub mod handle;
mod net;
mod observe;
pub mod os;
pub mod service;
pub mod storage;
pub mod view;
