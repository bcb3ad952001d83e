//! Reliable byte streams between members, paced and selectively acknowledged. They carry all bulk: the log of group
//! messages, and the long messages of the layer above.

mod buffer;
mod inbound;
mod outbound;
mod pace;
mod size;
mod wire;

use std::ops::Range;
use std::time::Duration;

pub use buffer::StreamBuffer;
use inbound::Inbound;
pub use inbound::MAX_UNREAD;
use outbound::Outbound;
pub use outbound::PathState;
pub use pace::Limits;
use wire::Data;
pub use wire::{DatagramBatch, Packet, RingTag};

use crate::{BootTime, NodeId};

pub struct PeerStream {
    pub node: NodeId,
    pub inbound: Inbound,
    pub outbound: Outbound,
    /// The size of a probe that is yet to be answered.
    probed: Option<usize>,
}

impl PeerStream {
    pub fn new(node: NodeId, path: PathState) -> Self {
        Self { node, inbound: Inbound::default(), outbound: Outbound::new(path), probed: None }
    }

    /// How many bytes the next batch may carry.
    pub fn quota(&self, now: BootTime) -> u64 {
        self.outbound.quota(now, self.outbound.path.size.get())
    }
}

/// The one stream that goes to all peers.
pub struct Source<'a> {
    pub buffer: &'a StreamBuffer,
    /// Nothing from here on may be sent yet.
    pub end: u64,
    pub stable: u64,
}

/// Send times, made distinct.
#[derive(Default)]
struct Stamps(BootTime);

impl Stamps {
    fn next(&mut self, now: BootTime) -> BootTime {
        self.0 = now.max(self.0 + Duration::from_nanos(1));
        self.0
    }
}

/// One source, sent to each of some peers, and a stream from each of them.
pub struct PeerStreams {
    pub tag: RingTag,
    pub limits: Limits,
    /// Sorted by node.
    pub peers: Vec<PeerStream>,
    /// Where the search for something to send goes on.
    cursor: usize,
    stamps: Stamps,
}

impl PeerStreams {
    pub fn new(tag: RingTag, limits: Limits, peers: Vec<PeerStream>) -> Self {
        Self { tag, limits, peers, cursor: 0, stamps: Stamps::default() }
    }

    pub fn position(&self, node: NodeId) -> Option<usize> {
        self.peers.binary_search_by_key(&node, |peer| peer.node).ok()
    }

    /// Returns how far the sender knows its stream to have reached everyone.
    pub fn handle(&mut self, now: BootTime, from: NodeId, packet: Packet<'_>) -> Option<u64> {
        let peer = self.position(from).map(|position| &mut self.peers[position])?;
        match packet {
            Packet::Data(head, bytes) => {
                peer.inbound.handle(now, head, bytes);
                return Some(head.stable);
            }
            Packet::Ack(ack) => peer.outbound.handle_ack(now, &ack, self.limits),
            Packet::Probe(size) => peer.probed = Some(size),
            Packet::Probed(size) => peer.outbound.path.size.passed(size),
        }
        None
    }

    /// The next batch goes to this peer first.
    pub fn prefer(&mut self, position: usize) {
        self.cursor = position;
    }

    pub fn poll_transmit(&mut self, now: BootTime, source: &Source<'_>, batch: &mut DatagramBatch) -> bool {
        batch.to.clear();
        for _ in 0..self.peers.len() {
            if self.data(now, source, batch) || self.control(now, source, batch) {
                return true;
            }
            self.cursor = (self.cursor + 1) % self.peers.len();
        }
        false
    }

    fn control(&mut self, now: BootTime, source: &Source<'_>, batch: &mut DatagramBatch) -> bool {
        let peer = &mut self.peers[self.cursor];
        let (node, patience) = (peer.node, peer.outbound.path.pace.patience());
        if let Some(ack) = peer.inbound.poll_ack(now) {
            batch.ack(self.tag, &ack);
        } else if let Some(size) = peer.probed.take() {
            batch.probed(self.tag, size);
        } else if let Some(size) = peer.outbound.path.size.take_probe(now, patience) {
            batch.probe(self.tag, size);
        } else if peer.outbound.take_poll(now, self.limits.timing) {
            let (offset, size) = (peer.outbound.sent(), peer.outbound.path.size.get());
            let head = Data { urgent: true, stamp: self.stamps.next(now), offset, stable: source.stable };
            batch.data(self.tag, head, source.buffer, offset, size);
        } else {
            return false;
        }
        batch.to.push(node);
        true
    }

    /// A repair goes to the one peer. New bytes go, in one batch, to every peer that has come equally far.
    fn data(&mut self, now: BootTime, source: &Source<'_>, batch: &mut DatagramBatch) -> bool {
        let first = &self.peers[self.cursor];
        let lost = first.outbound.lost();
        let Range { start, end } = lost.clone().unwrap_or(first.outbound.sent()..source.end);
        if start >= end || first.quota(now) == 0 {
            return false;
        }
        let (before, after) = self.peers.split_at_mut(self.cursor);
        let in_step = |peer: &&mut PeerStream| {
            peer.outbound.sent() == start && peer.outbound.lost().is_none() && peer.quota(now) > 0
        };
        let mut peers: Vec<&mut PeerStream> = match lost {
            Some(_) => after.iter_mut().take(1).collect(),
            None => after.iter_mut().chain(before).filter(in_step).collect(),
        };
        let Some(size) = peers.iter().map(|peer| peer.outbound.path.size.get()).min() else { return false };
        let end = peers.iter().map(|peer| start + peer.outbound.quota(now, size)).fold(end, u64::min);
        let stamp = self.stamps.next(now);
        let mut urgent = false;
        for peer in &mut peers {
            urgent |= peer.outbound.depart(stamp, start..end, size, self.limits);
            batch.to.push(peer.node);
        }
        batch.data(self.tag, Data { urgent, stamp, offset: start, stable: source.stable }, source.buffer, end, size);
        true
    }

    pub fn deadline(&self, now: BootTime) -> BootTime {
        let of = |peer: &PeerStream| peer.inbound.deadline().min(peer.outbound.deadline(now, self.limits.timing));
        self.peers.iter().map(of).min().unwrap_or(BootTime::NEVER)
    }
}
