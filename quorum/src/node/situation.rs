//! The few facts about the whole node by which its parts decide.

use std::time::Duration;

use totem::BootTime;

use crate::RefusalKind::NoQuorum;
use crate::{Claim, Holders, Refusal, timing};

/// True at one instant. Take a new one after the record, the ring or the phase has changed.
#[derive(Clone, Copy)]
pub struct Situation {
    pub now: BootTime,
    /// The token timeout that paces the ring.
    pub timeout: Duration,
    pub stop_grace: Duration,
    pub quorate: bool,
    /// False in a ring that fails, and for one node of a `two_node` pair.
    pub can_commit: bool,
    /// This node's record is the one that its ring works on.
    pub adopted: bool,
    /// This node has stated its record for a later ring, so the installed one may not change it.
    pub frozen: bool,
    /// Inquorate for good, and about to exit.
    pub withdrawn: bool,
    /// This node knows of its own removal.
    pub removed: bool,
    pub holders: Holders,
}

pub fn no_quorum() -> Refusal {
    NoQuorum.because("this node has no quorum; `quorumctl why` says why")
}

impl Situation {
    /// When a request that begins now is given up.
    pub fn request_deadline(&self) -> BootTime {
        self.now + timing::request_limit(self.timeout, self.stop_grace)
    }

    /// Until when to wait for the holders that were asked at `since` to give up that claim; `None` if no longer. Without
    /// a lease there is no more time to give them.
    pub fn awaits_holders_until(&self, given_up: Claim, since: BootTime) -> Option<BootTime> {
        let of_quorum = self.holders.of_quorum.filter(|_| given_up == Claim::Quorum);
        let until = since + of_quorum.max(self.holders.of_leadership)?;
        (self.quorate && self.now < until).then_some(until)
    }

    /// Refuses what cannot be committed just now.
    pub fn check_changeable(&self) -> Result<(), Refusal> {
        if !self.quorate {
            return Err(no_quorum());
        }
        if !self.can_commit {
            return Err(NoQuorum.because(
                "under two_node this needs both nodes, since the other may be running on its own; if it is gone for \
                 good, run `quorumctl expected-votes 1 --force`",
            ));
        }
        Ok(())
    }
}
