//! The votes that a set of nodes must reach.

use minicbor::{Decode, Encode};
use totem::NodeId;

use crate::Obstacle;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Threshold {
    #[n(0)]
    pub expected: u32,
    #[n(1)]
    pub two_node: bool,
    #[n(2)]
    pub tie_breaker: Option<NodeId>,
}

impl Threshold {
    /// As corosync reports it: a tie-breaker does not lower it.
    pub fn quorum(self) -> u32 {
        if self.two_node { 1 } else { self.expected / 2 + 1 }
    }

    fn is_tie(self, votes: u32) -> bool {
        votes > 0 && u64::from(votes) * 2 == u64::from(self.expected)
    }

    pub fn is_cleared(self, votes: u32, with_tie_breaker: bool) -> bool {
        votes >= self.quorum() || (with_tie_breaker && self.is_tie(votes))
    }

    pub fn shortfall(self, votes: u32) -> Obstacle {
        match self.tie_breaker {
            Some(holder) if self.is_tie(votes) => Obstacle::TieBreakerAbsent(holder),
            _ => Obstacle::TooFewVotes { have: votes, need: self.quorum(), expected: self.expected },
        }
    }
}
