//! The representative's part: it writes the log, taking from the members' streams in turn, no faster than the members
//! take it up.

use super::LOG_LIMIT;
use super::log::{Log, RUN_HEAD};
use super::record::{HELLO_LEN, Hello};
use crate::stream::{PeerStream, PeerStreams, StreamBuffer};
use crate::timing::Timing;
use crate::{BootTime, NodeId};

/// How many bytes each node with something to send gets in a turn.
const QUANTUM: u64 = 16 << 10;
/// How far a member may fall behind before the ring waits for it. One that is failing may fall behind by
/// `LOG_LIMIT`.
const LAG_LIMIT: u64 = 256 << 10;

pub struct Sequencer {
    /// The hellos of the peers before `turn`, until the plan is written.
    hellos: Option<Vec<(NodeId, Hello)>>,
    waiting_since: BootTime,
    /// A peer's position; one past the last is this node's own stream.
    turn: usize,
    spent: u64,
}

impl Sequencer {
    pub fn new(now: BootTime) -> Self {
        Self { hellos: Some(Vec::new()), waiting_since: now, turn: 0, spent: 0 }
    }

    /// Extends the log by at most one batch. False if it could not.
    pub fn admit(
        &mut self,
        now: BootTime,
        streams: &mut PeerStreams,
        own: (NodeId, &mut StreamBuffer),
        log: &mut Log,
    ) -> bool {
        let (before, count) = (log.buffer.end(), streams.peers.len() + 1);
        let (me, own) = own;
        if let Some(hellos) = &mut self.hellos {
            while self.turn < count {
                let (node, stream) = stream_at(&mut streams.peers, self.turn, me, own);
                let Some(hello) = stream.array(0).as_ref().map(Hello::read) else { return false };
                stream.trim(HELLO_LEN as u64);
                hellos.extend(hello.entered.map(|_| (node, hello)));
                self.turn += 1;
            }
            log.write_plan(hellos);
            (self.hellos, self.turn) = (None, 0);
            return true;
        }
        let room =
            streams.peers.iter().map(|peer| room(now, peer, before, streams.limits.timing)).fold(LOG_LIMIT, u64::min);
        let mut empty_turns = 0;
        while empty_turns < count
            && let Some(room @ 1..) = (before + room).checked_sub(log.buffer.end() + RUN_HEAD as u64)
        {
            let (node, stream) = stream_at(&mut streams.peers, self.turn, me, own);
            let len = stream.len().min(QUANTUM - self.spent).min(room);
            if len > 0 {
                log.write_run(node, stream, len);
            }
            let drained = stream.len() == 0;
            if len > 0 && node != me {
                // A sender waits for its own message; nobody else knows of it yet.
                streams.prefer(self.turn);
            }
            empty_turns = if len > 0 { 0 } else { empty_turns + 1 };
            self.spent += len;
            if drained || self.spent == QUANTUM {
                (self.turn, self.spent) = ((self.turn + 1) % count, 0);
            }
        }
        log.buffer.end() > before
    }

    /// Since when a hello has been missing.
    pub fn waiting_since(&self) -> Option<BootTime> {
        self.hellos.as_ref().map(|_| self.waiting_since)
    }

    /// Since when this member has held the ring up.
    pub fn idle_since(&self, peer: &mut PeerStream) -> Option<BootTime> {
        match self.waiting_since() {
            Some(since) => (peer.inbound.arrived().end() < HELLO_LEN as u64).then_some(since),
            None => peer.outbound.idle_since(),
        }
    }

    pub fn excuse(&mut self, now: BootTime) {
        self.waiting_since = now;
    }
}

fn stream_at<'a>(
    peers: &'a mut [PeerStream],
    turn: usize,
    me: NodeId,
    own: &'a mut StreamBuffer,
) -> (NodeId, &'a mut StreamBuffer) {
    peers.get_mut(turn).map_or((me, own), |peer| (peer.node, peer.inbound.arrived()))
}

/// How many bytes this member lets the log grow by. Waiting for those that are in step keeps them so, and then one
/// sealing serves them all.
fn room(now: BootTime, peer: &PeerStream, end: u64, timing: Timing) -> u64 {
    let room = match end - peer.outbound.sent() {
        _ if peer.outbound.is_failing(now, timing) => LAG_LIMIT,
        0 => peer.quota(now),
        lag => LAG_LIMIT.saturating_sub(lag),
    };
    room.min(LOG_LIMIT.saturating_sub(end - peer.outbound.acked()))
}
