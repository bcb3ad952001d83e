//! A stretch of a byte stream, kept as shared slices and addressed by stream offset.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;

#[derive(Default)]
pub struct StreamBuffer {
    /// Each with the offset of its first byte. The first may begin before `start`.
    parts: VecDeque<(u64, Bytes)>,
    start: u64,
    end: u64,
}

impl StreamBuffer {
    pub fn starting_at(offset: u64) -> Self {
        Self { parts: VecDeque::new(), start: offset, end: offset }
    }

    pub fn start(&self) -> u64 {
        self.start
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn len(&self) -> u64 {
        self.end - self.start
    }

    pub fn push(&mut self, part: Bytes) {
        if !part.is_empty() {
            let offset = self.end;
            self.end += part.len() as u64;
            self.parts.push_back((offset, part));
        }
    }

    /// Appends what is new in `parts`, which begin at `offset`; nothing, if that would leave a hole.
    pub fn splice(&mut self, mut offset: u64, parts: &[Bytes]) {
        for part in parts {
            let Some(known) = self.end.checked_sub(offset) else { return };
            self.push(part.slice(known.min(part.len() as u64) as usize..));
            offset += part.len() as u64;
        }
    }

    /// Forgets all before `offset`.
    pub fn trim(&mut self, offset: u64) {
        self.start = offset.clamp(self.start, self.end);
        while self.parts.front().is_some_and(|(at, part)| at + part.len() as u64 <= self.start) {
            self.parts.pop_front();
        }
    }

    /// Moves up to `len` bytes from the front of `other` to the end of this.
    pub fn pull(&mut self, other: &mut Self, len: u64) {
        let range = other.start..other.start + len.min(other.len());
        self.extend(other.slices(range.clone()));
        other.trim(range.end);
    }

    pub fn slices(&self, range: Range<u64>) -> impl Iterator<Item = Bytes> {
        self.overlaps(range).map(|(part, within)| part.slice(within))
    }

    pub fn copy(&self, range: Range<u64>, out: &mut Vec<u8>) {
        self.overlaps(range).for_each(|(part, within)| out.extend_from_slice(&part[within]));
    }

    pub fn array<const N: usize>(&self, offset: u64) -> Option<[u8; N]> {
        let (mut out, mut filled) = ([0; N], 0);
        for (part, within) in self.overlaps(offset..offset + N as u64) {
            out[filled..filled + within.len()].copy_from_slice(&part[within.clone()]);
            filled += within.len();
        }
        (filled == N).then_some(out)
    }

    fn overlaps(&self, range: Range<u64>) -> impl Iterator<Item = (&Bytes, Range<usize>)> {
        let (from, to) = (range.start.max(self.start), range.end.min(self.end));
        let first = self.parts.partition_point(|(at, part)| at + part.len() as u64 <= from);
        self.parts
            .range(first..)
            .take_while(move |(at, _)| from < to && *at < to)
            .map(move |(at, part)| (part, from.saturating_sub(*at) as usize..(to - at).min(part.len() as u64) as usize))
    }
}

impl Extend<Bytes> for StreamBuffer {
    fn extend<I: IntoIterator<Item = Bytes>>(&mut self, parts: I) {
        parts.into_iter().for_each(|part| self.push(part));
    }
}
