//! What nodes say to each other about the record. Each message may be lost, repeated or late.

use minicbor::{Decode, Encode};
use totem::{Key, NodeId, RingId, codec};

use crate::amendment::Amendment;
use crate::disk::DiskId;
use crate::high_water::HighWater;
use crate::host_file::Support;
use crate::merge::EditId;
use crate::replica::CatchUp;
use crate::rules::Rules;
use crate::version::RecordVersion;
use crate::{AttrWrite, NodeSpec, Settings};

#[derive(Clone, Debug, Encode, Decode)]
pub enum Message {
    #[n(0)]
    AskRules,
    #[n(1)]
    Rules(#[n(0)] Rules, #[n(1)] HighWater),
    /// From a quorate node: the receiver is no longer of this cluster.
    #[n(2)]
    Removed {
        #[n(0)]
        cluster: u64,
        #[n(1)]
        version: RecordVersion,
    },
    /// For the daemon.
    #[n(3)]
    Note(#[cbor(n(0), with = "minicbor::bytes")] Vec<u8>),
    /// Counts only between members of that ring, while the receiver has committed to no later one.
    #[n(4)]
    InRing(#[n(0)] RingId, #[n(1)] RingMessage),
}

#[derive(Clone, Debug, Encode, Decode)]
pub enum RingMessage {
    #[n(0)]
    Fetch {
        #[n(0)]
        have: RecordVersion,
    },
    #[n(1)]
    Fetched(#[n(0)] CatchUp),
    #[n(2)]
    Update {
        #[n(0)]
        catch_up: CatchUp,
        #[n(1)]
        committed: Option<RecordVersion>,
    },
    #[n(3)]
    Progress(#[n(0)] Progress),
    /// `acknowledges` is the serial of a `Progress`.
    #[n(4)]
    Committed {
        #[n(0)]
        version: Option<RecordVersion>,
        #[n(1)]
        acknowledges: Option<u64>,
    },
    /// Would the receiver's running promises pass the next voter set of these rules?
    #[n(5)]
    Check {
        #[n(0)]
        number: u64,
        #[n(1)]
        joint: Amendment,
    },
    #[n(6)]
    Submit(#[n(0)] Batch),
    /// To a stopping member: it has nothing left to hand on.
    #[n(7)]
    MayStop,
    /// To the leader, by way of the representative.
    #[n(8)]
    StepDown {
        #[n(0)]
        asker: NodeId,
    },
    /// The answer, by the same way, for as long as the leader's holders are still stopping.
    #[n(9)]
    HoldersAwaited {
        #[n(0)]
        asker: NodeId,
    },
    /// To the representative, before a read: what is committed?
    #[n(10)]
    Barrier {
        #[n(0)]
        number: u64,
    },
    #[n(11)]
    BarrierPassed {
        #[n(0)]
        number: u64,
        #[n(1)]
        committed: RecordVersion,
    },
    /// To a stopping member: its hand-over waits for a member that is catching up.
    #[n(12)]
    HandoverDelayed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Wishes {
    #[n(0)]
    pub stopping: bool,
    #[n(1)]
    pub leaving: bool,
}

/// A member's state, for its representative.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Progress {
    #[n(0)]
    pub serial: u64,
    #[n(1)]
    pub applied: RecordVersion,
    #[n(2)]
    pub on_disk: RecordVersion,
    /// The last check that it passed.
    #[n(3)]
    pub checked: u64,
    #[n(4)]
    pub wishes: Wishes,
    /// Its own description, while the record lacks it.
    #[cbor(n(5), with = "codec::strict")]
    pub introduction: Option<NodeSpec>,
    #[n(6)]
    pub wants_answer: bool,
    #[n(7)]
    pub disk: DiskId,
    #[n(8)]
    pub feature_level: u32,
    /// How its file differs from the record.
    #[cbor(n(9), skip_if = "codec::is_default")]
    pub edits: Vec<(EditId, Support)>,
    /// It is a witness with a copy of a corosync.conf, which no tool keeps up to date, so it has no say in edits.
    #[cbor(n(10), skip_if = "codec::is_default")]
    pub abstains: bool,
}

/// Requests from one node's clients. A node has one batch of writes under way at a time, and one change.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Batch {
    #[n(0)]
    pub number: u64,
    #[n(1)]
    pub work: Work,
}

#[derive(Clone, Debug, Encode, Decode)]
pub enum Work {
    #[n(0)]
    Writes(#[n(0)] Vec<AttrWrite>),
    #[n(1)]
    Edit(#[n(0)] Edit),
    #[n(2)]
    RotateKey(#[n(0)] Key),
}

impl Work {
    /// Whether it concerns voters, options or keys, and so needs every member.
    pub fn is_change(&self) -> bool {
        !matches!(self, Self::Writes(_))
    }
}

#[derive(Clone, Debug, Encode, Decode)]
pub enum Edit {
    #[n(0)]
    Add {
        #[n(0)]
        id: NodeId,
        #[n(1)]
        spec: NodeSpec,
    },
    #[n(1)]
    Remove {
        #[n(0)]
        id: NodeId,
    },
    #[n(2)]
    Votes {
        #[n(0)]
        id: NodeId,
        #[n(1)]
        votes: u32,
    },
    #[n(3)]
    ExpectedVotes(#[n(0)] u32),
    #[n(4)]
    Reload {
        #[n(0)]
        base: Box<Settings>,
        #[n(1)]
        file: Box<Settings>,
    },
}
