//! Second opinions: a proposer that loses packets may take a sound member for silent.

use super::Totem;
use super::probe::{CROWD, Purpose};
use crate::{BootTime, Departure, NodeId, Policy};

/// A spell of invitations in doubt. It may hold a proposal up only so long, as a path may stay lossy for good.
#[derive(Clone, Copy)]
pub struct Doubt {
    began: BootTime,
    last: BootTime,
}

/// Whether lost packets may be all there is to it.
pub fn is_unheard(why: Departure) -> bool {
    matches!(why, Departure::Silent | Departure::Unreachable)
}

impl<P: Policy> Totem<P> {
    /// Some of the members that are to be dropped on the word of a proposer whose tokens do not all arrive here.
    pub(super) fn doubted_departures(
        &self,
        now: BootTime,
        proposer: NodeId,
        left: &[(NodeId, Departure)],
    ) -> Vec<NodeId> {
        if !self.following.is_patchy(now, self.timeout(), proposer) || !self.is_anchored(now) {
            return Vec::new();
        }
        let unheard = left.iter().filter(|(_, why)| is_unheard(*why));
        unheard.map(|(id, _)| *id).filter(|id| self.member_position(*id).is_some()).take(CROWD).collect()
    }

    pub(super) fn check_departures(&mut self, now: BootTime, doubted: &[NodeId], policy: &P) {
        if !doubted.is_empty() {
            let ongoing = self.doubt.filter(|doubt| now < doubt.last + self.timeout());
            self.doubt = Some(Doubt { began: ongoing.map_or(now, |doubt| doubt.began), last: now });
            self.ping(now, doubted, Purpose::Survey, policy);
        }
    }

    /// Whether packets to most of those invited still get lost, so that the lossy one is this node.
    pub(super) fn is_lossy_proposer(&self, now: BootTime) -> bool {
        let span = self.timeout() / 4;
        let is_lossy = |id: &NodeId| self.peers.get(id).is_some_and(|peer| peer.has_lost_within(now, span));
        self.attempt.as_ref().is_some_and(|it| it.ids().filter(is_lossy).count() * 2 >= it.ids().count())
    }

    /// Whether this node would drop a member that its carrier hears, and has a quorum only by paths that lose packets.
    pub(super) fn is_lossy_challenger(&self, now: BootTime, reach: &[NodeId], policy: &mut P) -> bool {
        let drops = |(position, id)| reach.binary_search(&id).is_err() && self.carrier_hears(now, position);
        if self.ring.id.representative == self.me.id || !self.ring_passes || !self.ring.ids().enumerate().any(drops) {
            return false;
        }
        let is_lossy = |id: &NodeId| {
            self.ring.contains(*id) && self.peers.get(id).is_some_and(|peer| peer.has_lost_within(now, self.timeout()))
        };
        let clean: Vec<NodeId> = reach.iter().copied().filter(|id| !is_lossy(id)).collect();
        clean.len() < reach.len() && !self.assess(now, &clean, policy).passes
    }

    pub(super) fn reaches_any(&self, now: BootTime, doubted: &[NodeId]) -> bool {
        let timeout = self.timeout();
        let answers = |id| self.peers.get(id).is_some_and(|peer| peer.answered_within(now, timeout / 2));
        self.doubt.is_some_and(|doubt| now < doubt.began + timeout * 3) && doubted.iter().any(answers)
    }
}
