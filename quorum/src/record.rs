//! The cluster's one piece of durable, replicated state, and the steps that change it.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use totem::{Incarnation, NodeId, RingId, RingSeq};

use crate::keys::Keys;
use crate::rules::Rules;
use crate::{ATTR_OVERHEAD, Attr, Refusal};

/// Orders records: the fields compare in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stamp {
    /// How often force was used.
    pub epoch: u32,
    pub ring: RingSeq,
    pub version: u64,
    /// Tells apart the two sides of a `two_node` split, whose rings may share a sequence.
    pub by: Option<NodeId>,
}

impl Stamp {
    pub fn next_in(self, ring: RingId) -> Self {
        Self { ring: ring.seq, version: self.version.saturating_add(1), by: Some(ring.representative), ..self }
    }

    pub fn is_of(self, ring: RingId) -> bool {
        (self.ring, self.by) == (ring.seq, Some(ring.representative))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Written { revision: u64 },
    Done(Vec<String>),
    Refused(Refusal),
}

/// What became of a node's last batch of requests. It is in the record so that a batch takes effect once, however
/// many rings it is submitted to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    pub incarnation: Incarnation,
    pub batch: u64,
    pub outcomes: Vec<Outcome>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Step {
    pub base: Stamp,
    pub stamp: Stamp,
    pub rules: Option<Rules>,
    pub keys: Option<Keys>,
    /// Each takes the next revision. `None` deletes.
    pub writes: Vec<(String, Option<Bytes>)>,
    pub receipts: Vec<(NodeId, Receipt)>,
}

impl Step {
    /// Roughly its encoded size.
    pub fn weight(&self) -> usize {
        let writes = self.writes.iter().map(|(key, value)| attr_size(key, value.as_ref().map_or(0, Bytes::len)));
        let voters = self.rules.iter().flat_map(|rules| rules.rolls()).map(|roll| roll.voters.len());
        let outcomes = self.receipts.iter().flat_map(|(_, receipt)| &receipt.outcomes).map(|outcome| match outcome {
            Outcome::Written { .. } => 8,
            Outcome::Done(lines) => lines.iter().map(String::len).sum(),
            Outcome::Refused(refusal) => 8 + refusal.message.len(),
        });
        128 + writes.sum::<usize>() + 48 * voters.sum::<usize>() + outcomes.sum::<usize>()
    }
}

pub fn attr_size(key: &str, value_length: usize) -> usize {
    key.len() + value_length + ATTR_OVERHEAD
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record<R = Rules> {
    pub stamp: Stamp,
    pub rules: R,
    pub keys: Keys,
    /// Shared, so that a listing costs the protocol thread nothing.
    pub attrs: Arc<BTreeMap<String, Attr>>,
    pub attr_bytes: usize,
    pub revision: u64,
    pub receipts: BTreeMap<NodeId, Receipt>,
}

impl<R> Record<R> {
    pub fn with_rules<S>(self, rules: S) -> Record<S> {
        let Self { stamp, rules: _, keys, attrs, attr_bytes, revision, receipts } = self;
        Record { stamp, rules, keys, attrs, attr_bytes, revision, receipts }
    }
}

impl Record {
    pub fn new(stamp: Stamp, rules: Rules) -> Self {
        let (keys, attrs, receipts) = Default::default();
        Self { stamp, rules, keys, attrs, attr_bytes: 0, revision: 0, receipts }
    }

    pub fn apply(&mut self, step: &Step) {
        self.stamp = step.stamp;
        if let Some(rules) = &step.rules {
            self.rules = rules.clone();
            self.receipts.retain(|id, _| rules.admits(*id, 0));
        }
        if let Some(keys) = &step.keys {
            self.keys = keys.clone();
        }
        for (key, value) in &step.writes {
            self.revision = self.revision.saturating_add(1);
            let old = match value {
                Some(value) => {
                    self.attr_bytes = self.attr_bytes.saturating_add(attr_size(key, value.len()));
                    Arc::make_mut(&mut self.attrs)
                        .insert(key.clone(), Attr { value: value.clone(), revision: self.revision })
                }
                None => Arc::make_mut(&mut self.attrs).remove(key),
            };
            self.attr_bytes = self.attr_bytes.saturating_sub(old.map_or(0, |old| attr_size(key, old.value.len())));
        }
        self.receipts.extend(step.receipts.iter().cloned());
    }
}
