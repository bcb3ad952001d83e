//! What totem tells its caller about packets and peers.

use std::net::SocketAddr;
use std::time::Duration;

use minicbor::{Decode, Encode};

use crate::{BootTime, NodeId};

/// Datagrams to send. The caller keeps one of these and has it refilled.
#[derive(Clone, Debug, Default)]
pub struct Transmit {
    /// Which of this node's links to send from.
    pub link: u8,
    /// Each of these gets all of `bytes`. One may be the multicast group.
    pub to: Vec<SocketAddr>,
    pub bytes: Vec<u8>,
    /// If set, `bytes` is several datagrams of this size; the last may be shorter.
    pub segment_size: Option<usize>,
}

/// How far a long message has come, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    pub done: u64,
    pub total: u64,
    pub began: BootTime,
}

/// Why a packet was ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rejection {
    /// Not a quorumd packet, or one that was damaged or forged.
    Rubbish,
    WrongVersion,
    WrongCluster,
    WrongKey,
    Replayed,
    /// From a second live daemon with the id of a known one.
    DuplicateId,
    /// For another node, whose address its sender takes this one to be.
    Misaddressed,
}

impl Rejection {
    pub const ALL: [Self; 7] = [
        Self::Rubbish,
        Self::WrongVersion,
        Self::WrongCluster,
        Self::WrongKey,
        Self::Replayed,
        Self::DuplicateId,
        Self::Misaddressed,
    ];
}

/// Why a node left this node's ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Departure {
    /// It said that it was stopping.
    #[n(0)]
    Stopped,
    /// Nothing came from it for a whole timeout.
    #[n(1)]
    Silent,
    /// It runs, but the representative does not reach it well in both directions.
    #[n(2)]
    Unreachable,
    /// Another run of its daemon took its place.
    #[n(3)]
    Restarted,
    /// It answered, but held up a ring change or message delivery for a whole timeout.
    #[n(4)]
    Stuck,
    /// It is no longer one of the cluster's nodes.
    #[n(5)]
    Removed,
}

#[derive(Clone, Debug, PartialEq)]
pub struct LinkReport {
    pub link: u8,
    pub address: Option<SocketAddr>,
    /// Whether it answers in both directions; `None` before the first probe.
    pub up: Option<bool>,
    pub round_trip: Option<Duration>,
    /// The share of recent probes that went unanswered, from 0 to 1.
    pub loss: f32,
    /// The largest datagram that is known to pass.
    pub packet_size: usize,
    pub last_heard: Option<BootTime>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub packets_sent: u64,
    pub packets_received: u64,
    /// Indexed by `Rejection as usize`.
    pub rejected: [u64; Rejection::ALL.len()],
    pub rings: u64,
    pub longest_stall: Duration,
}

/// Two members of one ring, of which the first gets no answers from the second.
pub type Cut = (NodeId, NodeId);

/// Ignored packets of one cause: the last of them, and how many there were since the previous report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rejected {
    pub cause: Rejection,
    pub from: SocketAddr,
    pub claimed_id: Option<NodeId>,
    pub count: u64,
}

/// What this node knows of a node that is not in its ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sighting {
    /// It answers, but does not reach this member of a ring that must be a full mesh.
    CutFrom(NodeId),
    NeverHeard,
    NoAddress,
    Stopped {
        at: BootTime,
    },
    Silent {
        since: BootTime,
    },
    OneWay,
    Lossy,
    BackingOff {
        until: BootTime,
    },
    Rejected(Rejection),
    Reached {
        representative: NodeId,
        quorate: bool,
    },
}
