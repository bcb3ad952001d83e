//! One member's incoming frames. Messages that arrive together stay together, as one slice.

use std::os::unix::net::UnixStream;

use bytes::{Bytes, BytesMut};
use quorumd_ipc::group::MAX_MESSAGE;
use quorumd_ipc::group::frame::{self, Ask, Kind, WORD};
use quorumd_ipc::{Refusal, RefusalKind};

const SMALLEST_BLOCK: usize = 1 << 10;
const LARGEST_BLOCK: usize = 256 << 10;
const MAX_ASK: usize = 4 << 10;

#[derive(Default)]
pub struct Reader {
    buffer: BytesMut,
    block_size: usize,
}

/// What is first in the buffer, with its length.
pub enum Front {
    Unfinished,
    Messages(usize),
    Ask(Ask, usize),
}

pub enum Filled {
    /// More may wait.
    Some,
    /// The socket was emptied.
    All,
    End,
}

impl Reader {
    pub fn front(&self) -> Result<Front, Refusal> {
        let mut end = 0;
        while let Some((Kind::Message, len)) = frame::peek(&self.buffer[end..])
            && len <= (self.buffer.len() - end).min(WORD + MAX_MESSAGE)
        {
            end += len;
        }
        let invalid = |what: &dyn std::fmt::Display| RefusalKind::Invalid.because(format!("bad group frame: {what}"));
        match frame::peek(&self.buffer) {
            _ if end > 0 => Ok(Front::Messages(end)),
            None => Ok(Front::Unfinished),
            Some((Kind::Message, len)) if len > WORD + MAX_MESSAGE => Err(frame::too_large(len - WORD)),
            Some((Kind::Message, _)) => Ok(Front::Unfinished),
            Some((Kind::Json, len @ ..=MAX_ASK)) => match self.buffer.get(WORD..len).map(serde_json::from_slice) {
                None => Ok(Front::Unfinished),
                Some(ask) => ask.map(|ask| Front::Ask(ask, len)).map_err(|error| invalid(&error)),
            },
            Some(_) => Err(invalid(&format_args!("a client sends only messages, and JSON of up to {MAX_ASK} bytes"))),
        }
    }

    pub fn take(&mut self, len: usize) -> Bytes {
        let taken = self.buffer.split_to(len).freeze();
        if len > LARGEST_BLOCK {
            // Or this connection would hold on to a large message's memory for as long as it is idle.
            self.buffer = BytesMut::from(&self.buffer[..]);
        }
        taken
    }

    /// Reads once. `front` must have found the buffer unfinished.
    pub fn fill(&mut self, stream: &UnixStream) -> Filled {
        let needed = frame::peek(&self.buffer).map_or(WORD, |(_, len)| len);
        if self.buffer.capacity() < needed {
            self.block_size = (2 * self.block_size).clamp(SMALLEST_BLOCK, LARGEST_BLOCK);
            // A block for a whole number of messages like this one leaves none to be moved to the next.
            let mut block = BytesMut::with_capacity(needed * (self.block_size / needed).max(1) + WORD);
            block.extend_from_slice(&self.buffer);
            self.buffer = block;
        }
        let room = (self.buffer.capacity() - self.buffer.len()).min(LARGEST_BLOCK);
        match frame::receive(stream, &mut self.buffer, room) {
            Some(0) => Filled::End,
            Some(count) if count == room => Filled::Some,
            Some(_) | None => Filled::All,
        }
    }
}
