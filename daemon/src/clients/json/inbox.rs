//! A connection's requests, from bytes to parsed lines.

use std::io::{self, ErrorKind, Read};

use bytes::BytesMut;
use quorumd_ipc::{Refusal, RefusalKind, Request};
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::UnixStream;

use super::budget::Share;

/// An error may quote the request, so it is cut to this many characters.
const MAX_QUOTE: usize = 400;
const CHUNK: usize = 16 << 10;

/// It holds no memory between requests.
#[derive(Default)]
pub struct Inbox {
    received: BytesMut,
    /// This much of `received` holds no newline.
    searched: usize,
    /// This much of it counts against the budget.
    charged: usize,
    /// The rest of a line that was too long is being dropped.
    skipping: bool,
    ended: bool,
}

impl Inbox {
    /// `None` once the client sends no more.
    pub async fn next(
        &mut self,
        stream: &UnixStream,
        share: &Share,
        max_line: usize,
    ) -> Option<Result<Request, Refusal>> {
        loop {
            // A client that never pauses must not keep the thread.
            tokio::task::coop::consume_budget().await;
            let newline = self.received[self.searched..].iter().position(|&byte| byte == b'\n');
            let length = newline.map_or(self.received.len(), |at| self.searched + at + 1);
            let whole = newline.is_some() || (self.ended && length > 0);
            if whole || length > max_line {
                let line = self.take(length);
                self.charge(share);
                if std::mem::replace(&mut self.skipping, !whole) {
                    continue;
                }
                return Some(if length - usize::from(newline.is_some()) > max_line {
                    Err(RefusalKind::TooLarge.because(format!("this user's lines may take {max_line} bytes at most")))
                } else {
                    parse_request(&line)
                });
            }
            if self.ended {
                return None;
            }
            self.searched = length;
            self.charge(share);
            stream.readable().await.ok()?;
            self.receive(stream);
        }
    }

    fn charge(&mut self, share: &Share) {
        share.resize(std::mem::replace(&mut self.charged, self.received.len()), self.received.len());
    }

    fn take(&mut self, length: usize) -> BytesMut {
        self.searched = 0;
        if length > CHUNK || length == self.received.len() {
            // The rest would keep all of a long line's memory.
            let rest = self.received.split_off(length);
            return std::mem::replace(&mut self.received, rest[..].into());
        }
        self.received.split_to(length)
    }

    fn receive(&mut self, stream: &UnixStream) {
        let mut chunk = [0; CHUNK];
        let result = stream.try_io(Interest::READABLE, || -> io::Result<()> {
            let length = (&*SockRef::from(stream)).read(&mut chunk)?;
            self.received.extend_from_slice(&chunk[..length]);
            self.ended = length == 0;
            // A short read has emptied the socket. Saying so saves the system call that would find that out.
            if length < chunk.len() { Err(ErrorKind::WouldBlock.into()) } else { Ok(()) }
        });
        self.ended |= result.is_err_and(|error| error.kind() != ErrorKind::WouldBlock);
    }
}

pub fn parse_request(line: &[u8]) -> Result<Request, Refusal> {
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
    // Serde would take an array for a request too.
    if !line.starts_with(b"{") {
        return Err(RefusalKind::Invalid.because(r#"a request is one JSON object on a line, such as {"op":"status"}"#));
    }
    serde_json::from_slice(line).map_err(|error| {
        let cause: String = error.to_string().chars().take(MAX_QUOTE).collect();
        RefusalKind::Invalid.because(format!("cannot understand the request: {cause}"))
    })
}
