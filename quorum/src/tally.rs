//! The vote rules: pure functions of a roll and a set of nodes.

#[cfg(test)]
mod twin;

use minicbor::{Decode, Encode};
use totem::{Held, NodeId};

use crate::Obstacle;
use crate::roll::Roll;

/// What a set of nodes must reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Bar {
    #[n(0)]
    pub expected: u32,
    #[n(1)]
    pub two_node: bool,
    #[n(2)]
    pub tie_breaker: Option<NodeId>,
}

impl Bar {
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

/// One roll, laid over a list of nodes.
#[derive(Clone, Debug)]
struct Side {
    bar: Bar,
    /// By position.
    votes: Vec<u32>,
    /// Of all its voters, here or not.
    active_votes: u32,
    tie_breaker: Option<usize>,
}

impl Side {
    fn count(&self, set: &impl Fn(usize) -> bool) -> u32 {
        let counted = self.votes.iter().enumerate().filter(|(position, _)| set(*position));
        counted.fold(0, |sum, (_, votes)| sum.saturating_add(*votes))
    }

    fn passes(&self, set: &impl Fn(usize) -> bool) -> bool {
        self.bar.is_cleared(self.count(set), self.tie_breaker.is_some_and(set))
    }

    /// Under `two_node` any node with a vote passes alone, so only what each of them has stored is safe.
    fn commits(&self, set: &impl Fn(usize) -> bool) -> bool {
        self.passes(set) && (!self.bar.two_node || self.count(set) == self.active_votes)
    }
}

/// Judges subsets of a list of nodes, given by position. During a change a set must pass both rolls.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    sides: Vec<Side>,
}

impl Tally {
    pub fn new<'a>(rolls: impl IntoIterator<Item = &'a Roll>, nodes: impl Iterator<Item = NodeId> + Clone) -> Self {
        let side = |roll: &Roll| Side {
            bar: roll.bar(),
            votes: nodes.clone().map(|id| roll.votes_of(id)).collect(),
            active_votes: roll.expected_votes() - roll.empty_seats,
            tie_breaker: roll.tie_breaker.and_then(|holder| nodes.clone().position(|id| id == holder)),
        };
        Self { sides: rolls.into_iter().map(side).collect() }
    }

    pub fn passes(&self, set: impl Fn(usize) -> bool) -> bool {
        !self.sides.is_empty() && self.sides.iter().all(|side| side.passes(&set))
    }

    /// Whether a step that is on these disks is committed.
    pub fn commits(&self, set: impl Fn(usize) -> bool) -> bool {
        self.sides.iter().all(|side| side.commits(&set))
    }

    /// Whether these nodes could have committed a step alone, under this record or the one that completes it.
    pub fn could_commit(&self, set: impl Fn(usize) -> bool) -> bool {
        self.sides.iter().any(|side| side.commits(&set))
    }

    pub fn shortfall(&self, set: impl Fn(usize) -> bool) -> Option<Obstacle> {
        let failed = self.sides.iter().find(|side| !side.passes(&set))?;
        let have = failed.count(&set);
        Some(if self.sides.iter().any(|side| side.passes(&set)) {
            Obstacle::UnfinishedChange { have, need: failed.bar.quorum() }
        } else {
            failed.bar.shortfall(have)
        })
    }

    /// The latest time until which the nodes whose promises still run pass.
    pub fn lease(&self, held: &[Held]) -> Held {
        let mut ends: Vec<_> = held.iter().map(|held| held.until).collect();
        ends.sort_unstable();
        ends.dedup();
        let passing = ends.partition_point(|&end| self.passes(|position| held[position].until >= end));
        let Some(&until) = passing.checked_sub(1).and_then(|last| ends.get(last)) else { return Held::default() };
        let counted = held.iter().filter(|held| held.until >= until);
        Held { until, stop_by: counted.map(|held| held.stop_by).min().unwrap_or(until) }
    }
}

/// Whether these nodes, all together, pass the roll and can commit under it.
pub fn suffice(roll: &Roll, nodes: impl Iterator<Item = NodeId> + Clone) -> bool {
    Tally::new([roll], nodes).commits(|_| true)
}
