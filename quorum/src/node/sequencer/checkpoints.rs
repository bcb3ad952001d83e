//! When to put into the record how far the members' disks have come.

use std::time::Duration;

use totem::BootTime;

use super::Inputs;
use super::followers::Followers;
use crate::high_water::Checkpoint;
use crate::record::Record;
use crate::timing;
use crate::version::RecordVersion;

#[derive(Default)]
pub struct Checkpoints {
    /// The last entry that was not itself a checkpoint.
    last_change: RecordVersion,
    /// Set while some disk may be ahead of its mark: when to stop waiting for the others.
    due_at: Option<BootTime>,
    /// Each checkpoint moves this on, so that a stream of writes pays for few of them.
    not_before: BootTime,
}

impl Checkpoints {
    pub fn note_change(&mut self, version: RecordVersion) {
        self.last_change = version;
    }

    pub fn note_stored(&mut self, now: BootTime, timeout: Duration, before: RecordVersion, on_disk: RecordVersion) {
        if before < self.last_change && before < on_disk {
            self.due_at.get_or_insert(now + timing::checkpoint_gap(timeout));
        }
    }

    pub fn poll(&mut self, inputs: &Inputs<'_>, followers: &Followers, record: &Record) -> Option<Checkpoint> {
        let (now, timeout, ring) = (inputs.situation.now, inputs.situation.timeout, inputs.view.ring());
        let early = || now >= self.not_before && followers.all(|_, it| it.on_disk >= self.last_change);
        self.due_at.filter(|at| now >= *at || early())?;
        self.due_at = None;
        let unmarked = |id| {
            let it = followers.progress(ring.position(id)?)?;
            let is_ahead = it.on_disk.is_of(ring.id) && record.high_water.of(id) < it.on_disk.min(self.last_change);
            (is_ahead && record.rules.voter_set.binds(id, it.disk)).then_some(it.on_disk)
        };
        let version = ring.ids().filter_map(unmarked).min()?;
        let gap = timing::checkpoint_gap(timeout);
        self.due_at = (version < self.last_change).then_some(now + gap);
        self.not_before = self.not_before.max(now - timing::checkpoint_burst(timeout)) + gap;
        Some(Checkpoint::new(&record.rules.voter_set, version, |id| unmarked(id).is_some()))
    }

    pub fn deadline(&self) -> BootTime {
        self.due_at.unwrap_or(BootTime::NEVER)
    }
}
