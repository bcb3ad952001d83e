//! Sends membership's messages through the transport, and the streams' packets behind them.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::peers::Peers;
use super::view::View;
use super::wire::Message;
use crate::bulk::Bulk;
use crate::seal::SAFE_PAYLOAD;
use crate::transport::{Origin, Path, Route, Transport};
use crate::{BootTime, DatagramBatch, Member, NodeId, Order, Policy, Rejection, Ring, Transmit, codec};

pub struct Network<P: Policy> {
    me: NodeId,
    pub transport: Transport,
    pub bulk: Bulk,
    /// A proposer takes part in its own ring through the same messages as the others.
    to_self: VecDeque<Message<P>>,
    /// A stream's packets, with the receivers that they have yet to be sealed for.
    batch: DatagramBatch,
    scratch: Vec<u8>,
}

impl<P: Policy> Network<P> {
    pub fn new(me: NodeId, transport: Transport, ring: Arc<Ring>) -> Self {
        Self {
            me,
            transport,
            bulk: Bulk::new(ring),
            to_self: VecDeque::new(),
            batch: DatagramBatch::default(),
            scratch: Vec::new(),
        }
    }

    pub fn decode(&mut self, now: BootTime, from: SocketAddr, origin: Origin, payload: &[u8]) -> Option<Message<P>> {
        let message = codec::decode(payload);
        if matches!(message, Err(codec::Unreadable::Malformed)) {
            self.transport.reject(now, Rejection::Rubbish, from, Some(origin.node));
        }
        message.ok()
    }

    pub fn send(&mut self, now: BootTime, to: &[NodeId], route: Route, message: Message<P>) {
        self.send_by(to, message, |network, to| network.transport.send(now, to, route, &network.scratch));
    }

    /// As `send`, but a message that exceeds a packet takes the ring's streams.
    pub fn send_to_members(&mut self, now: BootTime, to: &[NodeId], route: Route, message: Message<P>) {
        self.send_by(to, message, |Self { transport, bulk, scratch, .. }, to| {
            if scratch.len() <= SAFE_PAYLOAD {
                return transport.send(now, to, route, scratch);
            }
            let message = Bytes::from(std::mem::take(scratch));
            to.iter().for_each(|id| bulk.send(now, transport.timing, *id, &message));
        });
    }

    /// `send` finds the encoded message in `scratch`.
    fn send_by(&mut self, to: &[NodeId], message: Message<P>, send: impl FnOnce(&mut Self, &[NodeId])) {
        if to.is_empty() {
            return;
        }
        tracing::trace!("to {to:?}: {message:?}");
        let others: Option<Vec<NodeId>> =
            to.contains(&self.me).then(|| to.iter().copied().filter(|id| *id != self.me).collect());
        let remote = others.as_deref().unwrap_or(to);
        if !remote.is_empty() {
            self.encode(&message);
            send(self, remote);
            self.scratch.clear();
            self.scratch.shrink_to(4096);
        }
        self.to_self.extend(others.map(|_| message));
    }

    pub fn multicast(&mut self, link: u8, message: &Message<P>) {
        tracing::trace!("to the group: {message:?}");
        self.encode(message);
        self.transport.multicast(link, &self.scratch);
    }

    fn encode(&mut self, message: &Message<P>) {
        self.scratch.clear();
        codec::append(message, &mut self.scratch);
    }

    pub fn poll_to_self(&mut self) -> Option<Message<P>> {
        self.to_self.pop_front()
    }

    /// Refills `transmit` with long messages or group messages; false if there are none.
    pub fn poll_batch(
        &mut self,
        now: BootTime,
        view: &View,
        peers: &Peers<P::VoterState>,
        order: &mut Order,
        transmit: &mut Transmit,
    ) -> bool {
        while !self.batch.to.is_empty()
            || self.bulk.poll_transmit(now, &mut self.batch)
            || order.poll_transmit(now, &mut self.batch)
        {
            // The group also reaches those whom the batch is not for, so it pays only if they are few.
            let broad = 2 * self.batch.to.len() > view.size();
            let by_multicast = |id: NodeId| broad && peers.is(id, |peer| peer.hears_multicast);
            if self.transport.seal_batch(now, &mut self.batch, by_multicast, transmit) {
                return true;
            }
        }
        false
    }

    /// Each of these nodes now owes an answer, on every link.
    pub fn note_probes(&mut self, now: BootTime, view: &View, peers: &mut Peers<P::VoterState>, to: &[NodeId]) {
        for &id in to {
            peers.update(id, |peer| peer.health.probed(now, view.timing));
            self.paths(id).for_each(|path| path.probed(now, view.timing));
        }
    }

    pub fn install(&mut self, view: &View, joined: &[NodeId]) {
        joined.iter().for_each(|id| self.paths(*id).for_each(Path::forget_losses));
        let others = view.ring.members.iter().filter(|member| member.id != self.me);
        others.for_each(|&Member { id, incarnation, .. }| self.transport.vouch(id, incarnation));
        self.transport.counters.rings += 1;
        self.bulk = Bulk::new(view.ring.clone());
    }

    pub fn free_idle_buffers(&mut self, now: BootTime) {
        self.transport.free_idle_chunks(now);
        self.bulk.forget_delivered(now, self.transport.timing);
    }

    pub fn forget_strangers(&mut self, now: BootTime, view: &View, peers: &mut Peers<P::VoterState>) {
        self.transport.contacts.retain(|id, contact| {
            let keep = view.ring.contains(*id) || contact.is_worth_keeping(now - view.timing.forget());
            if !keep {
                peers.forget(*id);
            }
            keep
        });
    }

    pub fn note_answer(&mut self, now: BootTime, origin: Origin, round_trip: Option<Duration>) {
        if let Some(contact) = self.transport.contacts.get_mut(&origin.node) {
            contact.path(origin.link).answered(now, round_trip);
        }
    }

    fn paths(&mut self, id: NodeId) -> impl Iterator<Item = &mut Path> {
        self.transport.contacts.get_mut(&id).into_iter().flat_map(|contact| &mut contact.paths)
    }
}
