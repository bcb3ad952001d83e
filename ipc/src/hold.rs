//! Holders: clients that act on quorum or leadership, and whose stop the other nodes wait for.

use std::os::fd::OwnedFd;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The longest that a holder may ask a planned stop to wait.
pub const MAX_STOP_TIMEOUT: Duration = Duration::from_secs(3600);

/// What a holder acts on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Claim {
    /// A clean stop of this node waits for it.
    Quorum,
    /// So does a change of leader.
    Leadership,
}

impl Claim {
    /// Whether a holder of this must stop when its node gives up that. Leadership ends with quorum.
    pub fn ends_with(self, giving_up: Option<Self>) -> bool {
        giving_up.is_some_and(|given_up| given_up == self || given_up == Self::Quorum)
    }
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
