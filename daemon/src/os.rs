//! What the daemon needs of the kernel and of systemd.

pub mod clock;
pub mod folder_watcher;
pub(crate) mod hardware_clock;
pub(crate) mod memory;
pub(crate) mod priority;
pub(crate) mod systemd;
pub(crate) mod threads;
