//! The packets of a stream between two members. Both directions use the same ones.

use std::ops::Range;
use std::time::Duration;

use bytes::{Buf, BufMut};

use super::buffer::StreamBuffer;
use crate::seal::{HEADER, TAG};
use crate::{BootTime, Member, NodeId, RingSeq, fingerprint};

/// What a datagram spends on other things than stream bytes.
pub const OVERHEAD: usize = HEADER + 29 + TAG;
/// As many as fit the smallest packet.
pub const MAX_ACK_RANGES: usize = 128;
/// Keeps sums of offsets from overflowing, whatever a peer sends.
const MAX_OFFSET: u64 = 1 << 62;

const DATA: u8 = 0;
const URGENT_DATA: u8 = 1;
const ACK: u8 = 2;
const PROBE: u8 = 3;
const PROBED: u8 = 4;
/// An acknowledgement with `reordering`, which most paths never need.
const REORDERED_ACK: u8 = 5;

/// Names one ring for ever: a ring id can come again after its nodes lose their state. Never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RingTag(pub u64);

impl RingTag {
    pub fn new(seq: RingSeq, sequencer: &Member) -> Self {
        let words = [seq.0, sequencer.id.get().into(), sequencer.incarnation.0];
        Self(fingerprint(words.map(u64::to_le_bytes).as_flattened()) | 1)
    }

    /// Tells the same ring's long messages from its group messages.
    pub fn for_bulk(self) -> Self {
        Self(self.0 ^ 2)
    }
}

/// The head of a piece of a stream. An urgent one with no bytes is a poll.
#[derive(Clone, Copy, Debug)]
pub struct Data {
    /// To be acknowledged at once.
    pub urgent: bool,
    /// When it was sent, on the sender's clock. No two batches have the same.
    pub stamp: BootTime,
    pub offset: u64,
    /// Every receiver has the stream up to here.
    pub stable: u64,
}

#[derive(Clone, Debug)]
pub struct Ack {
    /// The latest stamp seen, and how long ago.
    pub echo: BootTime,
    pub held: Duration,
    /// By how much batches have lately overtaken each other.
    pub reordering: Duration,
    /// All before this has arrived.
    pub whole: u64,
    /// What has arrived beyond, in order.
    pub ranges: Vec<Range<u64>>,
}

pub enum Packet<'a> {
    Data(Data, &'a [u8]),
    Ack(Ack),
    /// Padded to a datagram of this size.
    Probe(usize),
    Probed(usize),
}

impl<'a> Packet<'a> {
    pub fn read(packet: &'a [u8]) -> Option<(RingTag, Self)> {
        let mut rest = packet;
        let (kind, tag) = (rest.try_get_u8().ok()?, RingTag(rest.try_get_u64_le().ok()?));
        let offset = |rest: &mut &[u8]| rest.try_get_u64_le().ok().filter(|offset| *offset < MAX_OFFSET);
        let short = |rest: &mut &[u8]| rest.try_get_u32_le().ok().map(u64::from);
        let packet = match kind {
            DATA | URGENT_DATA => {
                let (stamp, offset) = (BootTime(rest.try_get_u64_le().ok()?), offset(&mut rest)?);
                let stable = offset.checked_sub(short(&mut rest)?)?;
                Self::Data(Data { urgent: kind == URGENT_DATA, stamp, offset, stable }, rest)
            }
            ACK | REORDERED_ACK => {
                let echo = BootTime(rest.try_get_u64_le().ok()?);
                let held = Duration::from_micros(short(&mut rest)?);
                let reordering = Duration::from_micros(if kind == ACK { 0 } else { short(&mut rest)? });
                let whole = offset(&mut rest)?;
                let ranges = std::iter::from_fn(|| Some(whole + short(&mut rest)?..whole + short(&mut rest)?));
                Self::Ack(Ack { echo, held, reordering, whole, ranges: ranges.take(MAX_ACK_RANGES).collect() })
            }
            PROBE => Self::Probe(HEADER + packet.len() + TAG),
            PROBED => Self::Probed(short(&mut rest)? as usize),
            _ => return None,
        };
        Some((tag, packet))
    }
}

/// Datagrams for some members, each with room around it for sealing.
#[derive(Default)]
pub struct DatagramBatch {
    pub to: Vec<NodeId>,
    pub bytes: Vec<u8>,
    /// The size of every datagram but the last, which may be shorter.
    pub segment: usize,
}

impl DatagramBatch {
    /// What the receivers get once each datagram is opened.
    pub fn payloads(&self) -> impl Iterator<Item = &[u8]> {
        self.bytes.chunks(self.segment).map(|datagram| &datagram[HEADER..datagram.len() - TAG])
    }

    /// Fills it with `source` from `head.offset` to `end`, in datagrams of `size`.
    pub(super) fn data(&mut self, tag: RingTag, mut head: Data, source: &StreamBuffer, end: u64, size: usize) {
        self.bytes.clear();
        loop {
            let next = end.min(head.offset + (size - OVERHEAD) as u64);
            self.open(if head.urgent && next == end { URGENT_DATA } else { DATA }, tag);
            self.bytes.put_u64_le(head.stamp.0);
            self.bytes.put_u64_le(head.offset);
            self.bytes.put_u32_le(head.offset.saturating_sub(head.stable) as u32);
            source.copy(head.offset..next, &mut self.bytes);
            self.bytes.extend_from_slice(&[0; TAG]);
            head.offset = next;
            if next == end {
                self.segment = size.min(self.bytes.len());
                return;
            }
        }
    }

    pub(super) fn ack(&mut self, tag: RingTag, ack: &Ack) {
        let reordering = Some(ack.reordering).filter(|span| span.as_micros() > 0);
        self.single(reordering.map_or(ACK, |_| REORDERED_ACK), tag, |bytes| {
            bytes.put_u64_le(ack.echo.0);
            for span in [ack.held].into_iter().chain(reordering) {
                bytes.put_u32_le(u32::try_from(span.as_micros()).unwrap_or(u32::MAX));
            }
            bytes.put_u64_le(ack.whole);
            for edge in ack.ranges.iter().flat_map(|range| [range.start, range.end]) {
                bytes.put_u32_le((edge - ack.whole) as u32);
            }
        });
    }

    pub(super) fn probe(&mut self, tag: RingTag, size: usize) {
        self.single(PROBE, tag, |bytes| bytes.resize(size - TAG, 0));
    }

    pub(super) fn probed(&mut self, tag: RingTag, size: usize) {
        self.single(PROBED, tag, |bytes| bytes.put_u32_le(size as u32));
    }

    fn single(&mut self, kind: u8, tag: RingTag, body: impl FnOnce(&mut Vec<u8>)) {
        self.bytes.clear();
        self.open(kind, tag);
        body(&mut self.bytes);
        self.bytes.extend_from_slice(&[0; TAG]);
        self.segment = self.bytes.len();
    }

    fn open(&mut self, kind: u8, tag: RingTag) {
        self.bytes.extend_from_slice(&[0; HEADER]);
        self.bytes.push(kind);
        self.bytes.extend_from_slice(&tag.0.to_le_bytes());
    }
}
