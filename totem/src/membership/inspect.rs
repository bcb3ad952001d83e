//! What the layer above may read.

use std::sync::Arc;

use super::Totem;
use crate::{
    BootTime, Counters, Cut, Held, KeyId, LinkReport, Member, NodeId, Policy, Rejected, Ring, RingSeq, Sighting,
};

impl<P: Policy> Totem<P> {
    pub fn me(&self) -> Member {
        self.me
    }

    pub fn ring(&self) -> &Arc<Ring> {
        &self.ring
    }

    /// Whether this node, though named as the ring's leader, has stopped claiming to be.
    pub fn has_resigned(&self) -> bool {
        self.resigned
    }

    /// The highest sequence that this node may be about to commit to.
    pub fn wanted_seq(&self) -> RingSeq {
        self.sequences.wanted
    }

    /// The promise held from each member, by position. This node's own never ends.
    pub fn held(&self) -> impl Iterator<Item = Held> + '_ {
        let own = Held { until: BootTime::NEVER, stop_by: BootTime::NEVER };
        (0..self.ring.members.len()).map(move |at| if at == self.position { own } else { self.promises.held(at) })
    }

    /// Changes whenever `held` does.
    pub fn held_revision(&self) -> u64 {
        self.promises.revision
    }

    /// Whether the member at this position is this node, or has neither stopped nor gone quiet.
    pub fn is_answering(&self, now: BootTime, position: usize) -> bool {
        let trusted = |id| self.peers.get(&id).is_some_and(|peer| now < peer.trusted_at + self.timeout() * 2 / 5);
        position == self.position || (!self.promises.is_released(position) && trusted(self.ring.members[position].id))
    }

    /// A key that some peer seals with, and that this node only accepts.
    pub fn other_key_in_use(&self) -> Option<KeyId> {
        self.transport.other_key_in_use
    }

    /// When that node last asked for more of a long message.
    pub fn pulled_at(&self, id: NodeId) -> BootTime {
        self.transport.contacts.get(&id).map(|contact| contact.pulled_at).unwrap_or_default()
    }

    pub fn counters(&self) -> Counters {
        self.transport.counters
    }

    /// For each cause that an operator can fix, the last packet that was ignored lately.
    pub fn ignored(&self, now: BootTime) -> Vec<Rejected> {
        let recent = self.transport.last_rejected.values().filter(|(_, at)| now < *at + self.timeout() * 2);
        recent.map(|(rejected, _)| *rejected).collect()
    }

    pub fn cuts(&self) -> &[Cut] {
        &self.following.cuts
    }

    /// Every other node that has an address or was heard.
    pub fn contacts(&self) -> impl Iterator<Item = NodeId> + '_ {
        self.transport.contacts.keys().copied()
    }

    pub fn card_of(&self, id: NodeId) -> Option<&P::Card> {
        self.peers.get(&id)?.standing.as_ref().map(|standing| &standing.card)
    }

    pub fn links(&self, id: NodeId) -> Vec<LinkReport> {
        let paths = self.transport.contacts.get(&id).into_iter().flat_map(|contact| &contact.paths);
        let mut links: Vec<_> = paths.zip(0..).map(|(path, link)| path.report(link)).collect();
        if let Some((link, size)) = links.iter_mut().find(|link| link.up == Some(true)).zip(self.order.packet_size(id))
        {
            link.packet_size = size;
        }
        links
    }

    pub fn sighting(&self, now: BootTime, id: NodeId) -> Sighting {
        let timeout = self.timeout();
        let recent = |at: BootTime| now < at + timeout * 2;
        let Some(contact) = self.transport.contacts.get(&id) else { return Sighting::NoAddress };
        let peer = self.peers.get(&id);
        let heard_at = contact.session.as_ref().and_then(|session| session.heard_at);
        let last_sign = heard_at.max(peer.map(|peer| peer.trusted_at)).filter(|at| *at > BootTime(0));
        if let Some((cause, _)) = contact.rejected.filter(|(_, at)| recent(*at)) {
            return Sighting::Rejected(cause);
        }
        if contact.challenged_since().is_some_and(|(began, last)| recent(last) && now > began + timeout * 2) {
            return Sighting::OneWay;
        }
        if let Some(at) = peer.and_then(|peer| peer.stopped_at) {
            return Sighting::Stopped { at };
        }
        match (peer, last_sign) {
            (Some(peer), _) if peer.answered_within(now, timeout) => {
                match (&peer.standing, peer.backs_off_until(now, timeout)) {
                    _ if peer.is_poor_for(now, timeout) => Sighting::Lossy,
                    (_, Some(until)) => Sighting::BackingOff { until },
                    (Some(it), None) => {
                        Sighting::Reached { representative: it.ring.representative, quorate: it.anchored }
                    }
                    (None, None) => Sighting::Lossy,
                }
            }
            _ if heard_at.is_some_and(|at| now < at + timeout * 3 / 4) => Sighting::OneWay,
            (_, Some(since)) => Sighting::Silent { since },
            _ if self.transport.multicast.is_none() && contact.paths.iter().all(|path| path.address().is_none()) => {
                Sighting::NoAddress
            }
            _ => Sighting::NeverHeard,
        }
    }
}
