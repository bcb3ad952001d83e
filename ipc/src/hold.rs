//! Holders: clients that act on quorum or leadership, and whose stop the other nodes wait for.

use std::os::fd::OwnedFd;

use serde::{Deserialize, Serialize};

/// What a holder acts on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Claim {
    /// A clean stop of this node waits for it.
    Quorum,
    /// So does a change of leader.
    Leadership,
}

/// From [`crate::Client::hold`]. Read the page only after getting it, and stop by the last lease seen plus its grace.
///
/// Dropping it confirms nothing to a running daemon: the others then wait out that deadline. Keep it until you have
/// stopped, because it also holds back the next daemon, should this one die.
#[derive(Debug)]
#[must_use = "pass it to `release` once the work has stopped"]
pub struct Hold {
    pub(crate) _lock: OwnedFd,
}
