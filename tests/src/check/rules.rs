//! The vote rules, restated over what a node says of its record, so that checkers need not trust the tally.

use std::collections::BTreeMap;

use quorum::{Options, Seats};
use totem::NodeId;

use crate::Time;
use crate::world::{Cluster, Host};

/// One node's record, as far as votes go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rules {
    /// One, or two during a change.
    pub sides: Vec<Seats>,
    /// Every node's votes, whether or not it is suspended.
    pub listed: BTreeMap<NodeId, u32>,
    pub wait_for_all: bool,
    pub options: Options,
}

fn expected(side: &Seats) -> u32 {
    side.votes.values().sum::<u32>() + side.empty
}

impl Rules {
    pub fn of(host: &Host, now: Time) -> Option<Self> {
        let report = host.report(now)?;
        Some(Self {
            sides: host.daemon.as_ref()?.node.seats(),
            listed: report.nodes.iter().filter(|node| node.listed).map(|node| (node.id, node.spec.votes)).collect(),
            wait_for_all: report.wait_for_all,
            options: report.options,
        })
    }

    /// The different rules that these nodes hold.
    pub fn held_by(cluster: &Cluster, ids: impl Iterator<Item = NodeId>) -> Vec<Self> {
        let mut all = Vec::new();
        for rules in ids.filter_map(|id| Self::of(&cluster.hosts[id], cluster.now)) {
            if !all.contains(&rules) {
                all.push(rules);
            }
        }
        all
    }

    /// Whether a set of nodes passes, whichever of their records is the newest.
    pub fn surely_pass(cluster: &Cluster, set: &[NodeId]) -> bool {
        let all = Self::held_by(cluster, set.iter().copied());
        !all.is_empty() && all.iter().all(|rules| rules.passes(set))
    }

    pub fn is_changing(&self) -> bool {
        self.sides.len() > 1
    }

    pub fn expected(&self) -> u32 {
        expected(&self.sides[0])
    }

    /// Whether that host runs on the disk that is bound to its id.
    pub fn binds(&self, host: &Host) -> bool {
        let disk = host.daemon.as_ref().map(|daemon| daemon.node.disk());
        let is_bound = |side: &Seats| !side.votes.contains_key(&host.id) || side.disks.get(&host.id).copied() == disk;
        self.sides.iter().all(is_bound)
    }

    pub fn lists(&self, id: NodeId) -> bool {
        self.listed.contains_key(&id)
    }

    pub fn passes(&self, set: &[NodeId]) -> bool {
        self.sides.iter().all(|side| {
            let have: u32 = set.iter().filter_map(|id| side.votes.get(id)).sum();
            let breaks_tie = side.tie_breaker.is_some_and(|id| set.contains(&id));
            2 * have > expected(side) || (have > 0 && (side.two_node || (2 * have == expected(side) && breaks_tie)))
        })
    }
}
