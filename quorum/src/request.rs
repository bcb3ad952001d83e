//! What local clients may ask of a node, and its answers.

use bytes::Bytes;
use minicbor::{Decode, Encode};
use totem::{Key, NodeId, codec};

use crate::{Attr, Attrs, NodeSpec, Settings};

pub const MAX_ATTR_KEY: usize = 1024;
pub const MAX_ATTR_VALUE: usize = 256 << 10;
/// The most that all attributes may take, counting each as its key, its value and `ATTR_OVERHEAD`.
pub const MAX_ATTR_TOTAL: usize = 16 << 20;
pub const ATTR_OVERHEAD: usize = 32;

/// Chosen by the caller, and handed back with the one answer that every request gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

#[derive(Clone, Debug)]
pub enum Request {
    /// Answered with `Reply::Attr`. A stale read needs no quorum.
    Get {
        key: String,
        stale: bool,
    },
    /// Answered with `Reply::Attrs`.
    List {
        stale: bool,
    },
    /// Answered with `Reply::Written`.
    Write(AttrWrite),
    /// This and all below are answered with `Reply::Done`.
    Add {
        id: NodeId,
        spec: NodeSpec,
    },
    Remove {
        id: NodeId,
    },
    SetVotes {
        id: NodeId,
        votes: u32,
    },
    SetExpectedVotes {
        votes: u32,
        force: bool,
    },
    /// `corosync-quorumtool -e`. Under a corosync.conf it needs no quorum, and is then a force that yields.
    SetExpectedVotesByTool {
        votes: u32,
    },
    /// Apply this host's file. A signal, unlike a command, removes a node only once every member's file has that edit.
    Reload {
        settings: Settings,
        dry_run: bool,
        by_signal: bool,
    },
    /// Answered once the wish is on disk. `Report::leaving` shows the progress, and `Event::Exit` the end.
    Leave,
    CancelLeave,
    /// Asked of any member; answered once another node leads.
    StepDown,
    Unblock,
    /// Gives a blank node a permit to found the cluster. Answered once the permit is in force.
    Found,
    /// Answered once every member seals with this key and refuses the old one.
    RotateKey(Key),
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct AttrWrite {
    #[n(0)]
    pub key: String,
    /// `None` deletes.
    #[cbor(n(1), with = "codec::optional_bytes")]
    pub value: Option<Bytes>,
    #[n(2)]
    pub only_if: Condition,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Condition {
    #[n(0)]
    Always,
    #[n(1)]
    Absent,
    #[n(2)]
    Value(#[cbor(n(0), with = "codec::bytes")] Bytes),
    #[n(3)]
    Revision(#[n(0)] u64),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    Attr(Option<Attr>),
    Attrs(Attrs),
    Written {
        revision: u64,
    },
    /// What changed, or would under a dry run: a line each, for people. Empty if it was so already.
    Done(Vec<String>),
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    #[n(0)]
    pub kind: RefusalKind,
    /// The cause and what to do, for people.
    #[n(1)]
    pub message: String,
}

/// Every kind but `Unknown` means that this request changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum RefusalKind {
    #[n(0)]
    NoQuorum,
    /// Quorum or time ran out while it was under way: it may yet take effect.
    #[n(1)]
    Unknown,
    /// A write's condition did not hold, or the record changed a key that a reload would change.
    #[n(2)]
    Conflict,
    /// The same change is under way already.
    #[n(3)]
    InProgress,
    #[n(4)]
    WouldLoseQuorum,
    #[n(5)]
    TooLarge,
    /// Too many requests wait; try again.
    #[n(6)]
    Busy,
    #[n(7)]
    Invalid,
}

impl RefusalKind {
    pub(crate) fn because(self, message: impl Into<String>) -> Refusal {
        Refusal { kind: self, message: message.into() }
    }
}

pub type Answer = Result<Reply, Refusal>;
