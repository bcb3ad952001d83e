//! Deciding attribute writes, in the order that a log entry will apply them.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::RefusalKind::{Conflict, Invalid, TooLarge};
use crate::record::{Outcome, Record, attr_size};
use crate::{Attr, AttrWrite, Condition, MAX_ATTR_KEY, MAX_ATTR_TOTAL, MAX_ATTR_VALUE, Refusal};

pub fn check_size(write: &AttrWrite) -> Result<(), Refusal> {
    let condition = if let Condition::Value(value) = &write.only_if { Some(value) } else { None };
    if write.key.is_empty() {
        Err(Invalid.because("an attribute needs a key"))
    } else if write.key.len() > MAX_ATTR_KEY {
        Err(TooLarge.because(format!("a key has at most {MAX_ATTR_KEY} bytes")))
    } else if write.value.iter().chain(condition).any(|value| value.len() > MAX_ATTR_VALUE) {
        Err(TooLarge.because(format!("a value has at most {} KiB", MAX_ATTR_VALUE >> 10)))
    } else {
        Ok(())
    }
}

/// Roughly what a write takes in a message.
pub fn weight(write: &AttrWrite) -> usize {
    let condition = if let Condition::Value(value) = &write.only_if { value.len() } else { 0 };
    attr_size(&write.key, write.value.as_ref().map_or(0, Bytes::len)) + condition
}

/// The record as it will be after the writes accepted so far.
pub struct Draft<'a> {
    record: &'a Record,
    changed: BTreeMap<String, Option<Attr>>,
    bytes: usize,
    pub writes: Vec<(String, Option<Bytes>)>,
}

impl<'a> Draft<'a> {
    pub fn new(record: &'a Record) -> Self {
        Self { record, changed: BTreeMap::new(), bytes: record.attr_bytes, writes: Vec::new() }
    }

    pub fn decide(&mut self, write: AttrWrite) -> Outcome {
        self.try_write(write).map_or_else(Outcome::Refused, |revision| Outcome::Written { revision })
    }

    fn try_write(&mut self, write: AttrWrite) -> Result<u64, Refusal> {
        check_size(&write)?;
        let AttrWrite { key, value, only_if } = write;
        let old = self.changed.get(&key).cloned().unwrap_or_else(|| self.record.attrs.get(&key));
        let old = old.as_ref();
        let holds = match &only_if {
            Condition::Always => true,
            Condition::Absent => old.is_none(),
            Condition::Value(value) => old.is_some_and(|old| old.value == value),
            Condition::Revision(revision) => old.is_some_and(|old| old.revision == *revision),
        };
        if !holds {
            let found = old.map_or("is not set".to_owned(), |old| format!("is set, at revision {}", old.revision));
            return Err(Conflict.because(format!("the condition does not hold: the attribute {found}")));
        }
        let size = |value: Option<&Bytes>| value.map_or(0, |value| attr_size(&key, value.len()));
        let bytes = self.bytes.saturating_sub(size(old.map(|old| &old.value))).saturating_add(size(value.as_ref()));
        if bytes > MAX_ATTR_TOTAL && bytes > self.bytes {
            return Err(
                TooLarge.because(format!("attributes take at most {} MiB in all; delete some", MAX_ATTR_TOTAL >> 20))
            );
        }
        self.bytes = bytes;
        self.writes.push((key.clone(), value.clone()));
        let revision = self.record.revision.saturating_add(self.writes.len() as u64);
        self.changed.insert(key, value.map(|value| Attr { value, revision }));
        Ok(revision)
    }
}
