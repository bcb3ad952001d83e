//! The part of the record by which rings are judged.

use std::ops::Deref;
use std::sync::Arc;

use minicbor::{Decode, Decoder, Encode, Encoder, decode, encode};
use totem::{MAX_NODES, NodeId, Ring, RingSeq, codec};

use crate::voter_set::VoterSet;

/// What every release that speaks this protocol understands.
pub const FIRST_FEATURE_LEVEL: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct RulesData {
    /// Drawn at the founding; 0 in a file's seed.
    #[n(0)]
    pub cluster: u64,
    /// Set once founders with quorum have the record on disk.
    #[n(1)]
    pub founded: bool,
    #[n(2)]
    pub voter_set: VoterSet,
    /// During a change: the voter set that will replace `voter_set`.
    #[cbor(n(3), with = "codec::strict")]
    pub next: Option<VoterSet>,
    /// Removed nodes that may still be in a ring, and so hold a lease or be needed to finish their removal.
    #[n(4)]
    pub departing: Vec<NodeId>,
    /// The most recently removed, so that they can be told.
    #[n(5)]
    pub removed: Vec<NodeId>,
    /// A random mark for each use of force, oldest first.
    #[n(6)]
    pub forced: Vec<u64>,
    /// The feature level that every voter has reached. What came with a higher one is not used yet.
    #[cbor(n(7), skip_if = "codec::is_default")]
    pub feature_level: u32,
}

/// Shared, and named by a fingerprint so that peers can tell whether they hold the same.
#[derive(Clone, Debug)]
pub struct Rules {
    data: Arc<RulesData>,
    pub fingerprint: u64,
}

impl From<Arc<RulesData>> for Rules {
    fn from(data: Arc<RulesData>) -> Self {
        Self { fingerprint: totem::fingerprint(&codec::encode(&*data)), data }
    }
}

impl<C> Encode<C> for Rules {
    fn encode<W: encode::Write>(&self, encoder: &mut Encoder<W>, context: &mut C) -> codec::Encoded<W> {
        self.data.encode(encoder, context)
    }
}

impl<'b, C> Decode<'b, C> for Rules {
    fn decode(decoder: &mut Decoder<'b>, context: &mut C) -> Result<Self, decode::Error> {
        Ok(Arc::new(RulesData::decode(decoder, context)?).into())
    }
}

impl Deref for Rules {
    type Target = RulesData;

    fn deref(&self) -> &RulesData {
        &self.data
    }
}

impl Rules {
    pub fn seed(voter_set: VoterSet) -> Self {
        let (departing, removed, forced) = Default::default();
        let (cluster, founded, next, feature_level) = (0, false, None, FIRST_FEATURE_LEVEL);
        Arc::new(RulesData { cluster, founded, voter_set, next, departing, removed, forced, feature_level }).into()
    }

    pub fn edited(&self, edit: impl FnOnce(&mut RulesData)) -> Self {
        let mut data = RulesData::clone(self);
        edit(&mut data);
        Arc::new(data).into()
    }
}

impl RulesData {
    pub fn voter_sets(&self) -> impl Iterator<Item = &VoterSet> + Clone {
        [&self.voter_set].into_iter().chain(&self.next)
    }

    pub fn voter_sets_mut(&mut self) -> impl Iterator<Item = &mut VoterSet> {
        [&mut self.voter_set].into_iter().chain(&mut self.next)
    }

    /// It rises with each ring and through each use of force, and a JSON number holds it exactly.
    pub fn term(&self, ring: RingSeq) -> u64 {
        (self.forced.len() as u64).min((1 << 21) - 1) << 32 | ring.0.min(u32::MAX.into())
    }

    /// Every node that may hold a lease under these rules. Some come more than once.
    pub fn named(&self) -> impl Iterator<Item = NodeId> + '_ {
        self.voter_sets().flat_map(|voter_set| voter_set.voters.keys()).chain(&self.departing).copied()
    }

    /// Whether that node may report quorum: every later record that might judge a ring knows of it.
    pub fn counts_on(&self, id: NodeId) -> bool {
        self.voter_set.voters.contains_key(&id) || self.departing.contains(&id)
    }

    pub fn admits(&self, id: NodeId, votes: u32) -> bool {
        self.counts_on(id)
            || self.next.as_ref().is_some_and(|next| next.voters.contains_key(&id))
            || (!self.removed.contains(&id) && self.voter_set.has_seat_for(votes))
    }

    /// The second entry of a change.
    pub fn finish_change(&mut self, ring: &Ring) {
        let Some(next) = self.next.take() else { return };
        let gone: Vec<NodeId> =
            self.voter_set.voters.keys().copied().filter(|id| !next.voters.contains_key(id)).collect();
        self.removed.retain(|id| !next.voters.contains_key(id));
        self.departing.retain(|id| !next.voters.contains_key(id));
        self.departing.extend(gone.iter().filter(|id| ring.contains(**id)));
        self.removed.extend(gone);
        // The highest is never forgotten, so that `add` stays above every id that was ever used.
        let (mut excess, highest) = (self.removed.len().saturating_sub(MAX_NODES), self.removed.iter().copied().max());
        self.removed.retain(|id| Some(*id) == highest || excess.checked_sub(1).map(|rest| excess = rest).is_none());
        self.voter_set = next;
    }
}
