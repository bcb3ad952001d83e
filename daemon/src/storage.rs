//! The threads and locks behind the state folder. `quorumd_state` has its files' formats.

pub(crate) mod disk;
pub mod history;
pub(crate) mod holder_lock;
