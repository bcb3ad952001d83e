//! Long messages between the members of a ring, such as log entries and whole records. Each pair of members has a
//! paced stream of its own, so a slow one delays nobody else. What is under way when the ring ends is lost.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;

use crate::stream::{DatagramBatch, Limits, Packet, PathState, PeerStream, PeerStreams, RingTag, Source, StreamBuffer};
use crate::timing::Timing;
use crate::{BootTime, NodeId, Ring, Transfer};

/// Above a record with all the attributes that it may hold.
const MAX_MESSAGE: usize = 40 << 20;
/// Each message follows its length.
const HEAD: usize = size_of::<u32>();

pub struct Bulk {
    ring: Arc<Ring>,
    tag: RingTag,
    channels: BTreeMap<NodeId, Channel>,
    /// Where the search for something to send goes on.
    cursor: NodeId,
    wake_at: BootTime,
}

/// Both directions between this node and one other.
struct Channel {
    streams: PeerStreams,
    unacknowledged: StreamBuffer,
    /// The last message sent, and when it was begun.
    last: Option<(Bytes, BootTime)>,
    progress_at: BootTime,
    incoming: Option<Incoming>,
}

struct Incoming {
    bytes: Vec<u8>,
    length: usize,
    began: BootTime,
}

impl Bulk {
    pub fn new(ring: Arc<Ring>) -> Self {
        let cursor = ring.id.representative;
        let tag = RingTag::new(ring.id.seq, ring.member(cursor).unwrap_or(&ring.members[0])).for_bulk();
        Self { ring, tag, channels: BTreeMap::new(), cursor, wake_at: BootTime::NEVER }
    }

    fn channel(&mut self, id: NodeId, timing: Timing) -> Option<&mut Channel> {
        self.ring.member(id)?;
        (self.cursor, self.wake_at) = (id, BootTime(0));
        let limits = Limits { timing, members: self.ring.members.len() as u64 };
        let channel = self.channels.entry(id).or_insert_with(|| Channel {
            streams: PeerStreams::new(self.tag, limits, vec![PeerStream::new(id, PathState::default())]),
            unacknowledged: StreamBuffer::default(),
            last: None,
            progress_at: BootTime(0),
            incoming: None,
        });
        channel.streams.limits = limits;
        Some(channel)
    }

    /// The layer above repeats a message until it is answered. A repeat is dropped while the first may be at work.
    pub fn send(&mut self, now: BootTime, t: Timing, to: NodeId, message: &Bytes) {
        let Some(channel) = self.channel(to, t) else { return };
        channel.forget_delivered(now, t);
        let is_repeat = channel.last.as_ref().is_some_and(|(last, _)| last == message);
        if !is_repeat && channel.unacknowledged.len() as usize + message.len() <= MAX_MESSAGE {
            channel.unacknowledged.extend([Bytes::from_iter((message.len() as u32).to_le_bytes()), message.clone()]);
            channel.last = Some((message.clone(), now));
        }
    }

    /// False if the packet is not of these streams.
    pub fn handle_packet(&mut self, now: BootTime, t: Timing, from: NodeId, packet: &[u8]) -> bool {
        let Some((_, packet)) = Packet::read(packet).filter(|(tag, _)| *tag == self.tag) else { return false };
        if let Some(channel) = self.channel(from, t) {
            channel.streams.handle(now, from, packet);
            let acked = channel.streams.peers[0].outbound.acked();
            if acked > channel.unacknowledged.start() {
                channel.unacknowledged.trim(acked);
                channel.progress_at = now;
            }
        }
        true
    }

    /// The next message that has come whole from that member.
    pub fn poll_message(&mut self, now: BootTime, from: NodeId) -> Option<Vec<u8>> {
        let Channel { streams, incoming, .. } = self.channels.get_mut(&from)?;
        let arrived = streams.peers[0].inbound.arrived();
        if incoming.is_none() {
            let length = u32::from_le_bytes(arrived.array::<HEAD>(arrived.start())?) as usize;
            let length = Some(length).filter(|length| *length <= MAX_MESSAGE)?;
            arrived.trim(arrived.start() + HEAD as u64);
            *incoming = Some(Incoming { bytes: Vec::with_capacity(length), length, began: now });
        }
        let Incoming { bytes, length, .. } = incoming.as_mut()?;
        let end = arrived.start() + (*length - bytes.len()) as u64;
        arrived.copy(arrived.start()..end, bytes);
        arrived.trim(end);
        incoming.take_if(|it| it.bytes.len() == it.length).map(|it| it.bytes)
    }

    pub fn poll_transmit(&mut self, now: BootTime, batch: &mut DatagramBatch) -> bool {
        if now < self.wake_at {
            return false;
        }
        let mut poll = |(id, channel): (&NodeId, &mut Channel)| {
            let buffer = &channel.unacknowledged;
            let source = Source { buffer, end: buffer.end(), stable: buffer.start() };
            channel.streams.poll_transmit(now, &source, batch).then_some(*id)
        };
        let sent = self.channels.range_mut(self.cursor..).find_map(&mut poll);
        let sent = sent.or_else(|| self.channels.range_mut(..self.cursor).find_map(poll));
        match sent {
            Some(id) => self.cursor = id,
            None => {
                let deadlines = self.channels.values().map(|channel| channel.streams.deadline(now));
                self.wake_at = deadlines.min().unwrap_or(BootTime::NEVER);
            }
        }
        sent.is_some()
    }

    pub fn deadline(&self) -> BootTime {
        self.wake_at
    }

    pub fn forget_delivered(&mut self, now: BootTime, t: Timing) {
        self.channels.values_mut().for_each(|channel| channel.forget_delivered(now, t));
    }

    /// When that member last acknowledged more.
    pub fn progress_at(&self, id: NodeId) -> BootTime {
        self.channels.get(&id).map(|channel| channel.progress_at).unwrap_or_default()
    }

    pub fn transfer_to(&self, id: NodeId) -> Option<Transfer> {
        let channel = self.channels.get(&id).filter(|channel| channel.unacknowledged.len() > 0)?;
        let (total, began) = channel.last.as_ref().map(|(message, began)| (message.len() as u64, *began))?;
        Some(Transfer { done: total.saturating_sub(channel.unacknowledged.len()), total, began })
    }

    pub fn transfer_from(&self, id: NodeId) -> Option<Transfer> {
        let Incoming { bytes, length, began } = self.channels.get(&id)?.incoming.as_ref()?;
        Some(Transfer { done: bytes.len() as u64, total: *length as u64, began: *began })
    }
}

impl Channel {
    fn forget_delivered(&mut self, now: BootTime, t: Timing) {
        self.last.take_if(|_| self.unacknowledged.len() == 0 && now >= self.progress_at + t.lately());
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{Incarnation, Member, RingId, RingSeq};

    const T: Timing = Timing { timeout: Duration::from_secs(1) };

    struct Pair {
        ids: [NodeId; 2],
        ends: [Bulk; 2],
        now: BootTime,
    }

    impl Pair {
        fn new() -> Self {
            let ids = [1, 2].map(|id| NodeId::new(id).unwrap());
            let members = ids.map(|id| Member { id, incarnation: Incarnation(1), witness: false }).into();
            let id = RingId { seq: RingSeq(1), representative: ids[0] };
            let ring = Arc::new(Ring { id, members, leader: None });
            Self { ids, ends: ids.map(|_| Bulk::new(ring.clone())), now: BootTime(1) }
        }

        fn send(&mut self, message: &Bytes) {
            self.ends[0].send(self.now, T, self.ids[1], message);
        }

        fn run(&mut self, millis: u32, lost_percent: u8) -> Vec<Vec<u8>> {
            let (mut rng, mut batch, mut got) = (fastrand::Rng::with_seed(7), DatagramBatch::default(), Vec::new());
            for _ in 0..millis {
                self.now = self.now + Duration::from_millis(1);
                for (from, to) in [(0, 1), (1, 0)] {
                    while self.ends[from].poll_transmit(self.now, &mut batch) {
                        for packet in batch.payloads().filter(|_| rng.u8(..100) >= lost_percent) {
                            assert!(self.ends[to].handle_packet(self.now, T, self.ids[from], packet));
                            got.extend(std::iter::from_fn(|| self.ends[to].poll_message(self.now, self.ids[from])));
                        }
                    }
                }
            }
            got
        }
    }

    #[test]
    fn long_messages_arrive_whole_and_in_order_through_heavy_loss() {
        let (mut pair, mut rng) = (Pair::new(), fastrand::Rng::with_seed(1));
        let sent = [500_000, 2000, 70_000].map(|length| Vec::from_iter((0..length).map(|_| rng.u8(..))));
        sent.iter().for_each(|message| pair.send(&message.clone().into()));
        assert_eq!(pair.run(60_000, 30), sent);
    }

    #[test]
    fn a_repeat_is_sent_only_well_after_the_first_has_arrived() {
        let (mut pair, message) = (Pair::new(), Bytes::from(vec![7; 100_000]));
        pair.send(&message);
        assert!(pair.run(2000, 100).is_empty());
        pair.send(&message);
        assert_eq!(pair.ends[0].transfer_to(pair.ids[1]).map(|it| (it.done, it.total)), Some((0, 100_000)));
        assert_eq!(pair.run(400, 0).len(), 1);
        pair.send(&message);
        assert!(pair.run(1000, 0).is_empty());
        pair.send(&message);
        assert_eq!(pair.run(400, 0).len(), 1);
    }
}
