//! What nodes say to each other about the record. Each message may be lost, repeated or late.

use serde::{Deserialize, Serialize};
use totem::{Key, NodeId, RingId};

use crate::amendment::Amendment;
use crate::record::Stamp;
use crate::replica::CatchUp;
use crate::rules::Rules;
use crate::{AttrWrite, NodeSpec, Settings};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    AskRules,
    Rules(Rules),
    /// From a quorate node: the receiver is no longer of this cluster.
    Removed {
        cluster: u64,
        stamp: Stamp,
    },
    /// For the daemon.
    Note(Vec<u8>),
    /// Counts only between members of that ring, while the receiver has committed to no later one.
    InRing(RingId, RingMessage),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum RingMessage {
    Fetch {
        have: Stamp,
    },
    Fetched(CatchUp),
    Update {
        catch_up: CatchUp,
        committed: Option<Stamp>,
    },
    Progress(Progress),
    /// `acknowledges` is the serial of a `Progress`.
    Committed {
        stamp: Option<Stamp>,
        acknowledges: Option<u64>,
    },
    /// Would the receiver's running promises pass the next roll of these rules?
    Check {
        number: u64,
        joint: Amendment,
    },
    Submit(Batch),
    /// To a stopping member: it has nothing left to hand on.
    MayStop,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wishes {
    pub stopping: bool,
    pub leaving: bool,
}

/// A member's state, for its representative.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub serial: u64,
    pub applied: Stamp,
    pub on_disk: Stamp,
    /// The last check that it passed.
    pub checked: u64,
    pub wishes: Wishes,
    /// Its own description, while the record lacks it.
    pub introduction: Option<NodeSpec>,
    pub wants_answer: bool,
}

/// Requests from one node's clients. A node has one batch under way at a time.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Batch {
    pub number: u64,
    pub work: Work,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Work {
    /// With none, it is a barrier.
    Writes(Vec<AttrWrite>),
    Edit(Edit),
    RotateKey(Key),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Edit {
    Add { id: NodeId, spec: NodeSpec },
    Remove { id: NodeId },
    Votes { id: NodeId, votes: u32 },
    ExpectedVotes(u32),
    Reload { base: Box<Settings>, file: Box<Settings>, by_signal: bool },
}
