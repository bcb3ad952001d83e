//! What a node keeps on disk, as a list of entries: a snapshot, then what changed since.

use std::borrow::Cow;

use minicbor::{Decode, Encode};
use totem::{NodeId, RingSeq, Terms, codec};

use crate::journal::Contents;
use crate::record::{Record, Step};
use crate::{Settings, format1};

/// One entry to make durable. The node has one under way at a time, and gathers later changes into the next.
#[derive(Clone, Debug)]
pub struct Write {
    pub kind: WriteKind,
    pub entry: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteKind {
    /// Add the entry after the others. Never the first write of a run, nor the one after a failure.
    Append,
    /// Atomically replace all entries with this one.
    Replace,
    /// As `Replace`, after setting a copy of the old entries aside: a forced record is about to supersede them.
    ReplaceKeepingCopy,
}

#[derive(Debug, thiserror::Error)]
#[error("entry {0} cannot be read")]
pub struct StoredError(usize);

/// The state that is this host's own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub(crate) struct Local {
    /// This node has counted as a voter in no ring above this.
    #[n(0)]
    pub reserved: RingSeq,
    /// No promise that may still be running is longer than this.
    #[n(1)]
    pub horizon: Option<Terms>,
    #[n(2)]
    pub leaving: bool,
    #[n(3)]
    pub removed: bool,
    #[n(4)]
    pub join_only: bool,
}

/// Unknown fields are skipped, and so lost at the next write. One that must not be lost needs a new journal format.
#[derive(Encode, Decode)]
pub(crate) enum Entry<'a> {
    #[n(0)]
    Snapshot {
        #[n(0)]
        owner: Option<(NodeId, Cow<'a, str>)>,
        #[n(1)]
        local: Local,
        #[cbor(n(2), with = "codec::strict")]
        base: Option<Cow<'a, Settings>>,
        #[cbor(n(3), with = "codec::strict")]
        record: Option<Cow<'a, Record>>,
    },
    #[n(1)]
    Changes {
        #[n(0)]
        local: Local,
        #[cbor(n(1), with = "codec::strict")]
        base: Option<Cow<'a, Settings>>,
        #[n(2)]
        steps: Vec<Cow<'a, Step>>,
    },
}

impl Entry<'_> {
    pub fn encode(&self) -> Vec<u8> {
        codec::encode(self)
    }
}

/// The state that a node starts from. The default is a first start.
#[derive(Clone, Debug, Default)]
pub struct Stored {
    owner: Option<(NodeId, String)>,
    pub(crate) local: Local,
    /// This host's file as it was last applied.
    pub(crate) base: Option<Settings>,
    pub(crate) record: Option<Record>,
    migrated: bool,
}

impl Stored {
    pub fn from_journal(contents: &Contents<'_>) -> Result<Self, StoredError> {
        let entries = contents.entries.iter().copied();
        if contents.format != format1::FORMAT {
            return Self::from_entries(entries);
        }
        let converted = entries.enumerate().map(|(number, entry)| format1::convert(entry).ok_or(StoredError(number)));
        let converted: Vec<Vec<u8>> = converted.collect::<Result<_, _>>()?;
        Ok(Self { migrated: true, ..Self::from_entries(converted.iter().map(Vec::as_slice))? })
    }

    /// From entries of the current format.
    pub fn from_entries<'a>(entries: impl IntoIterator<Item = &'a [u8]>) -> Result<Self, StoredError> {
        let mut stored = None;
        for (number, bytes) in entries.into_iter().enumerate() {
            stored = Some(Self::with_entry(stored, bytes).ok_or(StoredError(number))?);
        }
        stored.ok_or(StoredError(0))
    }

    fn with_entry(before: Option<Self>, bytes: &[u8]) -> Option<Self> {
        match codec::decode(bytes).ok()? {
            Entry::Snapshot { owner, local, base, record } => Some(Self {
                owner: owner.map(|(id, cluster)| (id, cluster.into_owned())),
                local,
                base: base.map(Cow::into_owned),
                record: record.map(Cow::into_owned),
                migrated: false,
            }),
            Entry::Changes { local, base, steps } => {
                let mut stored = before?;
                stored.local = local;
                stored.base = base.map(Cow::into_owned).or(stored.base);
                for step in steps {
                    stored.record.as_mut().filter(|record| record.stamp == step.base)?.apply(&step);
                }
                Some(stored)
            }
        }
    }

    /// The one entry that `quorumctl reset` leaves: no record, and never to found a cluster.
    pub fn reset_entry() -> Vec<u8> {
        let local = Local { join_only: true, ..Local::default() };
        Entry::Snapshot { owner: None, local, base: None, record: None }.encode()
    }

    /// The node that wrote it, and the name of its cluster. Neither may differ from the config's.
    pub fn owner(&self) -> Option<(NodeId, &str)> {
        self.owner.as_ref().map(|(id, cluster)| (*id, cluster.as_str()))
    }

    /// Whether it was read from a file of format 1.
    pub fn is_migrated(&self) -> bool {
        self.migrated
    }

    /// Whether it holds the record of a founded cluster.
    pub fn is_founded(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.rules.founded)
    }

    /// How long a lease of the last run, with its grace, may still last.
    pub fn horizon(&self) -> Option<std::time::Duration> {
        self.local.horizon.map(Terms::binds_for)
    }

    /// Whether this node has left its cluster, or was removed from it.
    pub fn is_removed(&self) -> bool {
        self.local.removed
    }
}
