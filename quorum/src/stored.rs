//! What a node keeps on disk, as a list of entries: a snapshot, then what changed since.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use totem::{NodeId, RingSeq, Terms};

use crate::Settings;
use crate::record::{Record, Step};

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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Local {
    /// This node has counted as a voter in no ring above this.
    pub reserved: RingSeq,
    /// No promise that may still be running is longer than this.
    pub horizon: Option<Terms>,
    pub leaving: bool,
    pub removed: bool,
    pub join_only: bool,
}

/// The encoding is positional: any change to it, or to a type in it, needs a new journal format version.
#[derive(Serialize, Deserialize)]
pub(crate) enum Entry<'a> {
    Snapshot {
        owner: Option<(NodeId, Cow<'a, str>)>,
        local: Local,
        base: Option<Cow<'a, Settings>>,
        record: Option<Cow<'a, Record>>,
    },
    Changes {
        local: Local,
        base: Option<Cow<'a, Settings>>,
        steps: Vec<Arc<Step>>,
    },
}

impl Entry<'_> {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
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
}

impl Stored {
    pub fn from_entries<'a>(entries: impl IntoIterator<Item = &'a [u8]>) -> Result<Self, StoredError> {
        let mut stored = None;
        for (number, bytes) in entries.into_iter().enumerate() {
            stored = Some(Self::with_entry(stored, bytes).ok_or(StoredError(number))?);
        }
        stored.ok_or(StoredError(0))
    }

    fn with_entry(before: Option<Self>, bytes: &[u8]) -> Option<Self> {
        let (entry, []) = postcard::take_from_bytes(bytes).ok()? else { return None };
        match entry {
            Entry::Snapshot { owner, local, base, record } => Some(Self {
                owner: owner.map(|(id, cluster)| (id, cluster.into_owned())),
                local,
                base: base.map(Cow::into_owned),
                record: record.map(Cow::into_owned),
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
