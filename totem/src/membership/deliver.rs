//! Carries ordered delivery's packets, and acts on the members that hold it up.

use super::Totem;
use crate::{BootTime, NodeId, Order, Policy, Transmit};

impl<P: Policy> Totem<P> {
    pub fn order(&mut self) -> &mut Order {
        &mut self.order
    }

    /// When `poll_transmit` or `advance` has work on behalf of ordered delivery.
    pub fn delivery_deadline(&self) -> BootTime {
        if self.stopped { BootTime::NEVER } else { self.order.deadline().min(self.deadline) }
    }

    /// Only when nothing of membership's own waits, so that no token is ever behind messages.
    pub(super) fn poll_train(&mut self, now: BootTime, transmit: &mut Transmit) -> bool {
        self.order.set_timeout(self.timeout());
        while !self.stopped && (!self.train.to.is_empty() || self.order.poll_transmit(now, &mut self.train)) {
            // The group also reaches those whom the train is not for, so it pays only if they are few.
            let broad = 2 * self.train.to.len() > self.ring.members.len();
            let peers = &self.peers;
            let by_multicast = |id: NodeId| broad && peers.get(&id).is_some_and(|peer| peer.hears_multicast);
            if self.transport.seal_train(now, &mut self.train, by_multicast, transmit) {
                return true;
            }
        }
        while let Some(id) = self.order.poll_stuck() {
            self.shun(now, id);
            self.deadline = self.deadline.min(self.candidacy.deadline());
        }
        false
    }
}
