//! How far each voter's disk is known to have come. A voter that shows less was restored in place, and may have
//! forgotten more than that.

use std::collections::BTreeMap;

use minicbor::{Decode, Encode};
use totem::NodeId;

use crate::version::RecordVersion;
use crate::voter_set::VoterSet;

#[derive(Clone, Debug, Encode, Decode)]
pub struct Checkpoint {
    #[n(0)]
    version: RecordVersion,
    /// The voters that have it on disk: a bit each, in the order of their ids.
    #[cbor(n(1), with = "minicbor::bytes")]
    bits: Vec<u8>,
}

impl Checkpoint {
    pub fn new(voter_set: &VoterSet, version: RecordVersion, has_stored: impl Fn(NodeId) -> bool) -> Self {
        let mut bits = vec![0; voter_set.voters.len().div_ceil(8)];
        for (at, _) in voter_set.voters.keys().enumerate().filter(|(_, id)| has_stored(**id)) {
            bits[at / 8] |= 1 << (at % 8);
        }
        Self { version, bits }
    }

    fn voters(&self, voter_set: &VoterSet) -> impl Iterator<Item = NodeId> {
        let is_set = |at: usize| self.bits.get(at / 8).is_some_and(|byte| byte >> (at % 8) & 1 == 1);
        voter_set.voters.keys().enumerate().filter(move |(at, _)| is_set(*at)).map(|(_, id)| *id)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct HighWater {
    /// The record's version at the last checkpoint. No mark is above it, and it names this set of them.
    #[n(0)]
    highest: RecordVersion,
    #[n(1)]
    marks: BTreeMap<NodeId, RecordVersion>,
}

impl HighWater {
    pub fn highest(&self) -> RecordVersion {
        self.highest
    }

    pub fn of(&self, id: NodeId) -> RecordVersion {
        self.marks.get(&id).copied().unwrap_or_default()
    }

    pub fn raise(&mut self, voter_set: &VoterSet, checkpoint: &Checkpoint, record: RecordVersion) {
        self.highest = record;
        self.marks.retain(|id, _| voter_set.voters.contains_key(id));
        self.marks.extend(checkpoint.voters(voter_set).map(|id| (id, checkpoint.version)));
    }
}
