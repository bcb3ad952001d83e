//! What one member has yet to be sent, as slices that it shares with the log and with other members.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::unix::net::UnixStream;

use bytes::{Buf, Bytes};
use quorumd_ipc::group::frame;
use totem::BootTime;

const PARTS_PER_WRITE: usize = 256;
/// What keeping a slice costs beside its bytes.
const PART_COST: usize = 64;

#[derive(Default)]
pub struct Queue {
    /// Each with whether a frame ends there.
    parts: VecDeque<(Bytes, bool)>,
    bytes: usize,
    /// Since when the socket has taken nothing that it was offered.
    pub stuck_since: Option<BootTime>,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    /// The memory that it holds.
    pub fn size(&self) -> usize {
        self.bytes + self.parts.len() * PART_COST
    }

    /// The parts make up whole frames.
    pub fn push(&mut self, parts: &[Bytes]) {
        for (index, part) in parts.iter().enumerate() {
            self.bytes += part.len();
            self.parts.push_back((part.clone(), index + 1 == parts.len()));
        }
    }

    /// Drops all but what finishes the frames under way.
    pub fn keep_first(&mut self) {
        self.parts.truncate(self.parts.iter().position(|(_, ends)| *ends).map_or(0, |last| last + 1));
        self.parts.shrink_to_fit();
        self.bytes = self.parts.iter().map(|(part, _)| part.len()).sum();
    }

    /// Writes once. Returns how much, and whether the socket is now full.
    pub fn write(&mut self, now: BootTime, stream: &UnixStream) -> io::Result<(usize, bool)> {
        let slices: Vec<_> = self.parts.iter().take(PARTS_PER_WRITE).map(|(part, _)| IoSlice::new(part)).collect();
        let written = frame::send(stream, &slices)?;
        let full = written < slices.iter().map(|slice| slice.len()).sum();
        self.stuck_since = full.then(|| self.stuck_since.filter(|_| written == 0).unwrap_or(now));
        self.bytes -= written;
        let mut left = written;
        while let Some((part, _)) = self.parts.front_mut() {
            if part.len() > left {
                part.advance(left);
                break;
            }
            left -= part.len();
            self.parts.pop_front();
        }
        Ok((written, full))
    }
}
