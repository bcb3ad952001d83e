//! A member's part in keeping the record: telling the sequencer how far it has got, until that is acknowledged.

use std::time::Duration;

use totem::{BootTime, RingId, Route};

use super::outbox::Outbox;
use super::situation::Situation;
use crate::electorate::Electorate;
use crate::host_file::HostFile;
use crate::message::{Progress, RingMessage, Wishes};
use crate::saver::Saver;
use crate::version::RecordVersion;
use crate::{Config, timing};

#[derive(Default)]
pub struct Follower {
    reported: Progress,
    acknowledged: bool,
    /// The last of the sequencer's lease checks that this node passed.
    checked: u64,
    resend_at: Option<BootTime>,
    /// The newest commit of this ring that it has heard of, which may be ahead of its copy.
    committed: Option<RecordVersion>,
}

impl Follower {
    pub fn begin_ring(&mut self, now: BootTime, timeout: Duration) {
        (self.acknowledged, self.checked, self.resend_at) = (false, 0, Some(now + timing::resend(timeout)));
        self.committed = None;
    }

    /// Notes a commit, and tells whether the copy with that version is now known to be committed.
    pub fn learn_commit(&mut self, ring: RingId, committed: Option<RecordVersion>, own: RecordVersion) -> bool {
        self.committed = self.committed.max(committed.filter(|version| version.is_of(ring)));
        self.committed.is_some_and(|newest| own.is_of(ring) && own.members == newest.members && own <= newest)
    }

    /// How far this node has got.
    pub fn progress(&self, config: &Config, file: &HostFile, electorate: &Electorate, saver: &Saver) -> Progress {
        let voter = electorate.rules().voter_set.voters.get(&config.id);
        let described = voter.is_some_and(|voter| !voter.spec.addresses.is_empty());
        Progress {
            serial: self.reported.serial,
            applied: electorate.replica.version(),
            on_disk: saver.on_disk().version,
            checked: self.checked,
            wishes: Wishes { stopping: electorate.stopping, leaving: saver.local.leaving },
            introduction: config.settings.nodes.get(&config.id).filter(|_| !described).cloned(),
            wants_answer: false,
            disk: saver.local.disk,
            feature_level: config.feature_level,
            edits: file.edits().to_vec(),
            abstains: config.governs && voter.is_some_and(|voter| voter.spec.witness),
        }
    }

    /// Reports what is new at once. Repeats it until it is acknowledged, and for as long as `awaits_reply`.
    pub fn report(
        &mut self,
        situation: Situation,
        ring: RingId,
        progress: Progress,
        awaits_reply: bool,
        outbox: &mut Outbox,
    ) {
        let changed = progress != self.reported;
        if self.acknowledged && !changed && !awaits_reply {
            return self.rest();
        }
        if changed || self.resend_at.is_none_or(|at| situation.now >= at) {
            self.reported = Progress { serial: progress.serial + u64::from(changed), ..progress };
            self.acknowledged &= !changed;
            self.resend_at = Some(situation.now + timing::resend(situation.timeout));
            let message = RingMessage::Progress(Progress { wants_answer: !changed, ..self.reported.clone() });
            let route = if changed { Route::Working } else { Route::AllLinks };
            outbox.send_in_ring(ring, vec![ring.representative], route, message);
        }
    }

    /// There is nobody to report to, or nothing to repeat.
    pub fn rest(&mut self) {
        self.resend_at = None;
    }

    pub fn handle_acknowledgement(&mut self, serial: Option<u64>) {
        self.acknowledged |= serial == Some(self.reported.serial);
    }

    /// The sequencer has the wrong idea of this copy.
    pub fn report_again(&mut self, now: BootTime) {
        (self.resend_at, self.acknowledged) = (Some(now), false);
    }

    pub fn pass_check(&mut self, number: u64) {
        self.checked = self.checked.max(number);
    }

    pub fn deadline(&self) -> BootTime {
        self.resend_at.unwrap_or(BootTime::NEVER)
    }
}
