//! One node's traffic in one ring: its own stream up, the log down, and on the representative the step between.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::log::Log;
use super::record::Hello;
use super::recovery::PastRing;
use super::sequencer::Sequencer;
use crate::stream::{DatagramBatch, Limits, Packet, PathState, PeerStream, PeerStreams, RingTag, Source, StreamBuffer};
use crate::timing::Timing;
use crate::{BootTime, Incarnation, Member, NodeId, Ring};

/// The least that a node may have sent without yet seeing it in the log.
const LEAST_BACKLOG: u64 = 256 << 10;

pub struct RingTraffic {
    me: NodeId,
    pub ring: Arc<Ring>,
    pub streams: PeerStreams,
    /// This node's stream, from where the log stops having it.
    pub own: StreamBuffer,
    pub log: Log,
    /// Every member has the log up to here.
    stable: u64,
    sequencer: Option<Sequencer>,
}

impl RingTraffic {
    /// Takes over from `earlier` streams what they know of their paths.
    pub fn new(now: BootTime, me: NodeId, ring: Arc<Ring>, timing: Timing, earlier: Vec<PeerStream>) -> Self {
        let serving = |id| ring.member(id).copied().filter(|member| !member.witness);
        // A witness takes no part in the others' order: it is alone in its own.
        let hub = serving(me).and(serving(ring.id.representative));
        let nodes: Vec<NodeId> = match hub {
            Some(hub) if hub.id == me => ring.ids().filter(|&id| id != me && serving(id).is_some()).collect(),
            hub => hub.iter().map(|hub| hub.id).collect(),
        };
        let hub = hub.unwrap_or(Member { id: me, incarnation: Incarnation(0), witness: true });
        let mut paths: BTreeMap<NodeId, PathState> =
            earlier.into_iter().map(|peer| (peer.node, peer.outbound.path)).collect();
        let peers =
            nodes.into_iter().map(|node| PeerStream::new(node, paths.remove(&node).unwrap_or_default())).collect();
        let limits = Limits { timing, members: ring.members.len().max(1) as u64 };
        Self {
            me,
            streams: PeerStreams::new(RingTag::new(ring.id.seq, &hub), limits, peers),
            ring,
            own: StreamBuffer::default(),
            log: Log::default(),
            stable: 0,
            sequencer: (hub.id == me).then(|| Sequencer::new(now)),
        }
    }

    pub fn greet(&mut self, hello: Hello) {
        let mut bytes = Vec::new();
        hello.write(&mut bytes);
        self.own.push(bytes.into());
    }

    pub fn into_past(self) -> PastRing {
        PastRing { ring: self.ring, tag: self.streams.tag, log: self.log, own: self.own }
    }

    pub fn handle_packet(&mut self, now: BootTime, from: NodeId, packet: &[u8]) {
        if let Some((tag, packet)) = Packet::read(packet)
            && tag == self.streams.tag
            && let Some(stable) = self.streams.handle(now, from, packet)
            && self.sequencer.is_none()
        {
            self.stable = self.stable.max(stable);
        }
    }

    /// How many of its own bytes this node may have on their way into the log.
    pub fn backlog_limit(&self) -> u64 {
        self.streams.peers.first().map_or(0, |peer| 2 * peer.outbound.path.pace.window()).max(LEAST_BACKLOG)
    }

    /// Moves what a member has received into its log.
    pub fn gather(&mut self) {
        if let (None, [peer]) = (&self.sequencer, &mut self.streams.peers[..]) {
            self.log.buffer.pull(peer.inbound.arrived(), u64::MAX);
        }
    }

    /// Lets the representative extend the log; false if it did not.
    pub fn admit(&mut self, now: BootTime) -> bool {
        let Some(sequencer) = &mut self.sequencer else { return false };
        sequencer.admit(now, &mut self.streams, (self.me, &mut self.own), &mut self.log)
    }

    /// Drops what nobody can need again.
    pub fn tidy(&mut self, now: BootTime) {
        if self.sequencer.is_some() {
            self.stable =
                self.streams.peers.iter().map(|peer| peer.outbound.acked()).fold(self.log.buffer.end(), u64::min);
        } else if let [peer] = &mut self.streams.peers[..] {
            peer.outbound.confirm(now, self.log.read_of(self.me));
            self.own.trim(self.log.read_of(self.me).min(peer.outbound.acked()));
        }
        self.log.forget_before(self.stable);
    }

    pub fn poll_transmit(&mut self, now: BootTime, batch: &mut DatagramBatch) -> bool {
        let source = match self.sequencer {
            Some(_) => Source { buffer: &self.log.buffer, end: self.log.buffer.end(), stable: self.stable },
            None => {
                let end = self.own.start() + self.own.len().min(self.backlog_limit());
                Source { buffer: &self.own, end, stable: self.own.start() }
            }
        };
        self.streams.poll_transmit(now, &source, batch)
    }

    /// Adds the members that have held the ring up for a whole timeout, and gives them another.
    pub fn find_stuck(&mut self, now: BootTime, stuck: &mut Vec<NodeId>) {
        let Some(sequencer) = &mut self.sequencer else { return };
        let overdue = |since: BootTime| now >= since + self.streams.limits.timing.timeout;
        for peer in &mut self.streams.peers {
            if sequencer.idle_since(peer).is_some_and(overdue) {
                peer.outbound.excuse(now);
                stuck.push(peer.node);
            }
        }
        if sequencer.waiting_since().is_some_and(overdue) {
            sequencer.excuse(now);
        }
    }

    /// Starts every member's time anew.
    pub fn excuse_all(&mut self, now: BootTime) {
        self.sequencer.iter_mut().for_each(|sequencer| sequencer.excuse(now));
        self.streams.peers.iter_mut().for_each(|peer| peer.outbound.excuse(now));
    }

    pub fn deadline(&self, now: BootTime) -> BootTime {
        // While a hello is missing, wake as often as polls would, so as to notice a stall of this node's own.
        let waiting = self.sequencer.as_ref().and_then(Sequencer::waiting_since);
        self.streams.deadline(now).min(waiting.map_or(BootTime::NEVER, |_| now + self.streams.limits.timing.poll_gap()))
    }
}
