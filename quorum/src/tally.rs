//! The vote rules: pure functions of a roll and a set of nodes.

#[cfg(test)]
mod twin;

use totem::{Held, NodeId};

use crate::Obstacle;
use crate::disk::DiskId;
use crate::roll::Roll;
use crate::threshold::Bar;

/// One roll, laid over a list of nodes.
#[derive(Clone, Debug)]
struct Side {
    bar: Bar,
    /// By position.
    votes: Vec<u32>,
    /// By position: whether the roll binds that node's disk.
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
        self.bar.is_cleared(self.count(set), self.tie_breaker.is_some_and(set))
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
        !self.bar.two_node || self.count(set) == self.active_votes
    }
}

/// Judges subsets of a list of nodes, given by position. During a change a set must pass both rolls.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    sides: Vec<Side>,
}

impl Tally {
    /// `unbound` is sorted. It gives the disk of each node that may be on another than a roll binds.
    pub fn new<'a>(
        rolls: impl IntoIterator<Item = &'a Roll>,
        nodes: impl Iterator<Item = NodeId> + Clone,
        unbound: &[(NodeId, DiskId)],
    ) -> Self {
        Self::with(rolls, nodes, |roll, id| roll.binds_member(id, unbound))
    }

    /// As if every node were on its bound disk.
    pub fn by_id<'a>(rolls: impl IntoIterator<Item = &'a Roll>, nodes: impl Iterator<Item = NodeId> + Clone) -> Self {
        Self::with(rolls, nodes, |_, _| true)
    }

    fn with<'a>(
        rolls: impl IntoIterator<Item = &'a Roll>,
        nodes: impl Iterator<Item = NodeId> + Clone,
        is_bound: impl Fn(&Roll, NodeId) -> bool,
    ) -> Self {
        let side = |roll: &Roll| Side {
            bar: roll.bar(),
            votes: nodes.clone().map(|id| roll.votes_of(id)).collect(),
            bound: nodes.clone().map(|id| is_bound(roll, id)).collect(),
            active_votes: roll.expected_votes() - roll.empty_seats,
            tie_breaker: roll.tie_breaker.and_then(|holder| nodes.clone().position(|id| id == holder)),
        };
        Self { sides: rolls.into_iter().map(side).collect() }
    }

    /// Whether these members of a ring that passed give a lease.
    pub fn passes(&self, set: impl Fn(usize) -> bool) -> bool {
        !self.sides.is_empty() && self.sides.iter().all(|side| side.passes(&set))
    }

    pub fn bound_members_pass(&self, set: impl Fn(usize) -> bool) -> bool {
        self.sides.iter().all(|side| side.bound_members_pass(&set))
    }

    /// Whether a step that is on these disks is committed.
    pub fn commits(&self, set: impl Fn(usize) -> bool) -> bool {
        self.sides.iter().all(|side| side.passes(&set) && side.is_enough_to_store(&set))
    }

    /// Whether the ids other than those of the set's bound members could have committed a step alone, under this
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
            Obstacle::UnfinishedChange { have, need: failed.bar.quorum() }
        } else {
            failed.bar.shortfall(have)
        })
    }

    /// How many of the set's votes can be lost, whoever holds them.
    pub fn spare_votes(&self, set: impl Fn(usize) -> bool) -> u32 {
        let spare = |side: &Side| side.count(&|at| set(at) && side.bound[at]).saturating_sub(side.bar.quorum());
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

/// Whether these nodes, all together, pass the roll and can commit under it.
pub fn suffice(roll: &Roll, nodes: impl Iterator<Item = NodeId> + Clone) -> bool {
    Tally::by_id([roll], nodes).commits(|_| true)
}
