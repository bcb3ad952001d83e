//! The boot clock: the only clock that decisions rest on. It runs through suspend and ignores the wall clock.

use totem::BootTime;

pub fn now() -> BootTime {
    BootTime(quorumd_ipc::clock::now_ns())
}
