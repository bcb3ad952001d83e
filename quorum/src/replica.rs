//! This node's copy of the record: its recent entries, and how much of it is known to be committed.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use minicbor::{Decode, Encode};
use totem::codec;

use crate::amendment::Amendment;
use crate::record::{LogEntry, Record};
use crate::rules::Rules;
use crate::version::RecordVersion;
use crate::{AttrChange, Event};

/// The bytes and the entries that the log keeps: enough to catch up a node that restarted without the whole record.
const USUAL_LOG: (usize, usize) = (1 << 20, 2048);
/// The same while a member that lags still needs them.
const LONGEST_LOG: (usize, usize) = (16 << 20, 65_536);

/// What brings one copy level with another.
#[derive(Clone, Debug, Encode, Decode)]
pub enum CatchUp {
    #[n(0)]
    Entries(#[n(0)] Vec<SentEntry>),
    #[n(1)]
    Whole(#[n(0)] Box<Record<Amendment>>),
}

/// A log entry, with any new rules taken out, and given as an amendment of those before it.
#[derive(Clone, Debug, Encode, Decode)]
pub struct SentEntry {
    #[cbor(n(0), with = "codec::shared")]
    entry: Arc<LogEntry>,
    #[cbor(n(1), with = "codec::strict")]
    rules: Option<Amendment>,
}

impl SentEntry {
    fn new(entry: &Arc<LogEntry>, before: &Rules) -> Self {
        let Some(rules) = &entry.rules else { return Self { entry: entry.clone(), rules: None } };
        let entry = Arc::new(LogEntry { rules: None, ..LogEntry::clone(entry) });
        Self { entry, rules: Some(Amendment::new(Some(before), rules)) }
    }

    /// `None` if it does not follow on these rules.
    pub fn restore(mut self, before: &Rules) -> Option<Arc<LogEntry>> {
        if let Some(amendment) = self.rules {
            Arc::make_mut(&mut self.entry).rules = Some(amendment.apply([before])?);
        }
        Some(self.entry)
    }
}

impl CatchUp {
    /// Where it leads; `None` if nowhere.
    pub fn version(&self) -> Option<RecordVersion> {
        match self {
            Self::Entries(entries) => entries.last().map(|sent| sent.entry.version),
            Self::Whole(record) => Some(record.version),
        }
    }
}

#[derive(Default)]
pub struct Replica {
    record: Option<Record>,
    /// Each entry with the rules before it.
    log: VecDeque<(Arc<LogEntry>, Rules)>,
    log_bytes: usize,
    /// Some member needs the entries that follow on this version.
    needed_from: Option<RecordVersion>,
    /// The last version of this copy that was known to be committed.
    committed: Option<RecordVersion>,
    /// Attribute changes since then.
    uncommitted: Vec<AttrChange>,
    /// The copy came whole, from disk or a peer, so any of it may be uncommitted.
    wholly_in_doubt: bool,
}

impl Replica {
    pub fn new(record: Option<Record>) -> Self {
        Self { record, wholly_in_doubt: true, ..Self::default() }
    }

    pub fn record(&self) -> Option<&Record> {
        self.record.as_ref()
    }

    pub fn version(&self) -> RecordVersion {
        self.record.as_ref().map(|record| record.version).unwrap_or_default()
    }

    pub fn committed(&self) -> Option<RecordVersion> {
        self.committed
    }

    /// How many forces this copy knows to be committed.
    pub fn committed_epoch(&self) -> u32 {
        let proven = self.record().and_then(|record| record.lineage.committed());
        self.committed.max(proven).map_or(0, |version| version.epoch)
    }

    pub fn is_committed(&self) -> bool {
        self.committed == Some(self.version())
    }

    /// Whether this key, or with `None` any key, may hold a value that is not committed.
    pub fn is_in_doubt(&self, key: Option<&str>) -> bool {
        self.wholly_in_doubt || self.uncommitted.iter().any(|change| key.is_none_or(|key| key == change.key()))
    }

    pub fn keep_log_from(&mut self, version: Option<RecordVersion>) {
        self.needed_from = version;
    }

    /// False, with nothing changed, if the entry does not follow on this copy.
    pub fn apply(&mut self, entry: &Arc<LogEntry>) -> bool {
        let Some(record) = self.record.as_mut().filter(|record| record.version == entry.base) else { return false };
        self.log_bytes += entry.weight();
        self.log.push_back((entry.clone(), record.rules.clone()));
        self.uncommitted.extend(record.apply(entry));
        while self.log.len() > 1 {
            let is_needed = self.needed_from.is_some_and(|version| self.log[0].0.base >= version);
            let (bytes, entries) = if is_needed { LONGEST_LOG } else { USUAL_LOG };
            if self.log_bytes <= bytes && self.log.len() <= entries {
                break;
            }
            self.log_bytes -= self.log.pop_front().map_or(0, |(oldest, _)| oldest.weight());
        }
        true
    }

    /// The news for operators, if this copy has committed entries that the new record lacks.
    pub fn divergence_from(&self, new: &Record) -> Option<Event> {
        let own = self.record.as_ref().filter(|own| own.rules.founded)?;
        // A founding that was interrupted makes its first entry again.
        let committed = self.committed.max(own.lineage.committed()).filter(|version| version.index > 1)?;
        if new.lineage.includes(new.point(), committed) {
            return None;
        }
        let revision = own.lineage.shared_revision(own.point(), &new.lineage, new.point());
        Some(Event::Diverged { lost_attrs: own.attrs.iter().filter(|it| it.revision() > revision).count(), revision })
    }

    pub fn replace(&mut self, new: Record) {
        let old = self.record.take().map(|record| record.attrs).unwrap_or_default();
        let doubted: BTreeSet<&str> = self.uncommitted.iter().map(AttrChange::key).collect();
        let set = new.attrs.iter().filter(|it| old.last_change(it.key()) != Some(*it) || doubted.contains(it.key()));
        let known = old.iter().map(AttrChange::key).filter(|key| !doubted.contains(key)).chain(doubted.iter().copied());
        let deleted = known.filter(|key| new.attrs.last_change(key).is_none());
        let mut uncommitted = Vec::from_iter(set.cloned());
        uncommitted.extend(deleted.map(|key| AttrChange::new(key, None, new.revision)));
        uncommitted.sort_unstable_by(|a, b| a.revision().cmp(&b.revision()).then_with(|| a.key().cmp(b.key())));
        *self = Self { uncommitted, ..Self::new(Some(new)) };
    }

    /// The copy as it stands is committed. Returns the changes that this makes final.
    pub fn commit(&mut self) -> Vec<AttrChange> {
        (self.committed, self.wholly_in_doubt) = (Some(self.version()), false);
        std::mem::take(&mut self.uncommitted)
    }

    /// For a copy with that version, on a node that is known to hold the rules `held`.
    pub fn catch_up(&self, from: RecordVersion, held: Option<&Rules>) -> Option<CatchUp> {
        let record = self.record.as_ref()?;
        Some(match self.log.iter().rposition(|(entry, _)| entry.base == from) {
            Some(first) => {
                CatchUp::Entries(self.log.range(first..).map(|(entry, before)| SentEntry::new(entry, before)).collect())
            }
            None if from == record.version => CatchUp::Entries(Vec::new()),
            None => CatchUp::Whole(Box::new(record.clone().with_rules(Amendment::new(held, &record.rules)))),
        })
    }
}
