//! The way into the history. Sending never waits: what finds no room is counted.

use std::sync::mpsc::SyncSender;
use std::time::{Duration, SystemTime};

use quorumd_ipc::{HistoryEntry, HistoryEvent};

use crate::view;

#[derive(Clone)]
pub struct EntryQueue {
    queue: SyncSender<HistoryEntry>,
    /// Wakes the thread that writes.
    waker: SyncSender<()>,
    missed: u64,
}

impl EntryQueue {
    pub fn new(queue: SyncSender<HistoryEntry>, waker: SyncSender<()>) -> Self {
        Self { queue, waker, missed: 0 }
    }

    pub fn send(&mut self, ago: Duration, event: HistoryEvent) {
        let time_ms = view::millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(ago));
        let send = |event| self.queue.try_send(HistoryEntry { time_ms, event }).is_ok();
        if self.missed > 0 && send(HistoryEvent::Missed { count: self.missed }) {
            self.missed = 0;
        }
        self.missed += u64::from(!send(event));
        // If it is full, the thread has been woken already.
        let _ = self.waker.try_send(());
    }
}
