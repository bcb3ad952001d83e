//! A member's incoming frames. It reads many at once, yet leaves the socket's last byte there for as long as a whole
//! frame waits here: so the socket is readable whenever there is an event, and callers can poll it.

use std::os::unix::net::UnixStream;

use bytes::{Buf, BytesMut};

use super::Process;
use super::frame::{self, Kind, Notice, WORD};
use crate::{Error, Result};

const LARGEST_READ: usize = 128 << 10;
/// The most that is read on behalf of a caller who only sends.
const READ_AHEAD: usize = 128 << 20;

pub enum Incoming {
    Message(Process, BytesMut),
    Notice(Notice),
}

#[derive(Debug, Default)]
pub struct Inbox {
    buffer: BytesMut,
    sender: Process,
    /// The last event ended with the last byte that was known to wait.
    drained: bool,
    /// The group, as of the last event taken.
    pub members: Vec<Process>,
}

impl Inbox {
    /// `None` if the socket would block.
    #[inline]
    pub fn next(&mut self, stream: &UnixStream) -> Result<Option<Incoming>> {
        // Reading one byte is always safe, and spares asking how many wait where that is likely to be one or none.
        let mut ask = !self.drained;
        loop {
            let head = frame::peek(&self.buffer);
            let Some((kind, len)) = head.filter(|(_, len)| *len <= self.buffer.len()) else {
                self.buffer.reserve(head.map_or(0, |(_, len)| len - self.buffer.len()));
                let wanted = if ask { frame::waiting(stream).saturating_sub(1).max(1) } else { 1 };
                let count = self.read(stream, wanted);
                (self.drained, ask) = (count == Some(1), wanted == 1 || count != Some(wanted));
                match count {
                    Some(0) => return Err(Error::Closed),
                    Some(_) => continue,
                    None => return Ok(None),
                }
            };
            if kind == Kind::Json {
                let notice = serde_json::from_slice(&self.buffer[WORD..len]).map_err(Error::Protocol)?;
                if let Notice::Closed(why) = notice {
                    // It stays, to be the answer to every later call.
                    return Err(why.into());
                }
                self.buffer.advance(len);
                return Ok(Some(Incoming::Notice(notice)));
            }
            self.buffer.advance(WORD);
            let mut body = self.buffer.split_to(len - WORD);
            if kind == Kind::Message {
                return Ok(Some(Incoming::Message(self.sender, body)));
            }
            if kind == Kind::Sender && body.len() == 2 * WORD {
                self.sender = Process { node: body.get_u32_le(), pid: body.get_u32_le() };
            }
        }
    }

    /// Keeps the daemon from waiting for a caller who is itself waiting to send.
    pub fn read_ahead(&mut self, stream: &UnixStream) {
        while self.buffer.len() < READ_AHEAD
            && let count @ 2.. = frame::waiting(stream)
            && let Some(1..) = self.read(stream, count - 1)
        {}
    }

    /// Why the daemon takes no more; `Full` until it has finished saying so.
    pub fn why_closed(&mut self, stream: &UnixStream) -> Error {
        loop {
            match self.read(stream, LARGEST_READ) {
                None => return Error::Full,
                Some(0) => break,
                Some(_) => {}
            }
        }
        let mut rest = &self.buffer[..];
        while let Some((kind, len)) = frame::peek(rest).filter(|(_, len)| *len <= rest.len()) {
            if let (Kind::Json, Ok(Notice::Closed(why))) = (kind, serde_json::from_slice(&rest[WORD..len])) {
                return why.into();
            }
            rest = &rest[len..];
        }
        Error::Closed
    }

    fn read(&mut self, stream: &UnixStream, count: usize) -> Option<usize> {
        let count = count.min(LARGEST_READ);
        // The end of a large message fills its buffer exactly; growing that would copy the message.
        if self.buffer.capacity() == self.buffer.len() || self.buffer.len() < LARGEST_READ / 16 {
            self.buffer.reserve(count);
        }
        frame::receive(stream, &mut self.buffer, count)
    }
}
