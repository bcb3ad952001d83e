//! Second opinions: a proposer that loses packets may take a sound member for silent.

use super::peers::Peers;
use super::view::View;
use crate::timing::{SMALL_CLUSTER, Timing};
use crate::{BootTime, Departure, NodeId};

/// When a spell of invitations in doubt began, and its last one.
#[derive(Default)]
pub struct Doubt(Option<(BootTime, BootTime)>);

/// Whether lost packets may be all there is to it.
pub fn is_unheard(why: Departure) -> bool {
    matches!(why, Departure::Silent | Departure::Unreachable)
}

/// Some of the members that are to be dropped as unheard.
pub fn unheard<C>(view: &View, peers: &Peers<C>, left: &[(NodeId, Departure)]) -> Vec<NodeId> {
    let unheard = left.iter().filter(|(id, why)| is_unheard(*why) && peers.position(view, *id).is_some());
    unheard.map(|(id, _)| *id).take(SMALL_CLUSTER).collect()
}

impl Doubt {
    pub fn note_invitation(&mut self, now: BootTime, t: Timing) {
        let ongoing = self.0.filter(|(_, last)| now < *last + t.timeout);
        self.0 = Some((ongoing.map_or(now, |(began, _)| began), now));
    }

    pub fn holds_up<C>(&self, now: BootTime, t: Timing, peers: &Peers<C>, doubted: &[NodeId]) -> bool {
        self.0.is_some_and(|(began, _)| now < began + t.doubt())
            && doubted.iter().any(|id| peers.is(*id, |peer| peer.health.answered_within(now, t.lately())))
    }
}
