//! The entries that are kept, as lines of JSON.

use std::collections::VecDeque;
use std::mem::replace;
use std::sync::Arc;

use quorumd_ipc::{History, HistoryEntry, HistoryEvent};

pub const MAX_ENTRIES: usize = 1000;
pub const MAX_BYTES: usize = 512 << 10;
/// An overloaded host stalls all the time, and that must not push out the rings.
const MAX_STALLS: usize = MAX_ENTRIES / 4;

#[derive(Default)]
pub struct HistoryBuffer {
    lines: VecDeque<Line>,
    bytes: usize,
    stalls: usize,
}

struct Line {
    text: Arc<str>,
    stall: bool,
    written: bool,
}

impl HistoryBuffer {
    pub fn add(&mut self, entry: &HistoryEntry) {
        if let Ok(text) = serde_json::to_string(entry) {
            self.push(text.into(), &entry.event, false);
        }
    }

    /// Takes a line from the file as it is, so that a newer version's events are kept. False if it is damaged.
    pub fn restore(&mut self, text: &str) -> bool {
        serde_json::from_str(text).map(|entry: HistoryEntry| self.push(text.into(), &entry.event, true)).is_ok()
    }

    fn push(&mut self, text: Arc<str>, event: &HistoryEvent, written: bool) {
        let stall = matches!(event, HistoryEvent::Stalled { .. });
        self.bytes += text.len();
        self.stalls += usize::from(stall);
        self.lines.push_back(Line { text, stall, written });
        while self.stalls > MAX_STALLS || self.lines.len() > MAX_ENTRIES || self.bytes > MAX_BYTES {
            let victim = self.lines.iter().position(|line| line.stall || self.stalls <= MAX_STALLS);
            let Some(line) = victim.and_then(|index| self.lines.remove(index)) else { break };
            self.bytes -= line.text.len();
            self.stalls -= usize::from(line.stall);
        }
    }

    pub fn last(&self, count: Option<usize>) -> History {
        let older = count.map_or(0, |count| self.lines.len().saturating_sub(count));
        let entries = self.lines.range(older..).filter_map(|line| serde_json::from_str(&line.text).ok()).collect();
        History { entries, older }
    }

    /// All lines, or those not yet taken. They are shared, as a copy of them all would stay with the allocator.
    pub fn take_lines(&mut self, all: bool) -> Vec<Arc<str>> {
        let taken = self.lines.iter_mut().filter_map(|line| (!replace(&mut line.written, true) || all).then_some(line));
        taken.map(|line| line.text.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(buffer: &mut HistoryBuffer, times: std::ops::Range<u64>, event: &HistoryEvent) {
        times.for_each(|time_ms| buffer.add(&HistoryEntry { time_ms, event: event.clone() }));
    }

    #[test]
    fn stalls_push_out_only_older_stalls() {
        let mut buffer = HistoryBuffer::default();
        add(&mut buffer, 0..10, &HistoryEvent::Missed { count: 1 });
        add(&mut buffer, 10..5000, &HistoryEvent::Stalled { length_ms: 1 });
        let times: Vec<u64> = buffer.last(None).entries.iter().map(|entry| entry.time_ms).collect();
        assert_eq!(times, Vec::from_iter((0..10).chain(5000 - MAX_STALLS as u64..5000)));
    }

    #[test]
    fn it_is_bounded_in_entries_and_in_bytes() {
        let mut buffer = HistoryBuffer::default();
        add(&mut buffer, 0..3000, &HistoryEvent::Missed { count: 1 });
        let newest = buffer.last(Some(1));
        assert_eq!((newest.older, newest.entries[0].time_ms), (MAX_ENTRIES - 1, 2999));
        add(&mut buffer, 0..100, &HistoryEvent::Changed { text: "x".repeat(MAX_BYTES / 10) });
        assert_eq!(buffer.last(None).entries.len(), 9);
    }
}
