//! The messages of membership.

use std::cmp::Reverse;
use std::time::Duration;

use minicbor::{Decode, Encode};

use crate::bitmap::Bitmap;
use crate::{Cut, Departure, Incarnation, Member, NodeId, Policy, RingId, RingSeq, Terms, codec};

/// How good a ring a candidate could represent. The fields compare in this order, and the greater wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct Score {
    #[n(0)]
    pub passes: bool,
    #[n(1)]
    pub votes: u32,
    /// It reaches every member, or is not the lossy one. One loss can change that, so it only breaks ties.
    #[n(2)]
    pub healthy: bool,
    #[n(3)]
    pub members: u16,
    #[n(4)]
    pub keeps_leader: bool,
    /// No member is clearly nearer to most of the ring.
    #[n(7)]
    pub near: bool,
    /// How many others the candidate represents already.
    #[n(5)]
    pub incumbent: u16,
    #[cbor(n(6), with = "codec::reversed")]
    pub candidate: Reverse<NodeId>,
}

impl Score {
    pub fn lowest(me: NodeId) -> Self {
        let candidate = Reverse(me);
        Self {
            passes: false,
            votes: 0,
            healthy: false,
            members: 0,
            keeps_leader: false,
            near: false,
            incumbent: 0,
            candidate,
        }
    }
}

/// What a node says of itself in every probe, return and reply.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct PeerStatus<C> {
    #[n(0)]
    pub ring: RingId,
    #[n(1)]
    pub committed: RingSeq,
    #[n(2)]
    pub reserved: RingSeq,
    /// Of the best candidate that it follows, which may be itself.
    #[n(3)]
    pub score: Score,
    /// It is in a working quorate ring, from which no outsider may take it.
    #[n(4)]
    pub in_quorate_ring: bool,
    /// It needs a new ring, even one of the same members.
    #[n(5)]
    pub needs_new_ring: bool,
    #[n(6)]
    pub disk_sick: bool,
    #[n(7)]
    pub witness: bool,
    #[n(8)]
    pub voter_state: C,
    /// Nodes that do not answer it.
    #[cbor(n(9), skip_if = "codec::is_default")]
    pub unreached: Vec<NodeId>,
    /// The least round trip within which it reaches a majority of its ring.
    #[n(10)]
    pub distance_ms: Option<u16>,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Token {
    #[n(0)]
    pub ring: RingId,
    #[n(1)]
    pub round: u64,
    /// Who returned the previous token with a promise to all that it listed.
    #[n(2)]
    pub listed: Bitmap,
    /// The shortest of those promises.
    #[n(3)]
    pub terms: Terms,
    /// Whom the token sender has heard from lately, however late.
    #[n(4)]
    pub heard: Bitmap,
    /// The same for the link of this copy, if there are several.
    #[n(5)]
    pub heard_on_link: Option<Bitmap>,
    /// This copy went to the multicast group.
    #[n(6)]
    pub multicast: bool,
    #[n(7)]
    pub score: Score,
    /// The token sender has given up every attempt that is numbered below this.
    #[n(8)]
    pub first_live_attempt: u64,
    #[n(9)]
    pub cuts: Vec<Cut>,
    #[cbor(n(10), skip_if = "codec::is_default")]
    pub sick_disks: Bitmap,
    /// A member that is to take over, since it is clearly nearer to most of the ring.
    #[n(11)]
    pub successor: Option<NodeId>,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Return<C> {
    #[n(0)]
    pub ring: RingId,
    #[n(1)]
    pub round: u64,
    /// Set if every member that the token listed is promised.
    #[n(2)]
    pub promise: Option<Terms>,
    #[n(3)]
    pub hears_multicast: bool,
    #[n(5)]
    pub status: PeerStatus<C>,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Ping<C> {
    /// The sender's clock, which the answer echoes.
    #[n(0)]
    pub sent: u64,
    /// Asks for a promise, in the ring of `status`.
    #[n(1)]
    pub asks: bool,
    /// The sender looks for a better ring, so the receiver should find out whether it reaches the sender.
    #[n(2)]
    pub seeking: bool,
    #[n(3)]
    pub multicast: bool,
    #[n(4)]
    pub status: PeerStatus<C>,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Pong<C> {
    #[n(0)]
    pub asker: Incarnation,
    #[n(1)]
    pub sent: u64,
    #[n(2)]
    pub promise: Option<Terms>,
    #[n(3)]
    pub status: PeerStatus<C>,
}

#[derive(Clone, Debug, Encode, Decode)]
pub enum Roster {
    #[n(0)]
    Whole(#[n(0)] Vec<Member>),
    /// That ring, less `Invite::left`, with these added: a ring change costs each member one small packet.
    #[n(1)]
    Changed {
        #[n(0)]
        base: RingId,
        #[n(1)]
        added: Vec<Member>,
    },
    /// As in the invitation that the receiver has accepted.
    #[n(2)]
    Same,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Invite {
    #[n(0)]
    pub attempt: u64,
    /// The least sequence that the ring may get, to be reserved on disk.
    #[n(1)]
    pub seq: RingSeq,
    #[n(2)]
    pub score: Score,
    /// The proposer is in a working quorate ring.
    #[n(3)]
    pub in_quorate_ring: bool,
    /// The invitation lapses unless it is repeated within this time.
    #[n(4)]
    pub valid_for: Duration,
    #[n(5)]
    pub roster: Roster,
    /// Members of the proposer's ring that it leaves out, sorted.
    #[n(6)]
    pub left: Vec<(NodeId, Departure)>,
    /// Those of them that have released their promises, for any member that missed the goodbye.
    #[n(7)]
    pub stopped: Vec<Member>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Stance {
    #[n(0)]
    Refused,
    /// It cannot make out the roster, and needs the whole one.
    #[n(1)]
    NeedsFullRoster,
    /// For its promises to run out, its disk, or its holders.
    #[n(2)]
    Waiting,
    #[n(3)]
    Ready,
    #[n(4)]
    Committed,
    /// It knows another daemon under this joiner's id.
    #[n(5)]
    Disputes(#[n(0)] NodeId),
}

impl Stance {
    pub fn declines(self) -> bool {
        matches!(self, Self::Refused | Self::NeedsFullRoster | Self::Disputes(_))
    }
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Reply<C> {
    #[n(0)]
    pub attempt: u64,
    #[n(1)]
    pub stance: Stance,
    #[n(2)]
    pub status: PeerStatus<C>,
}

#[derive(Clone, Debug, Encode, Decode)]
pub enum Message<P: Policy> {
    #[n(0)]
    Token(#[n(0)] Token),
    // The bound replaces the one that the derive would put on `P` itself.
    #[n(1)]
    Return(#[cbor(n(0), with = "codec::strict", bound = "P: Policy")] Return<P::VoterState>),
    #[n(2)]
    Ping(#[cbor(n(0), with = "codec::strict")] Ping<P::VoterState>),
    #[n(3)]
    Pong(#[cbor(n(0), with = "codec::strict")] Pong<P::VoterState>),
    #[n(4)]
    Invite(#[n(0)] Invite),
    #[n(5)]
    Commit {
        #[n(0)]
        attempt: u64,
        #[n(1)]
        seq: RingSeq,
        #[n(2)]
        leader: Option<NodeId>,
    },
    #[n(6)]
    Reply(#[cbor(n(0), with = "codec::strict")] Reply<P::VoterState>),
    /// From any member that has installed the ring. A token sender adds its token, which would be lost if it came first.
    #[n(7)]
    Install {
        #[n(0)]
        ring: RingId,
        #[cbor(n(1), with = "codec::strict")]
        verdict: P::Verdict,
        #[n(2)]
        token: Option<Token>,
    },
    #[n(8)]
    Cancel {
        #[n(0)]
        attempt: u64,
    },
    /// The sender is inquorate for good, and releases the promises made to it.
    #[n(9)]
    Goodbye,
    #[n(10)]
    Upper(#[cbor(n(0), with = "codec::strict")] P::Message),
}

impl<P: Policy> Message<P> {
    pub fn status(&self) -> Option<&PeerStatus<P::VoterState>> {
        match self {
            Self::Return(Return { status, .. }) | Self::Reply(Reply { status, .. }) => Some(status),
            Self::Ping(Ping { status, .. }) | Self::Pong(Pong { status, .. }) => Some(status),
            _ => None,
        }
    }
}
