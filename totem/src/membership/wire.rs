//! The messages of membership.

use std::cmp::Reverse;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::bitmap::Bitmap;
use crate::{Cut, Departure, Incarnation, Member, NodeId, Policy, RingId, RingSeq, Terms};

/// How good a ring a candidate could represent. The fields compare in this order, and the greater wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Score {
    pub passes: bool,
    /// It passes, and its members have not lately doubted its word on who is silent.
    pub credible: bool,
    pub votes: u32,
    /// By its own count it loses no packets that matter. One loss can change that, so it only breaks ties.
    pub steady: bool,
    pub members: u16,
    pub keeps_leader: bool,
    /// How many others the candidate represents already.
    pub incumbent: u16,
    pub candidate: Reverse<NodeId>,
}

/// What a node says of itself in every probe, return and reply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Standing<C> {
    pub ring: RingId,
    pub committed: RingSeq,
    pub reserved: RingSeq,
    /// Of the best candidate that it follows, which may be itself.
    pub score: Score,
    /// It is in a working quorate ring, from which no outsider may take it.
    pub anchored: bool,
    /// It needs a new ring, even one of the same members.
    pub unsettled: bool,
    pub disk_sick: bool,
    pub witness: bool,
    pub card: C,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Token {
    pub ring: RingId,
    pub round: u64,
    /// Who returned the previous token with a promise to all that it listed.
    pub listed: Bitmap,
    /// The shortest of those promises.
    pub terms: Terms,
    /// Whom the carrier has heard from lately, however late.
    pub heard: Bitmap,
    /// The same for the link of this copy, if there are several.
    pub heard_on_link: Option<Bitmap>,
    /// This copy went to the multicast group.
    pub multicast: bool,
    pub score: Score,
    /// The carrier has given up every attempt that is numbered below this.
    pub first_live_attempt: u64,
    pub cuts: Vec<Cut>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Return<C> {
    pub ring: RingId,
    pub round: u64,
    /// Set if every member that the token listed is promised.
    pub promise: Option<Terms>,
    pub hears_multicast: bool,
    /// Members that do not answer this one.
    pub unreached: Vec<NodeId>,
    pub standing: Standing<C>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ping<C> {
    /// The sender's clock, which the answer echoes.
    pub sent: u64,
    /// Asks for a promise, in the ring of `standing`.
    pub asks: bool,
    /// The sender looks for a better ring, so the receiver should find out whether it reaches the sender.
    pub seeking: bool,
    pub multicast: bool,
    pub standing: Standing<C>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pong<C> {
    pub asker: Incarnation,
    pub sent: u64,
    pub promise: Option<Terms>,
    pub standing: Standing<C>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Roster {
    Whole(Vec<Member>),
    /// That ring, less `Invite::left`, with these added: a ring change costs each member one small packet.
    Changed {
        base: RingId,
        added: Vec<Member>,
    },
    /// As in the invitation that the receiver has accepted.
    Same,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Invite {
    pub attempt: u64,
    /// The least sequence that the ring may get, to be reserved on disk.
    pub seq: RingSeq,
    pub score: Score,
    /// The proposer is in a working quorate ring.
    pub anchored: bool,
    /// The invitation lapses unless it is repeated within this time.
    pub valid_for: Duration,
    pub roster: Roster,
    /// Members of the proposer's ring that it leaves out, sorted.
    pub left: Vec<(NodeId, Departure)>,
    /// Those of them that have released their promises, for any member that missed the goodbye.
    pub stopped: Vec<Member>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stance {
    Refused,
    /// It cannot make out the roster, and needs the whole one.
    Puzzled,
    /// For its promises to run out, its disk, or its holders.
    Waiting,
    /// It waits, since it misses the proposer's tokens and reaches a member that is to be dropped.
    Doubting,
    Ready,
    Committed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(bound = "")]
pub enum Message<P: Policy> {
    Token(Token),
    Return(Return<P::Card>),
    Ping(Ping<P::Card>),
    Pong(Pong<P::Card>),
    Invite(Invite),
    Commit {
        attempt: u64,
        seq: RingSeq,
        leader: Option<NodeId>,
    },
    Reply {
        attempt: u64,
        stance: Stance,
        standing: Standing<P::Card>,
    },
    /// From any member that has installed the ring. A carrier adds its token, which would be lost if it came first.
    Install {
        ring: RingId,
        verdict: P::Verdict,
        token: Option<Token>,
    },
    Cancel {
        attempt: u64,
    },
    /// The sender is inquorate for good, and releases the promises made to it.
    Goodbye,
    Upper(P::Message),
}
