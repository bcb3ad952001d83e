//! Passing from one ring to the next, once every member has committed to it.

use std::sync::Arc;

use super::probe::CROWD;
use super::wire::{Message, Standing, Token};
use super::{Event, Totem};
use crate::transport::{Path, Route};
use crate::{BootTime, Departure, Member, NodeId, Policy, RingId};

impl<P: Policy> Totem<P> {
    /// Sends the install to a member that last said it had only committed to this ring; false for any other.
    pub(super) fn pass_install_on(&mut self, now: BootTime, to: NodeId, token: Option<&Token>, policy: &P) -> bool {
        let standing = self.peers.get(&to).and_then(|peer| peer.standing.as_ref());
        let awaits =
            |standing: &&Standing<P::Card>| standing.ring != self.ring.id && standing.committed == self.ring.id.seq;
        let (Some(standing), Some(verdict)) = (standing.filter(awaits), &self.verdict) else { return false };
        if self.member_position(to).is_none() {
            return false;
        }
        let install = Message::Install {
            ring: self.ring.id,
            verdict: policy.abridge(verdict, &standing.card),
            token: token.cloned(),
        };
        self.send(now, &[to], Route::AllLinks, install);
        true
    }

    pub(super) fn handle_install(&mut self, now: BootTime, id: RingId, verdict: P::Verdict, policy: &P) {
        let awaited = self.commitment.as_ref().filter(|commitment| commitment.ring.id == id);
        let Some(verdict) = awaited.and_then(|_| policy.complete(verdict)) else { return };
        let Some(commitment) = self.commitment.take() else { return };
        let Some(position) = commitment.ring.position(self.me.id) else { return };
        let (old, new) = (self.ring.clone(), Arc::new(commitment.ring));
        let (passes, timeout) = (P::passes(&verdict), self.timeout());

        let mut left = Vec::new();
        for (place, member) in old.members.iter().enumerate().filter(|(_, it)| new.member(it.id) != Some(it)) {
            let told = commitment.left.iter().find(|(id, _)| *id == member.id).map(|(_, why)| *why);
            let departure = match told {
                _ if self.promises.is_released(place) => Departure::Stopped,
                _ if new.contains(member.id) => Departure::Restarted,
                told => told.unwrap_or(Departure::Unreachable),
            };
            left.push((member.id, departure));
            if let Some(peer) = self.peers.get_mut(&member.id).filter(|peer| peer.incarnation == member.incarnation) {
                peer.left(now, timeout, passes && departure != Departure::Stopped);
            }
        }
        let joined: Vec<Member> = new.members.iter().filter(|it| old.member(it.id) != Some(it)).copied().collect();

        for member in &joined {
            let paths = self.transport.contacts.get_mut(&member.id).into_iter().flat_map(|contact| &mut contact.paths);
            paths.for_each(Path::forget_losses);
        }
        self.promises.install(Some(&old), &new);
        if !passes {
            // This ring renews none, so they could give the next one a lease that ends at once.
            self.promises.forget_held();
        }
        for (place, member) in new.members.iter().enumerate().filter(|(place, _)| *place != position) {
            self.transport.vouch(member.id, member.incarnation);
            let peer = self.meet(member.id, member.incarnation);
            peer.joined(now, old.member(member.id) != Some(member));
            if peer.stopped_at.is_some() {
                self.promises.release(place);
            }
        }
        // A joiner's lease is three tokens away; a member that moved on with a lease may ask whenever it runs low.
        if !self.is_anchored(now) && new.members.len() > CROWD {
            self.probing.hold_asks(now + timeout / 2);
        } else if !self.is_anchored(now) || !joined.is_empty() {
            self.probing.hold_asks(now + timeout / 20);
        }
        (self.ring, self.position, self.ring_passes) = (new.clone(), position, passes);
        (self.resigned, self.wants_new_ring, self.carrier, self.invitation) = (false, false, None, None);
        self.verdict = Some(verdict.clone());
        self.abandon_attempt(now, &[]);
        self.follow_new_ring(now);
        self.probing.begin_ring(now, timeout);
        self.candidacy.begin_ring();
        self.order.install(now, new.clone());
        self.transport.counters.rings += 1;
        let joined = joined.into_iter().map(|member| member.id).collect();
        self.events.push_back(Event::Installed { ring: new, verdict, joined, left });
    }
}
