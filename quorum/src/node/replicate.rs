//! A member's part in keeping the record: applying steps, reporting progress, and learning of commits.

use std::sync::Arc;

use totem::{BootTime, Held, NodeId, Route};

use super::Node;
use crate::message::{Progress, RingMessage, Wishes};
use crate::record::{Record, Stamp, Step};
use crate::replica::CatchUp;
use crate::roll::Roll;
use crate::tally::Tally;
use crate::{Event, Exit, describe};

/// What the representative has been told.
#[derive(Default)]
pub struct Reporter {
    told: Progress,
    acknowledged: bool,
    checked: u64,
    resend_at: Option<BootTime>,
}

impl Reporter {
    pub fn begin_ring(&mut self, resend_at: BootTime) {
        (self.acknowledged, self.checked, self.resend_at) = (false, 0, Some(resend_at));
    }

    pub fn deadline(&self) -> BootTime {
        self.resend_at.unwrap_or(BootTime::NEVER)
    }
}

impl Node {
    pub(super) fn handle_ring_message(&mut self, now: BootTime, from: NodeId, position: usize, message: RingMessage) {
        let from_representative = from == self.view.ring.id.representative && self.view.passes();
        match message {
            RingMessage::Fetch { have } => {
                if let Some(catch_up) = self.electorate.replica.catch_up(have, None) {
                    self.send_in_ring(now, &[from], Route::Working, RingMessage::Fetched(catch_up));
                }
            }
            RingMessage::Fetched(catch_up) => self.handle_fetched(now, from, catch_up),
            RingMessage::Progress(progress) => self.handle_progress(now, position, progress),
            RingMessage::Submit(batch) => self.handle_submit(position, batch),
            RingMessage::Update { .. }
            | RingMessage::Committed { .. }
            | RingMessage::Check { .. }
            | RingMessage::MayStop
                if !from_representative => {}
            RingMessage::Update { catch_up, committed } => self.handle_update(now, catch_up, committed),
            RingMessage::Committed { stamp, acknowledges } => {
                self.reporter.acknowledged |= acknowledges == Some(self.reporter.told.serial);
                self.note_commit(now, stamp);
            }
            RingMessage::Check { number, joint } => {
                let joint = joint.apply([&self.view.rules]);
                if joint.as_ref().and_then(|it| it.next.as_ref()).is_some_and(|roll| self.would_keep_lease(now, roll)) {
                    self.reporter.checked = self.reporter.checked.max(number);
                }
            }
            RingMessage::MayStop => self.finish_handing_on(now),
        }
    }

    /// Whether the promises that this node holds pass that roll, with time to spare.
    pub(super) fn would_keep_lease(&self, now: BootTime, roll: &Roll) -> bool {
        // A node that was removed is about to end for good, so no roll may come to need it.
        let (me, rules) = (self.config.id, self.electorate.rules());
        if roll.votes_of(me) > 0 && (self.saver.local.removed || rules.removed.contains(&me)) {
            return false;
        }
        let held: Vec<Held> = self.totem.held().collect();
        Tally::new([roll], self.view.ring.ids()).passes(|at| held[at].until > now + self.totem.timeout() / 3)
    }

    /// The newest record, for a representative that lacks it or a node that is about to use force.
    fn handle_fetched(&mut self, now: BootTime, from: NodeId, catch_up: CatchUp) {
        let newest = self.view.verdict.stamp;
        let awaited = if self.view.passes() {
            self.sequencer.is_some() && !self.has_adopted()
        } else {
            self.waiting.is_forcing()
        };
        if awaited && from == self.view.verdict.source && catch_up.stamp() == Some(newest) {
            self.catch_up(now, catch_up, None);
        }
    }

    fn handle_update(&mut self, now: BootTime, catch_up: CatchUp, committed: Option<Stamp>) {
        let own = self.electorate.replica.stamp();
        let Some(stamp) = catch_up.stamp().filter(|stamp| stamp.is_of(self.view.ring.id)) else { return };
        if !self.has_adopted() || stamp > own {
            self.catch_up(now, catch_up, committed);
        }
        if self.electorate.replica.stamp() == own {
            // The representative has the wrong idea of this copy.
            self.reporter.resend_at = Some(now);
            self.reporter.acknowledged = false;
        }
    }

    fn catch_up(&mut self, now: BootTime, catch_up: CatchUp, committed: Option<Stamp>) {
        self.note_commit(now, committed);
        match catch_up {
            CatchUp::Whole(record) => {
                let Some(rules) = record.rules.clone().apply([&self.view.rules]) else { return };
                self.replace_record(now, record.with_rules(rules));
                self.note_commit(now, committed);
            }
            CatchUp::Steps(steps) => {
                for sent in steps {
                    if let Some(step) = sent.restore(self.electorate.rules()) {
                        self.apply_step(now, &step);
                    }
                    self.note_commit(now, committed);
                }
            }
        }
    }

    pub(super) fn replace_record(&mut self, now: BootTime, record: Record) {
        let replica = &mut self.electorate.replica;
        self.saver.replace_all(replica.record().is_some() && record.stamp.epoch > replica.stamp().epoch);
        replica.replace(record);
        self.apply_keys();
        self.rules_changed(now);
    }

    pub(super) fn apply_step(&mut self, now: BootTime, step: &Arc<Step>) {
        if !self.electorate.replica.apply(step) {
            return;
        }
        self.saver.add_step(step);
        if step.stamp.epoch > step.base.epoch {
            self.saver.replace_all(true);
        }
        if step.keys.is_some() {
            self.apply_keys();
        }
        if step.rules.is_some() {
            self.rules_changed(now);
        }
    }

    pub(super) fn note_commit(&mut self, now: BootTime, committed: Option<Stamp>) {
        let replica = &mut self.electorate.replica;
        if committed != Some(replica.stamp()) || replica.is_committed() || !replica.stamp().is_of(self.view.ring.id) {
            return;
        }
        self.events.extend(replica.commit());
        let rules = self.electorate.rules().clone();
        if rules.fingerprint != self.announced.fingerprint {
            // How the first record differs from the file is no change to the cluster; `status` shows it.
            let changes =
                if self.announced.founded { describe::changes(&self.announced.roll, &rules.roll) } else { Vec::new() };
            self.events.extend((!changes.is_empty()).then_some(Event::Settings { changes }));
            self.announced = rules.clone();
            self.follow_record_with_base();
        }
        self.collect_receipt();
        self.answer_reads();
        if rules.removed.contains(&self.config.id)
            && !rules.rolls().any(|roll| roll.voters.contains_key(&self.config.id))
        {
            self.withdraw(now, Exit::Removed);
        } else if self.view.ring.leader.is_none() && rules.counts_on(self.config.id) && !self.totem.me().witness {
            self.totem.ask_for_new_ring(now, &self.electorate);
        }
    }

    pub(super) fn progress(&self) -> Progress {
        let (rules, me) = (self.electorate.rules(), self.config.id);
        let described = rules.roll.voters.get(&me).is_some_and(|voter| !voter.spec.addresses.is_empty());
        Progress {
            serial: self.reporter.told.serial,
            applied: self.electorate.replica.stamp(),
            on_disk: self.saver.on_disk().stamp,
            checked: self.reporter.checked,
            wishes: Wishes { stopping: self.electorate.stopping, leaving: self.saver.local.leaving },
            introduction: self.config.settings.nodes.get(&me).filter(|_| !described).cloned(),
            wants_answer: false,
        }
    }

    pub(super) fn tend_record(&mut self, now: BootTime) {
        if self.is_frozen() || !self.view.passes() {
            return self.reporter.resend_at = None;
        }
        if self.sequencer.is_some() {
            self.reporter.resend_at = None;
            // A commit frees the next batch, which a ring of one can then commit at once.
            while self.tend_sequencer(now) {
                self.tend_submissions(now);
            }
            return;
        }
        let progress = self.progress();
        let changed = progress != self.reporter.told;
        let settled = self.reporter.acknowledged && self.has_adopted() && self.electorate.replica.is_committed();
        if settled && !changed && !matches!(self.phase, super::Phase::HandingOn { .. }) {
            return self.reporter.resend_at = None;
        }
        if changed || self.reporter.resend_at.is_none_or(|at| now >= at) {
            let reporter = &mut self.reporter;
            reporter.told = Progress { serial: progress.serial + u64::from(changed), ..progress };
            reporter.acknowledged &= !changed;
            reporter.resend_at = Some(now + self.totem.timeout() / 20);
            let progress = Progress { wants_answer: !changed, ..reporter.told.clone() };
            let route = if changed { Route::Working } else { Route::AllLinks };
            self.send_in_ring(now, &[self.view.ring.id.representative], route, RingMessage::Progress(progress));
        }
    }
}
