//! Whether another member is clearly nearer to most of the ring than this node, and so should represent it. Every
//! write and every message takes a round trip through the representative.

use std::time::Duration;

use super::peers::Peers;
use super::view::View;
use crate::timing::nearness_margin;
use crate::{BootTime, NodeId};

#[derive(Default)]
pub struct Nearness {
    /// Before then, this node has timed too few round trips in its ring.
    judged_from: BootTime,
    /// The least round trip within which this node reaches a majority of the members.
    distance: Option<Duration>,
    nearer: Option<NodeId>,
}

impl Nearness {
    pub fn begin_ring<C>(&mut self, now: BootTime, view: &View, peers: &Peers<C>) {
        self.judged_from = now + view.timing.lately();
        self.judge(now, view, peers);
    }

    pub fn judge<C>(&mut self, now: BootTime, view: &View, peers: &Peers<C>) {
        let members = || peers.iter().filter(|(id, peer)| view.position_of(*id, peer.incarnation).is_some());
        // A member of a large ring has timed only some paths, which then stand for all.
        let mut timed = Vec::from_iter(members().filter_map(|(_, peer)| peer.health.least_round_trip()));
        let median = timed.len().checked_sub(1).map(|last| last / 2);
        self.distance = median.map(|median| *timed.select_nth_unstable(median).1);
        let own = self.distance.filter(|_| view.passes && now >= self.judged_from).unwrap_or_default();
        let limit = own.saturating_sub(nearness_margin(view.size())) / 2;
        let candidates = members().filter_map(|(id, peer)| {
            let status = peer.status.as_ref().filter(|it| !it.witness && it.unreached.is_empty())?;
            let distance = Duration::from_millis(status.distance_ms?.into());
            (distance < limit && peer.is_reached(now, view)).then_some((distance, id))
        });
        self.nearer = candidates.min().map(|(_, id)| id);
    }

    pub fn distance_ms(&self) -> Option<u16> {
        self.distance.map(|distance| distance.as_micros().div_ceil(1000).try_into().unwrap_or(u16::MAX))
    }

    pub fn nearer_member(&self) -> Option<NodeId> {
        self.nearer
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Incarnation;
    use crate::membership::tests::{TIMING, Votes, at, id, status, view};

    #[test]
    fn only_a_clearly_nearer_member_is_named() {
        for (case, round_trips, distances, named) in [
            ("far from all", [100, 100, 100, 100], [3, 1, 1, 2], Some(3)),
            ("far from a majority", [0, 100, 100, 100], [100, 1, 1, 1], Some(3)),
            ("far from a minority", [0, 0, 100, 100], [1, 1, 100, 100], None),
            ("all are far apart", [100, 100, 100, 100], [60, 70, 80, 90], None),
            ("too little is to gain", [6, 6, 6, 6], [1, 1, 1, 1], None),
        ] {
            let (view, mut peers) = (view(&[1, 2, 3, 4, 5], 1), Peers::<Votes>::new());
            for ((number, round_trip), distance) in (2..).zip(round_trips).zip(distances) {
                let peer = peers.meet(id(number), Incarnation(1));
                peer.status.insert(status(view.ring.id, true)).distance_ms = Some(distance);
                for time in (0..=1000).step_by(100) {
                    peer.health.probed(at(time), TIMING);
                    peer.health.answered(at(time), Duration::ZERO, TIMING);
                    // A queue that builds up does not count.
                    peer.health.note_round_trip(at(time), Duration::from_millis(round_trip + time), TIMING);
                }
            }
            let mut nearness = Nearness::default();
            nearness.judge(at(1000), &view, &peers);
            assert_eq!(nearness.nearer_member(), named.map(id), "{case}");
        }
    }
}
