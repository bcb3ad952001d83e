//! A node's past, as it is kept in memory and on disk.

mod buffer;
mod file;

use std::path::{Path, PathBuf};

pub use buffer::HistoryBuffer;
pub use file::{FILE, Writer, read};

/// The link beside a daemon's socket that leads to its history.
pub fn signpost(socket: &Path) -> PathBuf {
    socket.with_added_extension(FILE)
}
