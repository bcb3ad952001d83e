//! What a member's stream is made of: a hello, then records.

use bytes::{Buf, BufMut, Bytes};
use minicbor::{Decode, Encode};

use crate::codec;
use crate::stream::{RingTag, StreamBuffer};

pub const HELLO_LEN: usize = 32;
/// The kind, the body's length, and a client or an offset.
const HEAD_LEN: usize = 13;

const BATCH: u8 = 0;
const TAIL: u8 = 1;
const REST: u8 = 2;
const NOTE: u8 = 3;

/// One stay of one local process in one group. The caller never uses the same one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
#[cbor(transparent)]
pub struct ClientId(#[n(0)] pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
#[cbor(index_only)]
pub enum Reason {
    #[n(0)]
    Join,
    #[n(1)]
    Leave,
    #[n(2)]
    ProcessDown,
    #[n(3)]
    NodeDown,
    #[n(4)]
    NodeUp,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct GroupMember {
    #[cbor(n(0), with = "codec::bytes")]
    pub group: Bytes,
    #[n(1)]
    pub pid: u32,
    /// Its reader is behind, so that the group's senders must wait.
    #[n(2)]
    pub full: bool,
}

/// How much of one ring's log a node has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holding {
    pub tag: RingTag,
    pub end: u64,
}

/// Where a member comes from. It is empty if the member had no part in any group there.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hello {
    /// The last ring that it announced to its clients.
    pub entered: Option<Holding>,
    /// A later one for which it had all that it needed, but no word that the others had too.
    pub ready: Option<Holding>,
}

impl Hello {
    pub fn write(self, out: &mut Vec<u8>) {
        for holding in [self.entered, self.ready] {
            out.put_u64_le(holding.map_or(0, |holding| holding.tag.0));
            out.put_u64_le(holding.map_or(0, |holding| holding.end));
        }
    }

    pub fn read(bytes: &[u8; HELLO_LEN]) -> Self {
        let mut rest = &bytes[..];
        let mut next = || {
            Some(Holding { tag: RingTag(rest.get_u64_le()), end: rest.get_u64_le() })
                .filter(|holding| holding.tag.0 != 0)
        };
        Self { entered: next(), ready: next() }
    }
}

/// Some bytes of an earlier ring's stream.
pub struct Excerpt {
    pub offset: u64,
    pub parts: Vec<Bytes>,
}

impl Excerpt {
    /// All of `buffer` from `offset` on.
    pub fn of(buffer: &StreamBuffer, offset: u64) -> Self {
        let offset = offset.max(buffer.start());
        Self { offset, parts: buffer.slices(offset..buffer.end()).collect() }
    }
}

#[derive(Encode, Decode)]
pub enum Note {
    #[n(0)]
    Join(#[n(0)] ClientId, #[n(1)] GroupMember),
    #[n(1)]
    Leave(#[n(0)] ClientId, #[n(1)] Reason),
    #[n(2)]
    Full(#[n(0)] ClientId, #[n(1)] bool),
    /// The sender's clients as the old ring ends. It is the last part of its share in a recovery.
    #[n(3)]
    Members(#[n(0)] Vec<(ClientId, GroupMember)>),
    /// The sender has every share.
    #[n(4)]
    Ready,
}

pub enum Record {
    /// Whole messages of one client, in its own framing.
    Batch(ClientId, Vec<Bytes>),
    /// The end of the old ring's log, from the member that has most of it.
    Tail(Excerpt),
    /// What the sender sent in the old ring and never saw in its log.
    Rest(Excerpt),
    Note(Note),
}

impl Record {
    pub fn write(self, stream: &mut StreamBuffer) {
        let (kind, word, parts) = match self {
            Self::Batch(client, parts) => (BATCH, client.0, parts),
            Self::Tail(excerpt) => (TAIL, excerpt.offset, excerpt.parts),
            Self::Rest(excerpt) => (REST, excerpt.offset, excerpt.parts),
            Self::Note(note) => (NOTE, 0, vec![codec::encode(&note).into()]),
        };
        let mut head = Vec::with_capacity(HEAD_LEN);
        head.put_u8(kind);
        head.put_u32_le(parts.iter().map(Bytes::len).sum::<usize>() as u32);
        head.put_u64_le(word);
        stream.push(head.into());
        stream.extend(parts);
    }

    /// Takes the first record off `stream`, once it is whole. One that makes no sense is skipped, on every node alike.
    pub fn take(stream: &mut StreamBuffer) -> Option<Self> {
        loop {
            let head = stream.array::<HEAD_LEN>(stream.start())?;
            let mut head = &head[..];
            let (kind, len, word) = (head.get_u8(), head.get_u32_le(), head.get_u64_le());
            let start = stream.start() + HEAD_LEN as u64;
            let end = Some(start + u64::from(len)).filter(|end| *end <= stream.end())?;
            let parts: Vec<Bytes> = stream.slices(start..end).collect();
            stream.trim(end);
            match kind {
                BATCH => return Some(Self::Batch(ClientId(word), parts)),
                TAIL => return Some(Self::Tail(Excerpt { offset: word, parts })),
                REST => return Some(Self::Rest(Excerpt { offset: word, parts })),
                NOTE => {
                    if let Ok(note) = codec::decode(&parts.concat()) {
                        return Some(Self::Note(note));
                    }
                }
                _ => {}
            }
        }
    }
}
