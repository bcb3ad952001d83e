//! What a node says of itself to those who may judge a ring with it, and the verdict that comes back.

use minicbor::{Decode, Encode};
use totem::{NodeId, codec};

use crate::Obstacle;
use crate::amendment::Amendment;
use crate::record::Stamp;
use crate::tally::Bar;

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Card {
    /// 0 without a record.
    #[n(0)]
    pub cluster: u64,
    #[n(1)]
    pub founded: bool,
    #[n(2)]
    pub stamp: Stamp,
    /// The fingerprint of its record's rules, or else of its file's.
    #[n(3)]
    pub rules: u64,
    /// The mark of the last use of force that its record knows.
    #[n(4)]
    pub fork: u64,
    #[n(5)]
    pub votes: u32,
    /// Set until its record is founded.
    #[n(6)]
    pub file: Option<FileTerms>,
    /// It has just started, and may have forgotten promises.
    #[n(7)]
    pub forgetful: bool,
    /// It has been quorate since it started, or was told not to wait for all.
    #[n(8)]
    pub unblocked: bool,
    #[n(9)]
    pub stopping: bool,
    /// The term and leader of the last quorate ring that it was in.
    #[n(10)]
    pub leader: Option<(u64, NodeId)>,
    /// A leader that is to step down.
    #[n(11)]
    pub deposes: Option<NodeId>,
    /// Nodes that came back with less than they had reported as on disk, and what that was.
    #[n(12)]
    pub rolled_back: Vec<(NodeId, Stamp)>,
}

/// What a host's own file demands of a founding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct FileTerms {
    #[n(0)]
    pub join_only: bool,
    #[n(1)]
    pub bar: Bar,
    /// Under `wait_for_all`, the votes of all.
    #[n(2)]
    pub all: Option<u32>,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Verdict {
    /// `None` if the ring passes.
    #[cbor(n(0), with = "codec::strict")]
    pub obstacle: Option<Obstacle>,
    /// Who holds the newest record.
    #[n(1)]
    pub source: NodeId,
    #[n(2)]
    pub stamp: Stamp,
    /// Members whose cards changed after they were ready, so that they do not belong. The next ring drops them.
    #[n(3)]
    pub refused: Vec<NodeId>,
    /// The rules of a ring that passes. They are whole except in a packet.
    #[cbor(n(4), with = "codec::strict")]
    pub rules: Option<Amendment>,
    /// In a ring that fails: the members without a usable record.
    #[n(5)]
    pub stateless: Vec<NodeId>,
    /// The members' votes by their own account.
    #[n(6)]
    pub claimed_votes: u32,
}
