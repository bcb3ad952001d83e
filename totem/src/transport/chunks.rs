//! Membership's messages that exceed a packet, and so cannot wait for a ring's streams. The receiver pulls
//! them a window at a time.
//!
//! There is no timer here. A message is named by its content, so the resend that its sender makes anyway takes the
//! transfer up where it stalled.

use std::collections::VecDeque;
use std::sync::Arc;

use minicbor::{Decode, Encode};

use super::SAFE_PAYLOAD;
use crate::{MAX_NODES, NodeId, fingerprint};

const PIECE: usize = SAFE_PAYLOAD - 32;
/// Pieces for each round trip: at first, and at most. The receiver doubles it while none is lost.
const FIRST_WINDOW: usize = 32;
const MAX_WINDOW: usize = 256;
/// Above the rules of the largest cluster, during a change.
const MAX_CONTROL_MESSAGE: usize = 12 << 20;
const MAX_BYTES_EACH_WAY: usize = 4 * MAX_CONTROL_MESSAGE;
const MAX_OUTGOING: usize = 64;
/// Every peer may send at once. Transfers that displaced each other would ask for their pieces again without end.
const MAX_INCOMING: usize = 2 * MAX_NODES;

#[derive(Encode, Decode)]
pub enum Chunk<'a> {
    #[n(0)]
    Piece {
        #[n(0)]
        message: u64,
        #[n(1)]
        length: u32,
        #[n(2)]
        index: u32,
        #[n(3)]
        pulled: bool,
        #[n(4)]
        last_of_window: bool,
        #[cbor(b(5), with = "minicbor::bytes")]
        bytes: &'a [u8],
    },
    #[n(1)]
    Need {
        #[n(0)]
        message: u64,
        #[n(1)]
        indexes: Vec<u32>,
    },
}

struct Outgoing {
    message: u64,
    bytes: Arc<[u8]>,
    offered_to: Vec<NodeId>,
}

struct Incoming {
    from: NodeId,
    message: u64,
    bytes: Vec<u8>,
    have: Vec<bool>,
    missing: usize,
    /// Every piece below this has come.
    complete_below: usize,
    window: usize,
    missing_when_asked: usize,
}

#[derive(Default)]
pub struct Chunks {
    outgoing: VecDeque<Outgoing>,
    incoming: VecDeque<Incoming>,
}

/// Some pieces of one message, to send.
pub struct Pieces {
    message: u64,
    bytes: Arc<[u8]>,
    indexes: Vec<u32>,
    pulled: bool,
}

impl Pieces {
    pub fn iter(&self) -> impl Iterator<Item = Chunk<'_>> {
        self.indexes.iter().enumerate().filter_map(|(nth, &index)| {
            let bytes = self.bytes.chunks(PIECE).nth(index as usize)?;
            let last_of_window = nth + 1 == self.indexes.len();
            let (message, length, pulled) = (self.message, self.bytes.len() as u32, self.pulled);
            Some(Chunk::Piece { message, length, index, pulled, last_of_window, bytes })
        })
    }
}

pub enum Progress {
    Nothing,
    Ask(Chunk<'static>),
    Send(Pieces),
    Whole(Vec<u8>),
}

fn make_room<T>(queue: &mut VecDeque<T>, most: usize, wanted: usize, size: impl Fn(&T) -> usize) {
    while queue.len() >= most || queue.iter().map(&size).sum::<usize>() + wanted > MAX_BYTES_EACH_WAY {
        if queue.pop_front().is_none() {
            return;
        }
    }
}

impl Chunks {
    /// Keeps a message for its receivers to pull, and returns its name.
    pub fn keep(&mut self, bytes: &[u8]) -> u64 {
        if let Some(kept) = self.outgoing.iter().find(|kept| *kept.bytes == *bytes) {
            return kept.message;
        }
        make_room(&mut self.outgoing, MAX_OUTGOING, bytes.len(), |kept| kept.bytes.len());
        let message = fingerprint(bytes);
        self.outgoing.push_back(Outgoing { message, bytes: bytes.into(), offered_to: Vec::new() });
        message
    }

    /// The first window of a kept message, or on a resend one piece, which makes the receiver ask for the rest.
    pub fn offer(&mut self, message: u64, to: NodeId) -> Option<Pieces> {
        let kept = self.outgoing.iter_mut().find(|kept| kept.message == message)?;
        let count = match kept.offered_to.binary_search(&to) {
            Ok(_) => 1,
            Err(place) => {
                kept.offered_to.insert(place, to);
                kept.bytes.len().div_ceil(PIECE).min(FIRST_WINDOW)
            }
        };
        Some(Pieces { message, bytes: kept.bytes.clone(), indexes: (0..count as u32).collect(), pulled: false })
    }

    pub fn handle(&mut self, from: NodeId, chunk: Chunk<'_>) -> Progress {
        match chunk {
            Chunk::Need { message, mut indexes } => {
                indexes.truncate(MAX_WINDOW);
                let place = self.outgoing.iter().position(|kept| kept.message == message);
                let Some(kept) = place.and_then(|place| self.outgoing.remove(place)) else { return Progress::Nothing };
                let bytes = kept.bytes.clone();
                // What is being pulled is the last to make room.
                self.outgoing.push_back(kept);
                Progress::Send(Pieces { message, bytes, indexes, pulled: true })
            }
            // It was asked for while its first copy was on the way, and must not begin a finished transfer anew.
            Chunk::Piece { message, pulled: true, .. } if self.place_of(from, message).is_none() => Progress::Nothing,
            Chunk::Piece { message, length, index, last_of_window, bytes, .. } => self
                .add_piece(from, message, length as usize, index as usize, bytes, last_of_window)
                .unwrap_or(Progress::Nothing),
        }
    }

    fn place_of(&self, from: NodeId, message: u64) -> Option<usize> {
        self.incoming.iter().position(|partial| (partial.from, partial.message) == (from, message))
    }

    fn add_piece(
        &mut self,
        from: NodeId,
        message: u64,
        length: usize,
        index: usize,
        bytes: &[u8],
        last_of_window: bool,
    ) -> Option<Progress> {
        if length > MAX_CONTROL_MESSAGE {
            return None;
        }
        let place = self.place_of(from, message).unwrap_or_else(|| {
            make_room(&mut self.incoming, MAX_INCOMING, length, |partial| partial.bytes.len());
            let missing = length.div_ceil(PIECE);
            let (bytes, have) = (vec![0; length], vec![false; missing]);
            self.incoming.push_back(Incoming {
                from,
                message,
                bytes,
                have,
                missing,
                complete_below: 0,
                window: FIRST_WINDOW,
                missing_when_asked: missing,
            });
            self.incoming.len() - 1
        });
        let partial = &mut self.incoming[place];
        let slot = partial.bytes.chunks_mut(PIECE).nth(index).filter(|slot| slot.len() == bytes.len())?;
        if !std::mem::replace(&mut partial.have[index], true) {
            slot.copy_from_slice(bytes);
            partial.missing -= 1;
        }
        if partial.missing == 0 {
            return self.incoming.remove(place).map(|whole| Progress::Whole(whole.bytes));
        }
        if !last_of_window {
            return None;
        }
        let arrived = std::mem::replace(&mut partial.missing_when_asked, partial.missing) - partial.missing;
        partial.window = if arrived >= partial.window { arrived * 2 } else { arrived }.clamp(FIRST_WINDOW, MAX_WINDOW);
        while partial.have[partial.complete_below] {
            partial.complete_below += 1;
        }
        let wanted = (partial.complete_below..partial.have.len()).filter(|&index| !partial.have[index]);
        Some(Progress::Ask(Chunk::Need {
            message,
            indexes: wanted.take(partial.window).map(|index| index as u32).collect(),
        }))
    }

    /// Frees what is kept. A transfer that still matters begins again with its next resend.
    pub fn clear(&mut self) {
        *self = Self::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interleaved_messages_from_a_thousand_senders_all_arrive() {
        let (mut sender, mut receiver) = (Chunks::default(), Chunks::default());
        let senders = || (1..=1000).filter_map(NodeId::new);
        let message = sender.keep(&[7; 2 * PIECE]);
        let pieces = sender.offer(message, senders().next().unwrap()).unwrap();
        for nth in 0..2 {
            for from in senders() {
                let progress = receiver.handle(from, pieces.iter().nth(nth).unwrap());
                assert_eq!(matches!(progress, Progress::Whole(_)), nth == 1);
            }
        }
    }

    #[test]
    fn a_piece_that_comes_twice_does_not_restart_a_finished_transfer() {
        let (mut sender, mut receiver, node) = (Chunks::default(), Chunks::default(), NodeId::new(1).unwrap());
        let message = sender.keep(&[7; 2 * PIECE]);
        let offered = sender.offer(message, node).unwrap();
        let Progress::Ask(need) = receiver.handle(node, offered.iter().nth(1).unwrap()) else { panic!() };
        assert!(matches!(receiver.handle(node, offered.iter().next().unwrap()), Progress::Whole(_)));
        let Progress::Send(again) = sender.handle(node, need) else { panic!() };
        assert!(matches!(receiver.handle(node, again.iter().next().unwrap()), Progress::Nothing));
    }

    #[test]
    fn a_large_message_crosses_a_path_that_loses_half_of_all_packets() {
        let mut rng = fastrand::Rng::with_seed(7);
        let node = NodeId::new(1).unwrap();
        let sent: Vec<u8> = (0..500_000).map(|_| rng.u8(..)).collect();
        let (mut sender, mut receiver) = (Chunks::default(), Chunks::default());
        for _resend in 0..1000 {
            let message = sender.keep(&sent);
            let mut window = sender.offer(message, node);
            while let Some(pieces) = window.take() {
                for piece in pieces.iter() {
                    assert!(crate::codec::encode(&piece).len() <= SAFE_PAYLOAD);
                    match rng.bool().then(|| receiver.handle(node, piece)) {
                        Some(Progress::Whole(got)) => return assert_eq!(got, sent),
                        Some(Progress::Ask(need)) if rng.bool() => {
                            let Progress::Send(next) = sender.handle(node, need) else { panic!() };
                            window = Some(next);
                        }
                        _ => {}
                    }
                }
            }
        }
        panic!("it never arrived");
    }
}
