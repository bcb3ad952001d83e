//! How far each voter's disk is known to have come. A voter that shows less was restored in place, and may have
//! forgotten more than that.

use std::collections::BTreeMap;

use minicbor::{Decode, Encode};
use totem::NodeId;

use crate::roll::Roll;
use crate::stamp::Stamp;

#[derive(Clone, Debug, Encode, Decode)]
pub struct Checkpoint {
    #[n(0)]
    stamp: Stamp,
    /// The voters that have it on disk: a bit each, in the order of their ids.
    #[cbor(n(1), with = "minicbor::bytes")]
    bits: Vec<u8>,
}

impl Checkpoint {
    pub fn new(roll: &Roll, stamp: Stamp, has_stored: impl Fn(NodeId) -> bool) -> Self {
        let mut bits = vec![0; roll.voters.len().div_ceil(8)];
        for (at, _) in roll.voters.keys().enumerate().filter(|(_, id)| has_stored(**id)) {
            bits[at / 8] |= 1 << (at % 8);
        }
        Self { stamp, bits }
    }

    fn voters(&self, roll: &Roll) -> impl Iterator<Item = NodeId> {
        let is_set = |at: usize| self.bits.get(at / 8).is_some_and(|byte| byte >> (at % 8) & 1 == 1);
        roll.voters.keys().enumerate().filter(move |(at, _)| is_set(*at)).map(|(_, id)| *id)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct HighWater {
    /// The record's stamp at the last checkpoint. No mark is above it, and it names this set of them.
    #[n(0)]
    highest: Stamp,
    #[n(1)]
    marks: BTreeMap<NodeId, Stamp>,
}

impl HighWater {
    pub fn highest(&self) -> Stamp {
        self.highest
    }

    pub fn of(&self, id: NodeId) -> Stamp {
        self.marks.get(&id).copied().unwrap_or_default()
    }

    pub fn raise(&mut self, roll: &Roll, checkpoint: &Checkpoint, record: Stamp) {
        self.highest = record;
        self.marks.retain(|id, _| roll.voters.contains_key(id));
        self.marks.extend(checkpoint.voters(roll).map(|id| (id, checkpoint.stamp)));
    }
}
