//! The version of a record.

use minicbor::{Decode, Encode};
use totem::{NodeId, Ring, RingId, RingSeq, codec};

/// Orders records: the fields compare in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct RecordVersion {
    /// How often force was used.
    #[n(0)]
    pub epoch: u32,
    #[n(1)]
    pub ring: RingSeq,
    #[n(2)]
    pub index: u64,
    /// Tells apart the two sides of a `two_node` split, whose rings may share a sequence.
    #[n(3)]
    pub by: Option<NodeId>,
    /// A hash of the ring's members. A representative that was restored may use a sequence for a second time.
    #[cbor(n(4), skip_if = "codec::is_default")]
    pub members: u32,
}

impl RecordVersion {
    pub fn next_in(self, ring: &Ring) -> Self {
        let index = self.index.saturating_add(1);
        if self.is_of(ring.id) {
            return Self { index, ..self };
        }
        let members = crc32fast::hash(&codec::encode(&ring.members));
        Self { epoch: self.epoch, ring: ring.id.seq, index, by: Some(ring.id.representative), members }
    }

    pub fn is_of(self, ring: RingId) -> bool {
        (self.ring, self.by) == (ring.seq, Some(ring.representative))
    }

    pub fn shares_ring_with(self, other: Self) -> bool {
        Self { index: other.index, ..self } == other
    }
}
