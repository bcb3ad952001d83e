//! What each other node last said, and the health of the path to it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::health::{Health, is_self_lossy};
use super::view::View;
use super::wire::PeerStatus;
use crate::bitmap::Bitmap;
use crate::{BootTime, Cut, Departure, Incarnation, Member, NodeId, RingSeq};

pub struct Peer<C> {
    pub incarnation: Incarnation,
    pub health: Health,
    pub status: Option<PeerStatus<C>>,
    pub heard_at: BootTime,
    pub stopped_at: Option<BootTime>,
    /// It is looking for a ring, so it is probed until then.
    pub seeking_until: BootTime,
    /// It has given up every attempt that is numbered below this.
    pub first_live_attempt: u64,
    pub hears_multicast: bool,
    /// Since when this node's best full mesh has lacked this member.
    pub outside_mesh_since: Option<BootTime>,
}

impl<C> Peer<C> {
    fn new(incarnation: Incarnation) -> Self {
        Self {
            incarnation,
            health: Health::default(),
            status: None,
            heard_at: BootTime(0),
            stopped_at: None,
            seeking_until: BootTime(0),
            first_live_attempt: 0,
            hears_multicast: true,
            outside_mesh_since: None,
        }
    }

    pub fn is_reached(&self, now: BootTime, view: &View) -> bool {
        self.stopped_at.is_none() && self.health.is_reached(now, view.timing)
    }
}

/// For each id, the incarnation that now speaks for it.
pub struct Peers<C>(BTreeMap<NodeId, Peer<C>>);

impl<C> Peers<C> {
    pub fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub fn meet(&mut self, id: NodeId, incarnation: Incarnation) -> &mut Peer<C> {
        let peer = self.0.entry(id).or_insert_with(|| Peer::new(incarnation));
        if peer.incarnation != incarnation {
            *peer = Peer::new(incarnation);
        }
        peer
    }

    pub fn forget(&mut self, id: NodeId) {
        self.0.remove(&id);
    }

    pub fn get(&self, id: NodeId) -> Option<&Peer<C>> {
        self.0.get(&id)
    }

    /// Changes the peer, if it is known.
    pub fn update<T>(&mut self, id: NodeId, change: impl FnOnce(&mut Peer<C>) -> T) -> Option<T> {
        self.0.get_mut(&id).map(change)
    }

    /// Whether the peer is known, and meets the condition.
    pub fn is(&self, id: NodeId, condition: impl FnOnce(&Peer<C>) -> bool) -> bool {
        self.get(id).is_some_and(condition)
    }

    pub fn iter(&self) -> impl Iterator<Item = (NodeId, &Peer<C>)> {
        self.0.iter().map(|(id, peer)| (*id, peer))
    }

    /// `None` if another incarnation has taken the member's place.
    pub fn of(&self, member: &Member) -> Option<&Peer<C>> {
        self.get(member.id).filter(|peer| peer.incarnation == member.incarnation)
    }

    pub fn status(&self, id: NodeId) -> Option<&PeerStatus<C>> {
        self.get(id)?.status.as_ref()
    }

    /// A node's position, if the incarnation that now speaks for its id is the one in the ring.
    pub fn position(&self, view: &View, id: NodeId) -> Option<usize> {
        if id == view.me.id { Some(view.position) } else { view.position_of(id, self.get(id)?.incarnation) }
    }

    /// The least sequence that a ring of this node and these may have.
    pub fn next_seq(&self, committed: RingSeq, ids: impl Iterator<Item = NodeId>) -> RingSeq {
        ids.filter_map(|id| self.status(id)).map(|status| status.committed).fold(committed, RingSeq::max).after(1)
    }

    /// The status of a member that last said that it had only committed to the installed ring.
    pub fn awaiting_install(&self, view: &View, id: NodeId) -> Option<&PeerStatus<C>> {
        let awaits = |status: &&PeerStatus<C>| status.ring != view.ring.id && status.committed == view.ring.id.seq;
        self.status(id).filter(awaits).filter(|_| self.position(view, id).is_some())
    }

    pub fn is_self_lossy(&self, now: BootTime, view: &View) -> bool {
        is_self_lossy(now, view.timing, view.ring.members.iter().filter_map(|it| self.of(it)).map(|peer| &peer.health))
    }

    /// Notes a message from that node. False if it has stopped, so that the message is an old one.
    pub fn hear(&mut self, now: BootTime, id: NodeId) -> bool {
        self.update(id, |peer| peer.heard_at = now);
        !self.has_stopped(id)
    }

    pub fn has_stopped(&self, id: NodeId) -> bool {
        self.is(id, |peer| peer.stopped_at.is_some())
    }

    /// Keeps a status unless a later one overtook it. True if it is news that may call for a new ring.
    pub fn note_status(&mut self, view: &View, id: NodeId, status: PeerStatus<C>) -> bool
    where
        C: PartialEq,
    {
        let Some(peer) = self.0.get_mut(&id) else { return false };
        let before = peer.status.as_ref();
        if before.is_some_and(|before| (status.committed, status.ring.seq) < (before.committed, before.ring.seq)) {
            return false;
        }
        let asks_for_one = status.needs_new_ring && before.is_none_or(|before| !before.needs_new_ring);
        let may_pass_now = !view.passes && before.is_some_and(|before| before.voter_state != status.voter_state);
        let reaches_more = before.is_some_and(|before| status.unreached.len() < before.unreached.len());
        peer.status = Some(status);
        reaches_more || ((asks_for_one || may_pass_now) && view.ring.contains(id))
    }

    /// For a status that came with the return of one of this ring's tokens, and so after its member had committed to
    /// the ring. True if the member no longer knows of that: its machine was reverted, and only a new ring has it again.
    pub fn note_if_reverted(&mut self, view: &View, id: NodeId, status: &PeerStatus<C>) -> bool
    where
        C: Clone,
    {
        let ring = view.ring.id;
        let has_forgotten = status.committed < ring.seq || (status.ring.seq == ring.seq && status.ring != ring);
        let is_reverted = has_forgotten && self.position(view, id).is_some();
        if is_reverted {
            self.update(id, |peer| peer.status = Some(status.clone()));
        }
        is_reverted
    }

    pub fn note_listed(&mut self, now: BootTime, view: &View, sender: NodeId, listed: &Bitmap) {
        // Both are sorted, and this runs for every token.
        let mut members = view.ring.members.iter().enumerate().peekable();
        for (id, peer) in &mut self.0 {
            while members.next_if(|(_, member)| member.id < *id).is_some() {}
            let Some((position, member)) = members.next_if(|(_, member)| member.id == *id) else { continue };
            if listed.contains(position) && member.incarnation == peer.incarnation {
                peer.health.listed(now, *id == sender, view.timing);
            }
        }
    }

    /// True if the member is now left out for a while. One that was out of reach until lately is not: it will catch
    /// up, or be dropped as silent. Nor is any while this node is the lossy one.
    pub fn shun(&mut self, now: BootTime, view: &View, id: NodeId, grace: Duration) -> bool {
        let t = view.timing;
        let shunned = !self.is_self_lossy(now, view) && self.is(id, |peer| peer.health.has_kept_answering(now, t));
        if shunned {
            self.update(id, |peer| peer.health.shun_until(now + t.shun() + grace));
        }
        shunned
    }

    pub fn note_outside_mesh(&mut self, now: BootTime, outside: &[NodeId]) {
        for (id, peer) in &mut self.0 {
            peer.outside_mesh_since = outside.contains(id).then(|| peer.outside_mesh_since.unwrap_or(now));
        }
    }

    /// What these nodes say of each other: pairs of which the first does not reach the second.
    pub fn cuts(&self, among: impl Fn(NodeId) -> bool + Copy) -> impl Iterator<Item = Cut> {
        let told = self.iter().filter_map(|(id, peer)| Some((id, &peer.status.as_ref()?.unreached)));
        let all = told.flat_map(|(id, unreached)| unreached.iter().map(move |other| (id, *other)));
        all.filter(move |(id, other)| id != other && among(*id) && among(*other))
    }

    pub fn excuse(&mut self, now: BootTime, span: Duration) {
        self.0.values_mut().for_each(|peer| peer.health.excuse(now, span));
    }

    pub fn install(&mut self, now: BootTime, old: &View, new: &View, left: &[(Member, Departure)]) {
        for (member, why) in left {
            if let Some(peer) = self.0.get_mut(&member.id).filter(|peer| peer.incarnation == member.incarnation) {
                peer.health.left(now, new.timing, new.passes && *why != Departure::Stopped);
            }
        }
        for member in new.ring.members.iter().filter(|member| member.id != new.me.id) {
            self.meet(member.id, member.incarnation).health.joined(now, old.ring.member(member.id) != Some(member));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::membership::tests::{TIMING, Votes, at, id, ring_id, status, view};

    #[test]
    fn a_member_that_has_forgotten_its_commitment_is_noticed() {
        for (case, number, ring, committed, reverted) in [
            ("it is in the ring", 2, ring_id(10, 1), 10, false),
            ("it awaits the install", 2, ring_id(9, 1), 10, false),
            ("it has moved on", 2, ring_id(11, 2), 11, false),
            ("it is back in an earlier ring", 2, ring_id(8, 1), 8, true),
            ("it has used the sequence again", 2, ring_id(10, 2), 10, true),
            ("it is no member", 3, ring_id(8, 1), 8, false),
        ] {
            let (view, mut peers) = (view(&[1, 2], 1), Peers::<Votes>::new());
            peers.meet(id(number), Incarnation(1));
            let status = PeerStatus { committed: RingSeq(committed), ..status(ring, false) };
            assert_eq!(peers.note_if_reverted(&view, id(number), &status), reverted, "{case}");
        }
    }

    #[test]
    fn a_member_is_shunned_only_if_it_is_to_blame() {
        for (case, answers_from, lossy, shunned) in [
            ("it has answered all along", 0, &[][..], true),
            ("only its own path loses packets", 0, &[2], true),
            ("most paths do", 0, &[2, 3], false),
            ("it was out of reach until lately", 800, &[], false),
        ] {
            let (view, mut peers) = (view(&[1, 2, 3, 4], 1), Peers::<Votes>::new());
            for number in 2..=4 {
                let health = &mut peers.meet(id(number), Incarnation(1)).health;
                for time in (if number == 2 { answers_from } else { 0 }..=1000).step_by(100) {
                    health.probed(at(time), TIMING);
                    if time != 500 || !lossy.contains(&number) {
                        health.answered(at(time), Duration::ZERO, TIMING);
                    }
                }
            }
            assert_eq!(peers.shun(at(1000), &view, id(2), Duration::ZERO), shunned, "{case}");
        }
    }
}
