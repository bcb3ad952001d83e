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
        let unheard = left.iter().filter(|(_, why)| matches!(why, Departure::Silent | Departure::Unreachable));
        unheard.map(|(id, _)| *id).filter(|id| self.member_position(*id).is_some()).take(CROWD).collect()
    }

    pub(super) fn check_departures(&mut self, now: BootTime, doubted: &[NodeId], policy: &P) {
        if !doubted.is_empty() {
            let ongoing = self.doubt.filter(|doubt| now < doubt.last + self.timeout());
            self.doubt = Some(Doubt { began: ongoing.map_or(now, |doubt| doubt.began), last: now });
            self.ping(now, doubted, Purpose::Survey, policy);
        }
    }

    pub(super) fn reaches_any(&self, now: BootTime, doubted: &[NodeId]) -> bool {
        let timeout = self.timeout();
        let answers = |id| self.peers.get(id).is_some_and(|peer| peer.answered_within(now, timeout / 2));
        self.doubt.is_some_and(|doubt| now < doubt.began + timeout * 3) && doubted.iter().any(answers)
    }
}
