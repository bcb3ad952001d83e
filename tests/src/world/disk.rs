//! A host's state file, byte for byte, with the one write that may be under way.

use std::cell::OnceCell;
use std::fmt;
use std::time::Duration;

use fastrand::Rng;
use quorum::journal::{self, Journal};
use quorum::{Stored, Write, WriteKind};
use totem::RingSeq;

use crate::{Time, nanos};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DiskHealth {
    #[default]
    Fine,
    /// A write takes up to this long.
    Slow(Duration),
    /// Writes fail, having done nothing, a part or all.
    Failing,
    /// Writes do not return until the health changes.
    Hung,
}

/// The uses of force, the ring and the step of a record.
pub type Version = (u32, RingSeq, u64);

#[derive(Default)]
pub struct Disk {
    pub health: DiskHealth,
    /// The state that was last set aside for having diverged.
    pub diverged: Option<Box<Self>>,
    /// What would survive a loss of power.
    file: Option<Vec<u8>>,
    /// What a copy of the file would not keep.
    place: u64,
    /// `None` where the node may not append: at a start, and after a failure.
    journal: Option<Journal>,
    under_way: Option<(Write, Time)>,
    /// When the first write began of those that have not succeeded.
    failing_since: Option<Time>,
    /// Whether the file's record is founded, and its version. Checkers ask far more often than the file changes.
    summary: OnceCell<(bool, Version)>,
}

impl fmt::Debug for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {:?}", if self.is_in_place() { "a snapshot" } else { "a copy" }, self.version())
    }
}

impl Disk {
    pub fn load(&self) -> Result<Stored, String> {
        let Some(file) = &self.file else { return Ok(Stored::default()) };
        let contents = journal::read(file).map_err(|damage| damage.to_string())?;
        Stored::from_journal(&contents, self.place).map_err(|error| error.to_string())
    }

    /// The disk as a snapshot of the host would keep it.
    pub fn snapshot(&self) -> Self {
        Self { file: self.file.clone(), place: self.place, ..Self::default() }
    }

    /// The state as a backup of its files would keep it.
    pub fn copy(&self, rng: &mut Rng) -> Self {
        Self { place: rng.u64(1..), ..self.snapshot() }
    }

    /// False for a copy that no daemon has written to yet.
    pub fn is_in_place(&self) -> bool {
        self.bytes().and_then(|file| journal::read(file).ok()).is_none_or(|it| it.place == Some(self.place))
    }

    pub(super) fn restore(&mut self, backup: &Self) {
        *self = Self { health: self.health, ..backup.snapshot() };
    }

    fn summary(&self) -> (bool, Version) {
        *self.summary.get_or_init(|| self.load().map(|it| (it.is_founded(), it.version())).unwrap_or_default())
    }

    pub fn version(&self) -> Version {
        self.summary().1
    }

    /// Whether its daemon has tried in vain to write for that long.
    pub fn is_failing_for(&self, now: Time, span: Time) -> bool {
        self.failing_since.is_some_and(|since| now > since + span)
    }

    pub fn bytes(&self) -> Option<&[u8]> {
        self.file.as_deref()
    }

    pub fn is_founded(&self) -> bool {
        self.summary().0
    }

    pub fn is_idle(&self) -> bool {
        self.under_way.is_none()
    }

    /// When the write will be done.
    pub(super) fn start(&mut self, write: Write, now: Time, sync: Time, rng: &mut Rng) -> Result<Time, &'static str> {
        if self.under_way.is_some() {
            return Err("a write began while another was under way");
        }
        if write.kind == WriteKind::Append && self.journal.is_none() {
            return Err("an append came first in a run, or after a failure");
        }
        let longest = if let DiskHealth::Slow(longest) = self.health { nanos(longest) } else { sync };
        let done = now + rng.u64(longest / 8..=longest);
        self.under_way = Some((write, done));
        self.failing_since.get_or_insert(now);
        Ok(done)
    }

    /// Ends the write if it is due, and says whether it is durable.
    pub(super) fn finish(&mut self, now: Time, rng: &mut Rng) -> Option<bool> {
        self.under_way.as_ref().filter(|(_, done)| *done <= now && self.health != DiskHealth::Hung)?;
        let durable = self.health != DiskHealth::Failing;
        if durable {
            self.failing_since = None;
            self.store(|_| {})
        } else {
            self.interrupt(rng)
        }
        Some(durable)
    }

    /// Leaves any write undone, done or torn.
    pub(super) fn interrupt(&mut self, rng: &mut Rng) {
        match rng.u8(..4) {
            0 => self.under_way = None,
            1 => self.store(|frame| frame.truncate(rng.usize(..frame.len()))),
            2 => self.store(|frame| {
                let hole = rng.usize(..frame.len());
                frame[hole..].iter_mut().take(rng.usize(1..512)).for_each(|byte| *byte = 0);
            }),
            _ => self.store(|_| {}),
        }
        self.journal = None;
    }

    pub(super) fn wipe(&mut self) {
        (self.file, self.summary) = (None, OnceCell::new());
    }

    pub(super) fn reset(&mut self) {
        self.wipe();
        self.file = Some(Journal::create(&Stored::reset_entry(), self.place).1);
    }

    pub(super) fn grant_permit(&mut self, permit: quorum::Permit) {
        if let Some(entry) = self.load().ok().and_then(|stored| stored.permit_entry(permit)) {
            self.file = Some(Journal::create(&entry, self.place).1);
        }
    }

    /// A replacement is atomic, so only an append can be torn.
    fn store(&mut self, tear: impl FnOnce(&mut Vec<u8>)) {
        let Some((write, _)) = self.under_way.take() else { return };
        self.summary.take();
        if write.kind == WriteKind::ReplaceDiverged {
            self.diverged = Some(Box::new(self.snapshot()));
        }
        if let (WriteKind::Append, Some(journal), Some(file)) = (write.kind, &mut self.journal, &mut self.file) {
            // The last append's mark becomes durable only with this one.
            let header = journal.header();
            file[..header.len()].copy_from_slice(&header);
            let (_, mut frame) = journal.append(&write.entry);
            tear(&mut frame);
            file.extend(frame);
        } else {
            let (journal, file) = Journal::create(&write.entry, self.place);
            (self.journal, self.file) = (Some(journal), Some(file));
        }
    }
}
