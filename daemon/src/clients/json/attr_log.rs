//! The changes of attributes that some watcher has yet to get. Each is kept once, and a watcher is a place among them.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use bytes::Bytes;
use quorum::AttrChange;
use tokio::sync::Notify;

use super::budget::{Budget, FOR_CHANGES};
use crate::clients::answer::line;
use crate::view;

/// The most changes that are compared with one watcher's prefix in one go.
const MOST_SCANNED: usize = 1024;
/// With more changes at once every watcher is woken, to find out in its own turn whether they concern it.
const MOST_FILTERED: usize = 64;

pub struct AttrLog {
    budget: Rc<Budget>,
    state: RefCell<State>,
    /// The size of all changes so far.
    total: Cell<u64>,
}

#[derive(Default)]
struct State {
    entries: VecDeque<Entry>,
    /// The place of the first entry.
    first: u64,
    bytes: usize,
    /// The watchers that lack nothing, by number.
    level: BTreeMap<u64, Rc<Reader>>,
    /// The place and the number of each other one.
    behind: BTreeSet<(u64, u64)>,
    last_number: u64,
}

struct Entry {
    change: AttrChange,
    /// Made for the first watcher that needs it.
    line: Option<Bytes>,
}

struct Reader {
    number: u64,
    prefix: String,
    /// `None` while it lacks nothing.
    place: Cell<Option<u64>>,
    is_behind: Notify,
}

/// One watcher's place, which is given up on drop.
pub struct Cursor {
    log: Rc<AttrLog>,
    reader: Rc<Reader>,
    /// Before that place, changes up to that revision are in its listing.
    listed: (u64, u64),
}

/// The lines that a watcher is to get next, each with its place, and the place after them.
pub struct Unread {
    pub lines: Vec<(u64, Bytes)>,
    pub end: u64,
}

impl Entry {
    fn size(&self) -> usize {
        size_of::<Self>() + self.change.size() + self.line.as_ref().map_or(0, Bytes::len)
    }
}

impl State {
    fn end(&self) -> u64 {
        self.first + self.entries.len() as u64
    }

    /// Drops what nobody lacks, and what exceeds the budget.
    fn trim(&mut self, budget: &Budget) {
        let needed_from = self.behind.first().map_or(u64::MAX, |(place, _)| *place);
        while let Some(entry) = self.entries.pop_front_if(|_| self.first < needed_from || self.bytes > FOR_CHANGES) {
            (self.first, self.bytes) = (self.first + 1, self.bytes - entry.size());
        }
        if self.entries.is_empty() {
            self.entries.shrink_to(MOST_SCANNED);
        }
        budget.note_changes(self.bytes);
    }

    fn forget(&mut self, reader: &Reader) {
        match reader.place.take() {
            Some(place) => drop(self.behind.remove(&(place, reader.number))),
            None => drop(self.level.remove(&reader.number)),
        }
    }
}

impl AttrLog {
    pub fn new(budget: Rc<Budget>) -> Rc<Self> {
        Rc::new(Self { budget, state: RefCell::default(), total: Cell::new(0) })
    }

    pub fn append(&self, changes: Vec<AttrChange>) {
        self.total.update(|total| total + changes.iter().map(|change| change.size() as u64).sum::<u64>());
        let state = &mut *self.state.borrow_mut();
        let end = state.end();
        let concern = |it: &Reader| changes.len() > MOST_FILTERED || changes.iter().any(|c| c.has_prefix(&it.prefix));
        for (number, reader) in state.level.extract_if(.., |_, reader| concern(reader)) {
            state.behind.insert((end, number));
            reader.place.set(Some(end));
            reader.is_behind.notify_one();
        }
        if !state.behind.is_empty() {
            let entries = changes.into_iter().map(|change| Entry { change, line: None });
            state.entries.extend(entries.inspect(|entry| state.bytes += entry.size()));
            state.trim(&self.budget);
        }
    }

    pub fn total(&self) -> u64 {
        self.total.get()
    }

    pub fn is_read_by_all(&self) -> bool {
        self.state.borrow().behind.is_empty()
    }

    pub fn watchers(&self) -> usize {
        let state = self.state.borrow();
        state.level.len() + state.behind.len()
    }

    pub fn follow(self: &Rc<Self>, prefix: String) -> Cursor {
        let mut state = self.state.borrow_mut();
        state.last_number += 1;
        let reader = Reader { number: state.last_number, prefix, place: Cell::new(None), is_behind: Notify::new() };
        let reader = Rc::new(reader);
        state.level.insert(reader.number, reader.clone());
        Cursor { log: self.clone(), reader, listed: (0, 0) }
    }
}

impl Cursor {
    /// Of the changes so far, those up to this revision are not to be told.
    pub fn skip_up_to(&mut self, revision: u64) {
        self.listed = (self.log.state.borrow().end(), revision);
    }

    pub async fn falls_behind(&self) {
        while self.reader.place.get().is_none() {
            self.reader.is_behind.notified().await;
        }
    }

    /// About `bytes` of lines. `None` if the log has had to drop some that this watcher lacks.
    pub fn unread(&self, bytes: usize) -> Option<Unread> {
        let state = &mut *self.log.state.borrow_mut();
        let start = self.reader.place.get().unwrap_or(state.end());
        let (mut unread, mut taken) = (Unread { lines: Vec::new(), end: start }, 0);
        let entries = state.entries.range_mut(start.checked_sub(state.first)? as usize..);
        for Entry { change, line: text } in entries.take(MOST_SCANNED) {
            let is_listed = unread.end < self.listed.0 && change.revision() <= self.listed.1;
            if change.has_prefix(&self.reader.prefix) && !is_listed {
                let text = text.get_or_insert_with(|| {
                    let text = line(&view::attr_change(change));
                    state.bytes += text.len();
                    text
                });
                taken += text.len();
                if taken > bytes && !unread.lines.is_empty() {
                    break;
                }
                unread.lines.push((unread.end, text.clone()));
            }
            unread.end += 1;
        }
        Some(unread)
    }

    pub fn move_to(&self, place: u64) {
        let (mut state, reader) = (self.log.state.borrow_mut(), &self.reader);
        state.forget(reader);
        if place == state.end() {
            state.level.insert(reader.number, reader.clone());
        } else {
            state.behind.insert((place, reader.number));
            reader.place.set(Some(place));
        }
        state.trim(&self.log.budget);
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        let mut state = self.log.state.borrow_mut();
        state.forget(&self.reader);
        state.trim(&self.log.budget);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_watcher_that_falls_past_the_budget_loses_changes() {
        let log = AttrLog::new(Rc::default());
        let [quick, deaf, elsewhere] = ["a", "a", "b"].map(|prefix| log.follow(prefix.into()));
        let change = AttrChange::new("a", Some(&[b'v'; 1 << 20]), 1);
        for _ in 0..FOR_CHANGES >> 20 {
            log.append(vec![change.clone()]);
            let unread = quick.unread(1).unwrap();
            assert_eq!(unread.lines.len(), 1);
            quick.move_to(unread.end);
        }
        assert!(deaf.unread(1).is_none() && elsewhere.unread(1).unwrap().lines.is_empty());
        drop(deaf);
        assert_eq!(log.state.borrow().bytes, 0);
    }
}
