//! Names for nodes, their runs and their rings.

use std::fmt;
use std::num::{NonZeroU32, ParseIntError};
use std::str::FromStr;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

/// The most nodes that a cluster may have.
pub const MAX_NODES: usize = 2048;
/// The most links, and so addresses, that a node may have.
pub const MAX_LINKS: usize = 8;

/// A node's identity. Addresses may change; this does not.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode, Serialize, Deserialize)]
#[cbor(transparent)]
pub struct NodeId(#[n(0)] NonZeroU32);

impl NodeId {
    pub fn new(id: u32) -> Option<Self> {
        NonZeroU32::new(id).map(Self)
    }

    pub fn get(self) -> u32 {
        self.0.get()
    }
}

impl FromStr for NodeId {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// One run of one daemon: a random number drawn at its start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode, Serialize, Deserialize)]
#[cbor(transparent)]
pub struct Incarnation(#[n(0)] pub u64);

/// Orders rings: a ring's is above every one that its members committed to before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
#[cbor(transparent)]
pub struct RingSeq(#[n(0)] pub u64);

impl RingSeq {
    pub fn after(self, rings: u64) -> Self {
        Self(self.0.saturating_add(rings))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
pub struct RingId {
    #[n(0)]
    pub seq: RingSeq,
    #[n(1)]
    pub representative: NodeId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode, Serialize, Deserialize)]
pub struct Member {
    #[n(0)]
    pub id: NodeId,
    #[n(1)]
    pub incarnation: Incarnation,
    #[n(2)]
    pub witness: bool,
}

/// A set of nodes that its representative reaches in both directions. Members need not reach each other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ring {
    pub id: RingId,
    /// Sorted by id.
    pub members: Vec<Member>,
    /// Named in every ring; it leads only while the ring is quorate.
    pub leader: Option<NodeId>,
}

impl Ring {
    pub fn position(&self, id: NodeId) -> Option<usize> {
        self.members.binary_search_by_key(&id, |member| member.id).ok()
    }

    pub fn member(&self, id: NodeId) -> Option<&Member> {
        self.position(id).map(|position| &self.members[position])
    }

    pub fn contains(&self, id: NodeId) -> bool {
        self.position(id).is_some()
    }

    pub fn ids(&self) -> impl Iterator<Item = NodeId> + Clone + '_ {
        self.members.iter().map(|member| member.id)
    }
}
