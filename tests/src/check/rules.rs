//! The vote rules, restated from a node's report, so that checkers need not trust the tally.

use std::collections::BTreeMap;

use quorum::{Options, Report};
use totem::NodeId;

use crate::world::Cluster;

/// One node's record, as far as votes go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rules {
    pub votes: BTreeMap<NodeId, u32>,
    /// Listed, with votes that do not count just now.
    pub suspended: BTreeMap<NodeId, u32>,
    pub empty_seats: u32,
    pub tie_breaker: Option<NodeId>,
    pub two_node: bool,
    pub wait_for_all: bool,
    pub options: Options,
    /// Between the two steps of a change, other rules apply as well.
    pub changing: bool,
}

impl Rules {
    pub fn of(report: Report) -> Self {
        let listed = |suspended| {
            let nodes = report.nodes.iter().filter(|node| node.listed && node.suspended == suspended);
            nodes.map(|node| (node.id, node.spec.votes)).collect()
        };
        Self {
            votes: listed(false),
            suspended: listed(true),
            empty_seats: report.empty_seats,
            tie_breaker: report.tie_breaker,
            two_node: report.two_node,
            wait_for_all: report.wait_for_all,
            changing: report.changing,
            options: report.options,
        }
    }

    /// The different rules that these nodes hold.
    pub fn held_by(cluster: &Cluster, ids: impl Iterator<Item = NodeId>) -> Vec<Self> {
        let mut all = Vec::new();
        for rules in ids.filter_map(|id| cluster.hosts[id].report(cluster.now)).map(Self::of) {
            if !all.contains(&rules) {
                all.push(rules);
            }
        }
        all
    }

    /// Whether a sorted set of nodes passes, whichever of their records is the newest.
    pub fn surely_pass(cluster: &Cluster, set: &[NodeId]) -> bool {
        let all = Self::held_by(cluster, set.iter().copied());
        !all.is_empty() && all.iter().all(|rules| !rules.changing && rules.passes(set))
    }

    pub fn expected(&self) -> u32 {
        self.votes.values().sum::<u32>() + self.empty_seats
    }

    pub fn lists(&self, id: NodeId) -> bool {
        self.votes.contains_key(&id) || self.suspended.contains_key(&id)
    }

    pub fn passes(&self, set: &[NodeId]) -> bool {
        let have: u32 = set.iter().filter_map(|id| self.votes.get(id)).sum();
        let breaks_tie = self.tie_breaker.is_some_and(|id| set.contains(&id));
        2 * have > self.expected() || (have > 0 && (self.two_node || (2 * have == self.expected() && breaks_tie)))
    }
}
