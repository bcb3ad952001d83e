//! The receiving end of a reliable stream: reassembly, and when to acknowledge.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::{Bytes, BytesMut};

use super::buffer::StreamBuffer;
use super::wire::{Ack, Data, MAX_ACK_RANGES};
use crate::BootTime;
use crate::timing::ACK_DELAY;

/// What lies further ahead of the reader is dropped.
pub const MAX_UNREAD: u64 = 16 << 20;
/// Below the size at which allocators map fresh pages for every block.
const LARGEST_BLOCK: usize = 120 << 10;

#[derive(Default)]
pub struct Inbound {
    buffer: StreamBuffer,
    /// Follows `buffer`. Packets gather here, so that a whole batch becomes one slice.
    block: BytesMut,
    block_size: usize,
    /// What came after a gap. No two overlap.
    early: BTreeMap<u64, Vec<u8>>,
    latest: (BootTime, BootTime),
    reordering: Duration,
    ack_at: Option<BootTime>,
}

impl Inbound {
    /// What has arrived in order, and is not yet taken.
    pub fn arrived(&mut self) -> &mut StreamBuffer {
        if !self.block.is_empty() {
            self.buffer.push(self.block.split().freeze());
        }
        &mut self.buffer
    }

    fn whole(&self) -> u64 {
        self.buffer.end() + self.block.len() as u64
    }

    pub fn handle(&mut self, now: BootTime, head: Data, bytes: &[u8]) {
        if head.offset > self.buffer.start() + MAX_UNREAD {
            return;
        }
        if head.stamp >= self.latest.0 {
            self.latest = (head.stamp, now);
        } else if head.offset >= self.whole() {
            self.reordering = self.reordering.max(self.latest.0 - head.stamp);
        }
        let gap = head.offset > self.whole();
        let due = now + if head.urgent || gap { Duration::ZERO } else { ACK_DELAY };
        self.ack_at = Some(self.ack_at.map_or(due, |at| at.min(due)));
        if gap {
            return self.keep_early(head.offset, bytes);
        }
        self.append(bytes.get((self.whole() - head.offset) as usize..).unwrap_or_default());
        while self.early.first_key_value().is_some_and(|(&offset, _)| offset <= self.whole())
            && let Some((offset, bytes)) = self.early.pop_first()
        {
            self.arrived().splice(offset, &[Bytes::from(bytes)]);
        }
    }

    fn append(&mut self, bytes: &[u8]) {
        if self.block.capacity() - self.block.len() < bytes.len() {
            self.arrived();
            self.block_size = (2 * self.block_size).min(LARGEST_BLOCK).max(bytes.len());
            self.block = BytesMut::with_capacity(self.block_size);
        }
        self.block.extend_from_slice(bytes);
    }

    fn keep_early(&mut self, offset: u64, bytes: &[u8]) {
        // What reaches into a later piece is dropped; if any of it was new, it is sent again.
        let room = self.early.range(offset + 1..).next().map_or(u64::MAX, |(next, _)| next - offset);
        let bytes = &bytes[..room.min(bytes.len() as u64) as usize];
        match self.early.range_mut(..=offset).next_back() {
            Some((at, piece)) if at + piece.len() as u64 >= offset => {
                let known = (at + piece.len() as u64 - offset) as usize;
                piece.extend_from_slice(bytes.get(known..).unwrap_or_default());
            }
            _ if bytes.is_empty() => {}
            _ => drop(self.early.insert(offset, bytes.to_vec())),
        }
    }

    pub fn deadline(&self) -> BootTime {
        self.ack_at.unwrap_or(BootTime::NEVER)
    }

    pub fn poll_ack(&mut self, now: BootTime) -> Option<Ack> {
        self.ack_at.take_if(|at| *at <= now)?;
        let mut ranges: Vec<std::ops::Range<u64>> = Vec::new();
        for (&offset, piece) in &self.early {
            let (end, full) = (offset + piece.len() as u64, ranges.len() == MAX_ACK_RANGES);
            match ranges.last_mut() {
                Some(last) if last.end == offset => last.end = end,
                _ if full => break,
                _ => ranges.push(offset..end),
            }
        }
        let reordering = self.reordering;
        self.reordering -= reordering / 64;
        Some(Ack { echo: self.latest.0, held: now - self.latest.1, reordering, whole: self.whole(), ranges })
    }
}
