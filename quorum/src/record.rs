//! The cluster's one piece of durable, replicated state, and the entries that change it.

use std::collections::BTreeMap;

use bytes::Bytes;
use minicbor::{Decode, Encode};
use totem::{Incarnation, Member, NodeId, codec};

use crate::high_water::{Checkpoint, HighWater};
use crate::keys::Keys;
use crate::lineage::{Lineage, Point};
use crate::rules::Rules;
use crate::version::RecordVersion;
use crate::{ATTR_OVERHEAD, AttrChange, Attrs, Refusal};

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Outcome {
    #[n(0)]
    Written {
        #[n(0)]
        revision: u64,
    },
    #[n(1)]
    Done(#[n(0)] Vec<String>),
    #[n(2)]
    Refused(#[n(0)] Refusal),
}

/// What became of a node's last batch of writes, or its last change. It is in the record so that a batch takes effect
/// once, however many rings it is submitted to.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Receipt {
    #[n(0)]
    pub incarnation: Incarnation,
    #[n(1)]
    pub batch: u64,
    #[n(2)]
    pub outcomes: Vec<Outcome>,
    /// It is for a change of voters, options or keys.
    #[cbor(n(3), skip_if = "codec::is_default")]
    pub of_change: bool,
}

#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct LogEntry {
    #[n(0)]
    pub base: RecordVersion,
    #[n(1)]
    pub version: RecordVersion,
    #[cbor(n(2), with = "codec::strict")]
    pub rules: Option<Rules>,
    #[cbor(n(3), with = "codec::strict")]
    pub keys: Option<Keys>,
    /// Each takes the next revision. `None` deletes.
    #[cbor(n(4), with = "writes")]
    pub writes: Vec<(String, Option<Bytes>)>,
    #[n(5)]
    pub receipts: Vec<(NodeId, Receipt)>,
    #[n(6)]
    pub checkpoint: Option<Checkpoint>,
}

/// The encoding of `LogEntry::writes`.
mod writes {
    use bytes::Bytes;
    use minicbor::bytes::ByteSlice;
    use minicbor::decode::Error;
    use minicbor::encode::{ArrayIter, Write};
    use minicbor::{Decoder, Encoder};
    use totem::codec::Encoded;

    type KeyAndValue = (String, Option<Bytes>);

    pub fn encode<C, W: Write>(writes: &[KeyAndValue], encoder: &mut Encoder<W>, _: &mut C) -> Encoded<W> {
        let writes = writes.iter().map(|(key, value)| (key, value.as_deref().map(<&ByteSlice>::from)));
        encoder.encode(ArrayIter::new(writes))?.ok()
    }

    pub fn decode<C>(decoder: &mut Decoder<'_>, _: &mut C) -> Result<Vec<KeyAndValue>, Error> {
        let writes = decoder.array_iter::<(String, Option<&ByteSlice>)>()?;
        writes.map(|write| write.map(|(key, value)| (key, value.map(|value| Bytes::copy_from_slice(value))))).collect()
    }
}

impl LogEntry {
    /// Roughly its encoded size.
    pub fn weight(&self) -> usize {
        let writes = self.writes.iter().map(|(key, value)| attr_size(key, value.as_ref().map_or(0, Bytes::len)));
        let voters = self.rules.iter().flat_map(|rules| rules.voter_sets()).map(|voter_set| voter_set.voters.len());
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

#[derive(Clone, Debug, Encode, Decode)]
pub struct Record<R = Rules> {
    #[n(0)]
    pub version: RecordVersion,
    #[n(1)]
    pub rules: R,
    #[n(2)]
    pub keys: Keys,
    #[n(3)]
    pub attrs: Attrs,
    #[n(4)]
    pub attr_bytes: usize,
    #[n(5)]
    pub revision: u64,
    #[n(6)]
    write_receipts: BTreeMap<NodeId, Receipt>,
    #[cbor(n(7), skip_if = "codec::is_default")]
    pub lineage: Lineage,
    #[cbor(n(8), skip_if = "codec::is_default")]
    pub high_water: HighWater,
    #[cbor(n(9), skip_if = "codec::is_default")]
    change_receipts: BTreeMap<NodeId, Receipt>,
}

impl<R> Record<R> {
    pub fn with_rules<S>(self, rules: S) -> Record<S> {
        let Self {
            version,
            rules: _,
            keys,
            attrs,
            attr_bytes,
            revision,
            write_receipts,
            lineage,
            high_water,
            change_receipts,
        } = self;
        Record {
            version,
            rules,
            keys,
            attrs,
            attr_bytes,
            revision,
            write_receipts,
            lineage,
            high_water,
            change_receipts,
        }
    }
}

impl Record {
    pub fn new(version: RecordVersion, rules: Rules) -> Self {
        let (keys, attrs, write_receipts, lineage, high_water, change_receipts) = Default::default();
        Self {
            version,
            rules,
            keys,
            attrs,
            attr_bytes: 0,
            revision: 0,
            write_receipts,
            lineage,
            high_water,
            change_receipts,
        }
    }

    pub fn point(&self) -> Point {
        (self.version, self.revision)
    }

    /// The ring of the last write to the attributes, and its revision.
    pub fn last_write(&self) -> Point {
        if self.revision == 0 { Point::default() } else { self.lineage.last_write(self.point()) }
    }

    pub fn receipt(&self, member: Member, of_change: bool) -> Option<&Receipt> {
        let receipts = if of_change { &self.change_receipts } else { &self.write_receipts };
        receipts.get(&member.id).filter(|receipt| receipt.incarnation == member.incarnation)
    }

    pub fn apply(&mut self, entry: &LogEntry) -> Vec<AttrChange> {
        self.lineage.advance(self.point(), entry.version);
        if let Some(checkpoint) = &entry.checkpoint {
            self.high_water.raise(&self.rules.voter_set, checkpoint, self.version);
        }
        // A force takes its members as they are.
        if entry.version.epoch > self.version.epoch {
            self.high_water = HighWater::default();
        }
        self.version = entry.version;
        if let Some(rules) = &entry.rules {
            self.rules = rules.clone();
            self.write_receipts.retain(|id, _| rules.admits(*id, 0));
            self.change_receipts.retain(|id, _| rules.admits(*id, 0));
        }
        if let Some(keys) = &entry.keys {
            self.keys = keys.clone();
        }
        for (id, receipt) in &entry.receipts {
            let receipts = if receipt.of_change { &mut self.change_receipts } else { &mut self.write_receipts };
            receipts.insert(*id, receipt.clone());
        }
        entry.writes.iter().map(|(key, value)| self.write(key, value.as_deref())).collect()
    }

    fn write(&mut self, key: &str, value: Option<&[u8]>) -> AttrChange {
        self.revision = self.revision.saturating_add(1);
        let size = |value: Option<&[u8]>| value.map_or(0, |value| attr_size(key, value.len()));
        let change = AttrChange::new(key, value, self.revision);
        let freed = self.attrs.apply(change.clone()).map_or(0, |old| size(old.value()));
        self.attr_bytes = self.attr_bytes.saturating_add(size(value)).saturating_sub(freed);
        change
    }
}
