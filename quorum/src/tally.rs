//! The vote rules: pure functions of a voter set and a set of nodes.

#[cfg(test)]
mod twin;

use totem::{Held, NodeId};

use crate::Obstacle;
use crate::disk::DiskId;
use crate::threshold::Threshold;
use crate::voter_set::VoterSet;

/// One voter set, laid over a list of nodes.
#[derive(Clone, Debug)]
struct Side {
    threshold: Threshold,
    /// By position.
    votes: Vec<u32>,
    /// By position: whether the voter set binds that node's disk.
    bound: Vec<bool>,
    /// Of all its voters, here or not.
    active_votes: u32,
    tie_breaker: Option<usize>,
}

impl Side {
    fn count(&self, set: &impl Fn(usize) -> bool) -> u32 {
        let counted = self.votes.iter().enumerate().filter(|(position, _)| set(*position));
        counted.fold(0, |sum, (_, votes)| sum.saturating_add(*votes))
    }

    fn ids_pass(&self, set: &impl Fn(usize) -> bool) -> bool {
        self.threshold.is_cleared(self.count(set), self.tie_breaker.is_some_and(set))
    }

    fn bound_members_pass(&self, set: &impl Fn(usize) -> bool) -> bool {
        self.ids_pass(&|at| set(at) && self.bound[at])
    }

    /// A ring that passed may have too few bound disks to bind the rest. It can then act with every voter at once.
    fn passes(&self, set: &impl Fn(usize) -> bool) -> bool {
        self.bound_members_pass(set) || (self.count(set) == self.active_votes && self.ids_pass(set))
    }

    /// Under `two_node` any node with a vote passes alone, so only what each of them has stored is safe.
    fn is_enough_to_store(&self, set: &impl Fn(usize) -> bool) -> bool {
        !self.threshold.two_node || self.count(set) == self.active_votes
    }
}

/// Judges subsets of a list of nodes, given by position. During a change a set must pass both voter sets.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    sides: Vec<Side>,
}

impl Tally {
    /// `unbound` is sorted. It gives the disk of each node that may be on another than a voter set binds.
    pub fn new<'a>(
        voter_sets: impl IntoIterator<Item = &'a VoterSet>,
        nodes: impl Iterator<Item = NodeId> + Clone,
        unbound: &[(NodeId, DiskId)],
    ) -> Self {
        Self::with(voter_sets, nodes, |voter_set, id| voter_set.binds_member(id, unbound))
    }

    /// As if every node were on its bound disk.
    pub fn by_id<'a>(
        voter_sets: impl IntoIterator<Item = &'a VoterSet>,
        nodes: impl Iterator<Item = NodeId> + Clone,
    ) -> Self {
        Self::with(voter_sets, nodes, |_, _| true)
    }

    fn with<'a>(
        voter_sets: impl IntoIterator<Item = &'a VoterSet>,
        nodes: impl Iterator<Item = NodeId> + Clone,
        is_bound: impl Fn(&VoterSet, NodeId) -> bool,
    ) -> Self {
        let side = |voter_set: &VoterSet| Side {
            threshold: voter_set.threshold(),
            votes: nodes.clone().map(|id| voter_set.votes_of(id)).collect(),
            bound: nodes.clone().map(|id| is_bound(voter_set, id)).collect(),
            active_votes: voter_set.expected_votes() - voter_set.empty_seats,
            tie_breaker: voter_set.tie_breaker.and_then(|holder| nodes.clone().position(|id| id == holder)),
        };
        Self { sides: voter_sets.into_iter().map(side).collect() }
    }

    /// Whether these members of a ring that passed give a lease.
    pub fn passes(&self, set: impl Fn(usize) -> bool) -> bool {
        !self.sides.is_empty() && self.sides.iter().all(|side| side.passes(&set))
    }

    pub fn bound_members_pass(&self, set: impl Fn(usize) -> bool) -> bool {
        self.sides.iter().all(|side| side.bound_members_pass(&set))
    }

    /// Whether a log entry that is on these disks is committed.
    pub fn commits(&self, set: impl Fn(usize) -> bool) -> bool {
        self.sides.iter().all(|side| side.passes(&set) && side.is_enough_to_store(&set))
    }

    /// Whether the ids other than those of the set's bound members could have committed a log entry alone, under this
    /// record or the one that completes it.
    pub fn others_could_commit(&self, set: impl Fn(usize) -> bool) -> bool {
        self.sides.iter().any(|side| {
            let others = |at: usize| !(set(at) && side.bound[at]);
            side.ids_pass(&others) && side.is_enough_to_store(&others)
        })
    }

    pub fn shortfall(&self, set: impl Fn(usize) -> bool) -> Option<Obstacle> {
        let failed = self.sides.iter().find(|side| !side.ids_pass(&set))?;
        let have = failed.count(&set);
        Some(if self.sides.iter().any(|side| side.ids_pass(&set)) {
            Obstacle::UnfinishedChange { have, need: failed.threshold.quorum() }
        } else {
            failed.threshold.shortfall(have)
        })
    }

    /// How many of the set's votes can be lost, whoever holds them.
    pub fn spare_votes(&self, set: impl Fn(usize) -> bool) -> u32 {
        let spare = |side: &Side| side.count(&|at| set(at) && side.bound[at]).saturating_sub(side.threshold.quorum());
        self.sides.iter().map(spare).min().unwrap_or(0)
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

/// Whether these nodes, all together, pass the voter set and can commit under it.
pub fn suffice(voter_set: &VoterSet, nodes: impl Iterator<Item = NodeId> + Clone) -> bool {
    Tally::by_id([voter_set], nodes).commits(|_| true)
}
