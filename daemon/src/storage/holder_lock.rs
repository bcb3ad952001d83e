//! Keeps a starting daemon back while holders of the one before it are still stopping.
//!
//! When every node restarts, their ring forms with no wait, and could name a new leader while the old one's command
//! still uses its grace. So each holder gets a descriptor that shares the daemon's lock on a file.

use std::fs::{File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::thread;
use std::time::Duration;

use nix::fcntl::OFlag;
use tracing::info;

use crate::os::clock;

const FILE: &str = "holders";
const RETRY: Duration = Duration::from_millis(2);

/// Waits for earlier holders, but not past `longest`, by when each has had to stop.
pub fn take(state_dir: &Path, longest: Duration) -> io::Result<File> {
    // Read-only, which `OpenOptions::create` does not allow: holders must not be able to fill the disk through it.
    let flags = (OFlag::O_CREAT | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits();
    let file = OpenOptions::new().read(true).custom_flags(flags).mode(0o600).open(state_dir.join(FILE))?;
    let (give_up, mut said) = (clock::now() + longest, false);
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && clock::now() < give_up {
        if !std::mem::replace(&mut said, true) {
            info!("waiting for what `quorumctl run` started under the last daemon to stop");
        }
        thread::sleep(RETRY);
    }
    file.try_lock_shared()?;
    Ok(file)
}
