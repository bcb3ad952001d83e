//! How far a member may fall behind before its group's senders wait for it.

use std::time::Duration;

const USUAL: usize = 8 << 20;
/// Proxmox's pmxcfs sends a joiner its whole database, of up to 128 MiB, before it reads again.
const WHILE_BUSY: usize = 256 << 20;
/// Senders that wait go on once the member has caught up by this much.
const RESUME_AFTER: usize = 1 << 20;
/// A member that has read nothing for this long is busy with something else, so waiting for it would not help.
const BUSY_AFTER: Duration = Duration::from_millis(50);

pub struct Allowance {
    may_lag: bool,
    bytes: usize,
}

impl Allowance {
    pub fn new(may_lag: bool) -> Self {
        Self { may_lag, bytes: USUAL }
    }

    /// After each write: how far behind the member is, and for how long its socket has taken nothing.
    pub fn adjust(&mut self, behind: usize, stuck_for: Duration, timeout: Duration) {
        if self.may_lag && stuck_for >= BUSY_AFTER.min(timeout / 2) {
            self.bytes = WHILE_BUSY;
        } else {
            self.bytes = self.bytes.min(behind + USUAL);
        }
    }

    pub fn is_exceeded(&self, behind: usize) -> bool {
        behind >= self.bytes
    }

    pub fn has_room_again(&self, behind: usize) -> bool {
        behind < self.bytes - RESUME_AFTER
    }
}

/// How often to try the members whose groups wait for them.
pub fn check_gap(timeout: Duration) -> Duration {
    (timeout / 16).min(BUSY_AFTER / 2)
}
