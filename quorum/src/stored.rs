//! What a node keeps on disk, as a list of entries: a snapshot, then what changed since.

use totem::NodeId;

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

/// The state that a node starts from. The default is a first start.
#[derive(Clone, Debug, Default)]
pub struct Stored {}

impl Stored {
    pub fn from_entries<'a>(_entries: impl IntoIterator<Item = &'a [u8]>) -> Result<Self, StoredError> {
        Err(StoredError(0))
    }

    /// The one entry that `quorumctl reset` leaves: no record, and never to found a cluster.
    pub fn reset_entry() -> Vec<u8> {
        Vec::new()
    }

    /// The node that wrote it, and the name of its cluster. Neither may differ from the config's.
    pub fn owner(&self) -> Option<(NodeId, &str)> {
        None
    }

    /// Whether it holds the record of a founded cluster.
    pub fn is_founded(&self) -> bool {
        false
    }

    /// Whether this node has left its cluster, or was removed from it.
    pub fn is_removed(&self) -> bool {
        false
    }
}
