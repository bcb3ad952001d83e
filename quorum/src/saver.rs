//! Turns changes in memory into disk writes, one at a time, and knows what the disk holds.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use totem::{BootTime, NodeId};

use crate::host_file::Base;
use crate::record::{LogEntry, Record};
use crate::stored::{JournalEntry, Local, Write, WriteKind};
use crate::version::RecordVersion;
use crate::{Settings, timing};

/// Appends are folded into a snapshot once they outweigh it by this much.
const SLACK_BYTES: usize = 4 << 20;

#[derive(Clone, Copy)]
pub struct OnDisk {
    pub local: Local,
    pub version: RecordVersion,
}

pub struct Saver {
    owner: (NodeId, String),
    /// As it should be; changing it is enough to have it written.
    pub local: Local,
    base: Arc<Settings>,
    base_changed: bool,
    entries: Vec<Arc<LogEntry>>,
    /// The next write must replace the file, in this way.
    replace: Option<WriteKind>,
    /// Bytes that may still be appended before a snapshot is due.
    room: usize,
    on_disk: OnDisk,
    under_way: Option<(OnDisk, WriteKind, BootTime)>,
    ready: Option<Write>,
    /// Set while the last write has failed.
    retry_at: Option<BootTime>,
}

impl Saver {
    pub fn new(owner: (NodeId, String), on_disk: OnDisk, base: &Base) -> Self {
        Self {
            owner,
            local: Local { base_inherited: base.inherited, ..on_disk.local },
            base: base.settings.clone(),
            base_changed: false,
            entries: Vec::new(),
            replace: Some(WriteKind::Replace),
            room: 0,
            on_disk,
            under_way: None,
            ready: None,
            retry_at: None,
        }
    }

    pub fn on_disk(&self) -> OnDisk {
        self.on_disk
    }

    pub fn set_base(&mut self, base: &Base) {
        self.local.base_inherited = base.inherited;
        if base.settings != self.base {
            (self.base, self.base_changed) = (base.settings.clone(), true);
        }
    }

    pub fn add_entry(&mut self, entry: &Arc<LogEntry>) {
        match self.room.checked_sub(entry.weight()).filter(|_| self.replace.is_none()) {
            Some(room) => {
                self.room = room;
                self.entries.push(entry.clone());
            }
            None => self.replace_all(WriteKind::Replace),
        }
    }

    pub fn replace_all(&mut self, kind: WriteKind) {
        self.entries.clear();
        self.replace = self.replace.max(Some(kind));
    }

    fn is_dirty(&self) -> bool {
        self.replace.is_some() || self.base_changed || !self.entries.is_empty() || self.local != self.on_disk.local
    }

    /// Begins the next write, if one is due.
    pub fn tend(&mut self, now: BootTime, record: Option<&Record>) {
        if self.under_way.is_some() || !self.is_dirty() || self.retry_at.is_some_and(|at| now < at) {
            return;
        }
        let (local, base) = (self.local, Some(Cow::Borrowed(&*self.base)));
        let kind = self.replace.take().unwrap_or(WriteKind::Append);
        let entry = if kind == WriteKind::Append {
            let (base, entries) = (base.filter(|_| self.base_changed), std::mem::take(&mut self.entries));
            let counted: usize = entries.iter().map(|entry| entry.weight()).sum();
            let entries = entries.iter().map(|entry| Cow::Borrowed(&**entry)).collect();
            let entry = JournalEntry::Changes { local, base, entries }.encode();
            self.room = self.room.saturating_sub(entry.len().saturating_sub(counted));
            entry
        } else {
            let owner = Some((self.owner.0, Cow::Borrowed(self.owner.1.as_str())));
            let entry = JournalEntry::Snapshot { owner, local, base, record: record.map(Cow::Borrowed) }.encode();
            self.room = entry.len() * 2 + SLACK_BYTES;
            entry
        };
        let version = record.map(|record| record.version).unwrap_or_default();
        self.base_changed = false;
        self.under_way = Some((OnDisk { local, version }, kind, now));
        self.ready = Some(Write { kind, entry });
    }

    pub fn poll_write(&mut self) -> Option<Write> {
        self.ready.take()
    }

    pub fn written(&mut self, now: BootTime, durable: bool, timeout: Duration) {
        let Some((content, kind, _)) = self.under_way.take() else { return };
        if durable {
            (self.on_disk, self.retry_at) = (content, None);
        } else {
            // It may have reached the disk all the same, so only the shorter of the two horizons is sure.
            self.on_disk.local.horizon = self.shorter_horizon(content);
            self.retry_at = Some(now + timing::write_retry(timeout));
            self.replace_all(kind.max(WriteKind::Replace));
        }
    }

    fn shorter_horizon(&self, other: OnDisk) -> Option<totem::Terms> {
        Some(self.on_disk.local.horizon?.shortest(other.local.horizon?))
    }

    /// The longest promise that a restart is sure to wait out; `None` if that is up to the file.
    pub fn safe_horizon(&self) -> Option<totem::Terms> {
        self.shorter_horizon(self.under_way.map_or(self.on_disk, |(content, ..)| content))
    }

    fn slow_at(&self, timeout: Duration) -> BootTime {
        self.under_way.map_or(BootTime::NEVER, |(.., began)| began + timing::slow_write(timeout))
    }

    pub fn is_sick(&self, now: BootTime, timeout: Duration) -> bool {
        self.retry_at.is_some() || now >= self.slow_at(timeout)
    }

    pub fn deadline(&self, now: BootTime, timeout: Duration) -> BootTime {
        let at = if self.under_way.is_some() { Some(self.slow_at(timeout)) } else { self.retry_at };
        at.filter(|at| now < *at).unwrap_or(BootTime::NEVER)
    }
}
