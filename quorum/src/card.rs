//! What a node says of itself to those who may judge a ring with it, and the verdict that comes back.

use serde::{Deserialize, Serialize};
use totem::NodeId;

use crate::Obstacle;
use crate::amendment::Amendment;
use crate::record::Stamp;
use crate::tally::Bar;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Card {
    /// 0 without a record.
    #[serde(with = "postcard::fixint::le")]
    pub cluster: u64,
    pub founded: bool,
    pub stamp: Stamp,
    /// The fingerprint of its record's rules, or else of its file's.
    #[serde(with = "postcard::fixint::le")]
    pub rules: u64,
    /// The mark of the last use of force that its record knows.
    pub fork: u64,
    pub votes: u32,
    /// Set until its record is founded.
    pub file: Option<FileTerms>,
    /// It has just started, and may have forgotten promises.
    pub forgetful: bool,
    /// It has been quorate since it started, or was told not to wait for all.
    pub unblocked: bool,
    pub stopping: bool,
    /// The term and leader of the last quorate ring that it was in.
    pub leader: Option<(u64, NodeId)>,
    /// A leader that is to step down.
    pub deposes: Option<NodeId>,
    /// Nodes that came back with less than they had reported as on disk, and what that was.
    pub rolled_back: Vec<(NodeId, Stamp)>,
}

/// What a host's own file demands of a founding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileTerms {
    pub join_only: bool,
    pub bar: Bar,
    /// Under `wait_for_all`, the votes of all.
    pub all: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verdict {
    /// `None` if the ring passes.
    pub obstacle: Option<Obstacle>,
    /// Who holds the newest record.
    pub source: NodeId,
    pub stamp: Stamp,
    /// Members whose cards changed after they were ready, so that they do not belong. The next ring drops them.
    pub refused: Vec<NodeId>,
    /// The rules of a ring that passes. They are whole except in a packet.
    pub rules: Option<Amendment>,
    /// In a ring that fails: the members without a usable record.
    pub stateless: Vec<NodeId>,
    /// The members' votes by their own account.
    pub claimed_votes: u32,
}
