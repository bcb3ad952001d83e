//! This node's copy of the record: its recent steps, and how much of it is known to be committed.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use minicbor::{Decode, Encode};
use totem::codec;

use crate::amendment::Amendment;
use crate::record::{Record, Step};
use crate::rules::Rules;
use crate::stamp::Stamp;
use crate::{Attr, Event};

/// Enough to catch up a slow witness, or a node that restarted, without the whole record.
const LOG_BYTES: usize = 2 << 20;
const LOG_STEPS: usize = 2048;

/// What brings one copy level with another.
#[derive(Clone, Debug, Encode, Decode)]
pub enum CatchUp {
    #[n(0)]
    Steps(#[n(0)] Vec<SentStep>),
    #[n(1)]
    Whole(#[n(0)] Box<Record<Amendment>>),
}

/// A step, with any new rules taken out, and given as an amendment of those before it.
#[derive(Clone, Debug, Encode, Decode)]
pub struct SentStep {
    #[cbor(n(0), with = "codec::shared")]
    step: Arc<Step>,
    #[cbor(n(1), with = "codec::strict")]
    rules: Option<Amendment>,
}

impl SentStep {
    fn new(step: &Arc<Step>, before: &Rules) -> Self {
        let Some(rules) = &step.rules else { return Self { step: step.clone(), rules: None } };
        let step = Arc::new(Step { rules: None, ..Step::clone(step) });
        Self { step, rules: Some(Amendment::new(Some(before), rules)) }
    }

    /// `None` if it does not follow on these rules.
    pub fn restore(mut self, before: &Rules) -> Option<Arc<Step>> {
        if let Some(amendment) = self.rules {
            Arc::make_mut(&mut self.step).rules = Some(amendment.apply([before])?);
        }
        Some(self.step)
    }
}

impl CatchUp {
    /// Where it leads; `None` if nowhere.
    pub fn stamp(&self) -> Option<Stamp> {
        match self {
            Self::Steps(steps) => steps.last().map(|sent| sent.step.stamp),
            Self::Whole(record) => Some(record.stamp),
        }
    }
}

#[derive(Default)]
pub struct Replica {
    record: Option<Record>,
    /// Each step with the rules before it.
    log: VecDeque<(Arc<Step>, Rules)>,
    log_bytes: usize,
    /// The last stamp of this copy that was known to be committed.
    committed: Option<Stamp>,
    /// Attribute changes since then, with their revisions.
    uncommitted: Vec<(String, Option<Attr>, u64)>,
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

    pub fn stamp(&self) -> Stamp {
        self.record.as_ref().map(|record| record.stamp).unwrap_or_default()
    }

    pub fn committed(&self) -> Option<Stamp> {
        self.committed
    }

    pub fn is_committed(&self) -> bool {
        self.committed == Some(self.stamp())
    }

    /// Whether this key, or with `None` any key, may hold a value that is not committed.
    pub fn is_in_doubt(&self, key: Option<&str>) -> bool {
        self.wholly_in_doubt || self.uncommitted.iter().any(|(changed, ..)| key.is_none_or(|key| key == changed))
    }

    /// False, with nothing changed, if the step does not follow on this copy.
    pub fn apply(&mut self, step: &Arc<Step>) -> bool {
        let Some(record) = self.record.as_mut().filter(|record| record.stamp == step.base) else { return false };
        for ((key, value), nth) in step.writes.iter().zip(1..) {
            let revision = record.revision.saturating_add(nth);
            self.uncommitted.push((key.clone(), value.clone().map(|value| Attr { value, revision }), revision));
        }
        self.log_bytes += step.weight();
        self.log.push_back((step.clone(), record.rules.clone()));
        record.apply(step);
        while self.log.len() > 1 && (self.log_bytes > LOG_BYTES || self.log.len() > LOG_STEPS) {
            self.log_bytes -= self.log.pop_front().map_or(0, |(oldest, _)| oldest.weight());
        }
        true
    }

    /// The news for operators, if this copy has committed steps that the new record lacks.
    pub fn divergence_from(&self, new: &Record) -> Option<Event> {
        let own = self.record.as_ref().filter(|own| own.rules.founded)?;
        // A founding that was interrupted makes its first step again.
        let committed = self.committed.max(own.lineage.committed()).filter(|stamp| stamp.version > 1)?;
        if new.lineage.includes(new.point(), committed) {
            return None;
        }
        let revision = own.lineage.shared_revision(own.point(), &new.lineage, new.point());
        Some(Event::Diverged { lost_attrs: own.attrs.values().filter(|it| it.revision > revision).count(), revision })
    }

    pub fn replace(&mut self, new: Record) {
        let old = self.record.take().map(|record| record.attrs).unwrap_or_default();
        let differing = old.keys().chain(new.attrs.keys()).filter(|key| old.get(*key) != new.attrs.get(*key));
        let keys: BTreeSet<&String> = differing.chain(self.uncommitted.iter().map(|(key, ..)| key)).collect();
        let change = |key: &String| {
            let attr = new.attrs.get(key);
            (key.clone(), attr.cloned(), attr.map_or(new.revision, |attr| attr.revision))
        };
        let mut uncommitted: Vec<_> = keys.into_iter().map(change).collect();
        uncommitted.sort_by_key(|(.., revision)| *revision);
        *self = Self { uncommitted, ..Self::new(Some(new)) };
    }

    /// The copy as it stands is committed.
    pub fn commit(&mut self) -> impl Iterator<Item = Event> + '_ {
        (self.committed, self.wholly_in_doubt) = (Some(self.stamp()), false);
        self.uncommitted.drain(..).map(|(key, attr, revision)| Event::Attr { key, attr, revision })
    }

    /// For a copy with that stamp, on a node that is known to hold the rules `held`.
    pub fn catch_up(&self, from: Stamp, held: Option<&Rules>) -> Option<CatchUp> {
        let record = self.record.as_ref()?;
        Some(match self.log.iter().rposition(|(step, _)| step.base == from) {
            Some(first) => {
                CatchUp::Steps(self.log.range(first..).map(|(step, before)| SentStep::new(step, before)).collect())
            }
            None if from == record.stamp => CatchUp::Steps(Vec::new()),
            None => CatchUp::Whole(Box::new(record.clone().with_rules(Amendment::new(held, &record.rules)))),
        })
    }
}
