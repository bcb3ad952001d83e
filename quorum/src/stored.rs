//! What a node keeps on disk, as a list of entries: a snapshot, then what changed since.

use std::borrow::Cow;

use minicbor::{Decode, Encode};
use totem::{NodeId, RingSeq, Terms, codec};

use crate::disk::DiskId;
use crate::journal::Contents;
use crate::record::{LogEntry, Record};
use crate::rules::FIRST_FEATURE_LEVEL;
use crate::{Attrs, Permit, Settings, format1};

/// One entry to make durable. The node has one under way at a time, and gathers later changes into the next.
#[derive(Clone, Debug)]
pub struct Write {
    pub kind: WriteKind,
    pub entry: Vec<u8>,
}

/// Each does more to keep the old entries than those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WriteKind {
    /// Add the entry after the others. Never the first write of a run, nor the one after a failure.
    Append,
    /// Atomically replace all entries with this one.
    Replace,
    /// As `Replace`, after setting a copy of the old entries aside: a forced record is about to supersede them.
    ReplaceKeepingCopy,
    /// The same, but the old entries hold committed changes that the new one lacks.
    ReplaceDiverged,
}

#[derive(Debug, thiserror::Error)]
pub enum StoredError {
    #[error("entry {0} cannot be read")]
    Entry(usize),
    #[error("its cluster uses feature level {used}, and this quorumd has level {supported}")]
    NewerFeatures { used: u32, supported: u32 },
}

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
    pub was_reset: bool,
    #[cbor(n(5), skip_if = "codec::is_default")]
    pub disk: DiskId,
    #[cbor(n(6), skip_if = "codec::is_default")]
    pub permit: Permit,
    #[cbor(n(7), skip_if = "codec::is_default")]
    pub base_inherited: bool,
    /// The fingerprint of the last `cluster_uuid` that this host ran with.
    #[n(8)]
    pub cluster_uuid: Option<u64>,
}

/// Unknown fields are skipped, and so lost at the next write. One that must not be lost needs a feature level.
#[derive(Encode, Decode)]
#[expect(clippy::large_enum_variant, reason = "one at a time exists, while it is read or written")]
pub(crate) enum JournalEntry<'a> {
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
        entries: Vec<Cow<'a, LogEntry>>,
    },
}

impl JournalEntry<'_> {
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
    /// The file is not the one that the last run wrote.
    pub(crate) copied: bool,
    /// It was read from format 1.
    pub(crate) migrated: bool,
}

impl Stored {
    /// `place` is that of the file as it is found now.
    pub fn from_journal(contents: &Contents<'_>, place: u64) -> Result<Self, StoredError> {
        if contents.format == format1::FORMAT {
            return Self::from_format1(&contents.entries);
        }
        let mut stored = Self::from_entries(contents.entries.iter().copied())?;
        if contents.place != Some(place) {
            // The original may have gone on, or may still run. Under a new id, the copy has none of its votes.
            (stored.copied, stored.local.disk, stored.local.permit) = (true, DiskId::NONE, Permit::None);
        }
        Ok(stored)
    }

    /// Refuses the state of a cluster that uses features above the `supported` level.
    pub fn within_feature_level(self, supported: u32) -> Result<Self, StoredError> {
        match self.record.as_ref().map(|record| record.rules.feature_level) {
            Some(used) if used > supported => Err(StoredError::NewerFeatures { used, supported }),
            _ => Ok(self),
        }
    }

    fn from_format1(entries: &[&[u8]]) -> Result<Self, StoredError> {
        let convert = |(number, entry): (usize, &&[u8])| format1::convert(entry).ok_or(StoredError::Entry(number));
        let converted: Vec<Vec<u8>> = entries.iter().enumerate().map(convert).collect::<Result<_, _>>()?;
        let mut stored = Self::from_entries(converted.iter().map(Vec::as_slice))?;
        if let Some(record) = &mut stored.record {
            (stored.local.disk, stored.migrated) = (DiskId::MIGRATED, true);
            record.rules = record.rules.edited(|rules| {
                rules.feature_level = FIRST_FEATURE_LEVEL;
                for voter_set in rules.voter_sets_mut() {
                    voter_set.disks = voter_set.voters.keys().map(|id| (*id, DiskId::MIGRATED)).collect();
                }
            });
        }
        Ok(stored)
    }

    /// From entries of the current format.
    pub fn from_entries<'a>(entries: impl IntoIterator<Item = &'a [u8]>) -> Result<Self, StoredError> {
        let mut stored = None;
        for (number, bytes) in entries.into_iter().enumerate() {
            stored = Some(Self::with_entry(stored, bytes).ok_or(StoredError::Entry(number))?);
        }
        stored.ok_or(StoredError::Entry(0))
    }

    fn with_entry(before: Option<Self>, bytes: &[u8]) -> Option<Self> {
        match codec::decode(bytes).ok()? {
            JournalEntry::Snapshot { owner, local, base, record } => Some(Self {
                owner: owner.map(|(id, cluster)| (id, cluster.into_owned())),
                local,
                base: base.map(Cow::into_owned),
                record: record.map(Cow::into_owned),
                copied: false,
                migrated: false,
            }),
            JournalEntry::Changes { local, base, entries } => {
                let mut stored = before?;
                stored.local = local;
                stored.base = base.map(Cow::into_owned).or(stored.base);
                for entry in entries {
                    stored.record.as_mut().filter(|record| record.version == entry.base)?.apply(&entry);
                }
                Some(stored)
            }
        }
    }

    /// The one entry that `quorumctl reset` leaves: no record, and no part in a founding without a permit.
    pub fn reset_entry() -> Vec<u8> {
        let local = Local { was_reset: true, ..Local::default() };
        JournalEntry::Snapshot { owner: None, local, base: None, record: None }.encode()
    }

    /// The one entry that is left of a state that was set aside for another cluster's, or another node's.
    pub fn blank_entry() -> Vec<u8> {
        JournalEntry::Snapshot { owner: None, local: Local::default(), base: None, record: None }.encode()
    }

    pub fn cluster_uuid(&self) -> Option<u64> {
        self.local.cluster_uuid
    }

    /// The node that wrote it, and the name of its cluster. Neither may differ from the config's.
    pub fn owner(&self) -> Option<(NodeId, &str)> {
        self.owner.as_ref().map(|(id, cluster)| (*id, cluster.as_str()))
    }

    /// The one entry that `quorumctl found` leaves: this state, with a permit. `None` if it is not blank.
    pub fn permit_entry(&self, permit: Permit) -> Option<Vec<u8>> {
        let entry = JournalEntry::Snapshot {
            owner: self.owner().map(|(id, cluster)| (id, cluster.into())),
            local: Local { permit, ..self.local },
            base: self.base.as_ref().map(Cow::Borrowed),
            record: self.record.as_ref().map(Cow::Borrowed),
        };
        (!self.is_founded() && !self.is_removed()).then(|| entry.encode())
    }

    pub fn has_permit(&self) -> bool {
        self.local.permit != Permit::None
    }

    /// Whether `quorumctl reset` has left it, and no founded record has come since.
    pub fn was_reset(&self) -> bool {
        self.local.was_reset
    }

    pub fn attrs(&self) -> Option<&Attrs> {
        self.record.as_ref().map(|record| &record.attrs)
    }

    /// The uses of force, the ring and the version of its record. Later ones compare greater.
    pub fn version(&self) -> (u32, RingSeq, u64) {
        let version = self.record.as_ref().map(|record| record.version).unwrap_or_default();
        (version.epoch, version.ring, version.index)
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
