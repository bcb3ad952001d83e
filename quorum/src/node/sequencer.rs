//! The representative's part in keeping the record: making steps, one at a time, and seeing each committed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use totem::{BootTime, NodeId, Ring, Route};

use super::Node;
use crate::RefusalKind::{InProgress, Invalid, WouldLoseQuorum};
use crate::amendment::Amendment;
use crate::message::{Batch, Edit, Progress, RingMessage, Work};
use crate::record::{Outcome, Receipt, Record, Stamp, Step};
use crate::replica::CatchUp;
use crate::roll::Roll;
use crate::rules::Rules;
use crate::tally::Tally;
use crate::writes::{self, Draft};
use crate::{Refusal, describe, edit, upkeep};

/// A step stops taking in batches at this size.
const STEP_BYTES: usize = 1 << 20;

/// An update that its member has yet to apply. It is repeated as it is, so that a long one can be pulled to its end
/// while the record moves on.
#[derive(Clone)]
struct Sent {
    update: Arc<RingMessage>,
    from: Stamp,
    to: Stamp,
    /// The member has made no progress since then.
    since: BootTime,
    again_at: BootTime,
}

#[derive(Default)]
struct Seat {
    progress: Option<Progress>,
    sent: Option<Sent>,
    /// The number of its batch that is queued or being checked.
    batch: u64,
}

/// A step that is applied here and not yet committed.
struct Flight {
    tally: Tally,
    /// It changes attributes only, so it need not wait for witnesses.
    light: bool,
}

/// A change that waits for every member to confirm that it would keep its lease.
struct Check {
    number: u64,
    roll: Roll,
    asked_by: Option<(usize, u64)>,
    gives_up_at: BootTime,
    resend_at: BootTime,
}

pub struct Sequencer {
    /// Every member got these with the ring, and holds them until it has adopted the record.
    judged_by: Rules,
    seats: Vec<Seat>,
    flight: Option<Flight>,
    check: Option<Check>,
    checks: u64,
    /// At most one batch for each member, by position.
    queue: VecDeque<(usize, Batch)>,
    installed_at: BootTime,
    /// When to look again at whether the roll is due a change.
    upkeep_at: BootTime,
    resend_at: BootTime,
    /// Something has come in since it last looked.
    stirred: bool,
    commit_untold: bool,
}

impl Sequencer {
    pub fn new(now: BootTime, ring: &Ring, judged_by: Rules) -> Self {
        Self {
            judged_by,
            seats: ring.members.iter().map(|_| Seat::default()).collect(),
            flight: None,
            check: None,
            checks: 0,
            queue: VecDeque::new(),
            installed_at: now,
            upkeep_at: now,
            resend_at: now,
            stirred: true,
            commit_untold: false,
        }
    }

    pub fn deadline(&self) -> BootTime {
        let check = self.check.as_ref().map(|check| check.resend_at);
        self.resend_at.min(if self.flight.is_some() { BootTime::NEVER } else { check.unwrap_or(self.upkeep_at) })
    }

    /// This node did not run for that long, which is no fault of the members'.
    pub fn excuse(&mut self, span: Duration) {
        for sent in self.seats.iter_mut().filter_map(|seat| seat.sent.as_mut()) {
            sent.since = sent.since + span;
        }
    }

    fn all(&self, test: impl Fn(usize, &Progress) -> bool) -> bool {
        self.seats
            .iter()
            .enumerate()
            .all(|(at, seat)| seat.progress.as_ref().is_some_and(|progress| test(at, progress)))
    }
}

impl Node {
    pub(super) fn handle_progress(&mut self, now: BootTime, position: usize, progress: Progress) {
        let member = self.view.ring.members[position];
        let (serial, wants_answer) = (progress.serial, progress.wants_answer);
        if progress.on_disk.is_of(self.view.ring.id) {
            self.electorate.reported_on_disk.insert(member.id, (member.incarnation, progress.on_disk));
        }
        self.note_progress(now, position, progress);
        if wants_answer && self.sequencer.is_some() {
            let stamp = self.electorate.replica.committed();
            self.send_in_ring(
                now,
                &[member.id],
                Route::AllLinks,
                RingMessage::Committed { stamp, acknowledges: Some(serial) },
            );
        }
    }

    fn note_progress(&mut self, now: BootTime, position: usize, progress: Progress) {
        let (ring, rotating) =
            (self.view.ring.id, self.electorate.replica.record().is_some_and(|it| it.keys.is_rotating()));
        let Some(sequencer) = &mut self.sequencer else { return };
        let seat = &mut sequencer.seats[position];
        let known = seat.progress.take().unwrap_or_default();
        if progress.serial < known.serial {
            return seat.progress = Some(known);
        }
        let bearing = |it: &Progress| (it.wishes, it.introduction.is_some(), it.on_disk.is_of(ring));
        if bearing(&known) != bearing(&progress) || progress.wishes.stopping || rotating {
            sequencer.upkeep_at = sequencer.upkeep_at.min(now);
        }
        seat.sent.take_if(|sent| sent.from != progress.applied || sent.to == progress.applied);
        seat.progress = Some(progress);
        sequencer.stirred = true;
    }

    pub(super) fn handle_submit(&mut self, position: usize, batch: Batch) {
        let Some(sequencer) = &mut self.sequencer else { return };
        if batch.number > sequencer.seats[position].batch {
            sequencer.seats[position].batch = batch.number;
            sequencer.queue.retain(|(from, _)| *from != position);
            sequencer.queue.push_back((position, batch));
            sequencer.stirred = true;
        }
    }

    /// Does what is due; true if it made or committed a step, after which more may be.
    pub(super) fn tend_sequencer(&mut self, now: BootTime) -> bool {
        let Some(position) = self.view.ring.position(self.config.id) else { return false };
        let own = self.progress();
        if self.sequencer.as_ref().is_some_and(|it| it.seats[position].progress.as_ref() != Some(&own)) {
            self.note_progress(now, position, own);
        }
        if !self.has_adopted() {
            return self.restamp(now);
        }
        let Some(sequencer) = &mut self.sequencer else { return false };
        if !std::mem::take(&mut sequencer.stirred) && now < sequencer.deadline() {
            return false;
        }
        let moved = if sequencer.flight.is_some() { self.try_commit(now) } else { self.next_step(now) };
        match &mut self.sequencer {
            Some(sequencer) if moved => sequencer.stirred = true,
            _ => self.update_members(now),
        }
        moved
    }

    /// The first step of a ring puts its own sequence on the newest record, so that no other can come back to life.
    fn restamp(&mut self, now: BootTime) -> bool {
        let (ring, rules) = (self.view.ring.clone(), self.view.rules.clone());
        let have = self.electorate.replica.stamp();
        if !rules.founded {
            let tally = rules.tally(ring.ids());
            self.replace_record(now, Record::new(Stamp::default().next_in(ring.id), rules));
            self.sequencer.iter_mut().for_each(|it| it.flight = Some(Flight { tally: tally.clone(), light: false }));
            return true;
        }
        if have != self.view.verdict.stamp {
            if let Some(sequencer) = self.sequencer.as_mut().filter(|sequencer| now >= sequencer.resend_at) {
                (sequencer.resend_at, sequencer.upkeep_at) = (now + self.totem.timeout() / 10, BootTime::NEVER);
                self.send_in_ring(now, &[self.view.verdict.source], Route::AllLinks, RingMessage::Fetch { have });
            }
            return false;
        }
        // This ring passed without them, so they hold no lease.
        let gone = rules.departing.iter().any(|id| !ring.contains(*id));
        let rules = gone.then(|| rules.edited(|rules| rules.departing.retain(|id| ring.contains(*id))));
        self.make_step(now, Step { rules, ..Step::default() }, false)
    }

    fn make_step(&mut self, now: BootTime, step: Step, light: bool) -> bool {
        let base = self.electorate.replica.stamp();
        self.apply_step(now, &Arc::new(Step { base, stamp: base.next_in(self.view.ring.id), ..step }));
        let Some(sequencer) = &mut self.sequencer else { return false };
        sequencer.flight = Some(Flight { tally: self.view.rules.tally(self.view.ring.ids()), light });
        (sequencer.commit_untold, sequencer.stirred) = (false, true);
        if !light {
            sequencer.upkeep_at = now;
        }
        true
    }

    /// A step commits when every member has applied it, and members that pass the tally have it on disk.
    fn try_commit(&mut self, now: BootTime) -> bool {
        let (stamp, members) = (self.electorate.replica.stamp(), &self.view.ring.members);
        let Some(sequencer) = &mut self.sequencer else { return false };
        let Some(flight) = &sequencer.flight else { return false };
        let applied = sequencer.all(|at, it| it.applied == stamp || (flight.light && members[at].witness));
        let on_disk = |at: usize| sequencer.seats[at].progress.as_ref().is_some_and(|it| it.on_disk == stamp);
        if !applied || !flight.tally.commits(on_disk) {
            return false;
        }
        (sequencer.flight, sequencer.commit_untold) = (None, true);
        self.note_commit(now, Some(stamp));
        true
    }

    /// Sends each member what it lacks. Those that lack the same share one sealing.
    fn update_members(&mut self, now: BootTime) {
        let (ring, timeout, replica) = (self.view.ring.clone(), self.totem.timeout(), &self.electorate.replica);
        let (stamp, committed) = (replica.stamp(), replica.committed());
        let Some(sequencer) = &mut self.sequencer else { return };
        let mut groups: Vec<(Sent, Route, Vec<NodeId>)> = Vec::new();
        let mut stuck = Vec::new();
        sequencer.resend_at = BootTime::NEVER;
        for (member, seat) in ring.members.iter().zip(&mut sequencer.seats).filter(|(it, _)| it.id != self.config.id) {
            let stated = || self.totem.card_of(member.id).map(|card| card.stamp).unwrap_or_default();
            let has = seat.progress.as_ref().map_or_else(stated, |progress| progress.applied);
            if has == stamp && seat.progress.is_some() {
                continue;
            }
            let route = if seat.sent.is_some() { Route::AllLinks } else { Route::Working };
            let sent = seat.sent.get_or_insert_with(|| {
                let same = groups.iter().find(|(it, ..)| (it.from, it.to) == (has, stamp));
                let update = same.map(|(it, ..)| it.update.clone()).unwrap_or_else(|| {
                    let held = (!has.is_of(ring.id)).then_some(&sequencer.judged_by);
                    let catch_up = replica.catch_up(has, held).unwrap_or(CatchUp::Steps(Vec::new()));
                    Arc::new(RingMessage::Update { catch_up, committed })
                });
                Sent { update, from: has, to: stamp, since: now, again_at: now }
            });
            // A member that is pulling a long update is neither stuck nor in need of a resend.
            let pulled_at = if now >= sent.again_at { self.totem.pulled_at(member.id) } else { BootTime(0) };
            if pulled_at > sent.since {
                (sent.since, sent.again_at) = (pulled_at, pulled_at + timeout / 6);
            }
            if now >= sent.again_at {
                sent.again_at = now + ((now - sent.since) / 4).clamp(timeout / 20, timeout / 4);
                stuck.extend((now >= sent.since + timeout * 3 / 2).then_some(member.id));
                match groups.iter_mut().find(|(it, by, _)| Arc::ptr_eq(&it.update, &sent.update) && *by == route) {
                    Some((.., ids)) => ids.push(member.id),
                    None => groups.push((sent.clone(), route, vec![member.id])),
                }
            }
            sequencer.resend_at = sequencer.resend_at.min(sent.again_at);
        }
        if std::mem::take(&mut sequencer.commit_untold) {
            let others: Vec<NodeId> = ring.ids().filter(|id| *id != self.config.id).collect();
            let message = RingMessage::Committed { stamp: committed, acknowledges: None };
            self.send_in_ring(now, &others, Route::Working, message);
        }
        for (sent, route, ids) in groups {
            self.send_in_ring(now, &ids, route, RingMessage::clone(&sent.update));
        }
        stuck.into_iter().for_each(|id| self.totem.shun(now, id));
    }

    fn next_step(&mut self, now: BootTime) -> bool {
        let (rules, ring) = (self.view.rules.clone(), self.view.ring.clone());
        if !rules.founded {
            return self.make_step(
                now,
                Step { rules: Some(rules.edited(|it| it.founded = true)), ..Step::default() },
                false,
            );
        }
        if rules.next.is_some() {
            return self.make_step(
                now,
                Step { rules: Some(rules.edited(|it| it.finish_change(&ring))), ..Step::default() },
                false,
            );
        }
        match &self.sequencer {
            Some(sequencer) if sequencer.check.is_some() => self.tend_check(now),
            Some(sequencer) if now >= sequencer.upkeep_at => self.do_upkeep(now),
            _ => self.serve_queue(now),
        }
    }

    fn do_upkeep(&mut self, now: BootTime) -> bool {
        let (Some(sequencer), Some(record)) = (&mut self.sequencer, self.electorate.replica.record()) else {
            return false;
        };
        let window = record.rules.roll.options.last_man_standing;
        let window_ends_at = window.map_or(BootTime::NEVER, |window| sequencer.installed_at + window);
        sequencer.upkeep_at = if now < window_ends_at { window_ends_at } else { BootTime::NEVER };
        let members: Vec<&Progress> = sequencer.seats.iter().filter_map(|seat| seat.progress.as_ref()).collect();
        if members.len() < sequencer.seats.len() {
            return true;
        }
        if let Some(roll) = upkeep::due(&record.rules, &self.view.ring, &members, now >= window_ends_at) {
            self.begin_check(now, roll, None);
            return true;
        }
        let stopping = self.view.ring.ids().zip(&members).filter(|(_, it)| it.wishes.stopping).map(|(id, _)| id);
        let stopping: Vec<NodeId> = stopping.collect();
        if let Some(keys) = record.keys.next_stage().filter(|_| sequencer.all(|_, it| it.on_disk == record.stamp)) {
            return self.make_step(now, Step { keys: Some(keys), ..Step::default() }, false);
        }
        if !stopping.is_empty() {
            self.update_members(now);
            self.send_in_ring(now, &stopping, Route::AllLinks, RingMessage::MayStop);
        }
        true
    }

    fn begin_check(&mut self, now: BootTime, roll: Roll, asked_by: Option<(usize, u64)>) {
        let Some(sequencer) = &mut self.sequencer else { return };
        sequencer.checks += 1;
        let gives_up_at = now + self.totem.timeout() * 3 / 2;
        sequencer.check = Some(Check { number: sequencer.checks, roll, asked_by, gives_up_at, resend_at: now });
    }

    /// A change begins only if every member's running promises pass the new tally (G2).
    fn tend_check(&mut self, now: BootTime) -> bool {
        let Some(mut check) = self.sequencer.as_mut().and_then(|sequencer| sequencer.check.take()) else {
            return false;
        };
        let (ring, me, timeout) = (self.view.ring.clone(), self.config.id, self.totem.timeout());
        let Some(sequencer) = &self.sequencer else { return false };
        let doubts = |(id, seat): &(NodeId, &Seat)| {
            *id != me && seat.progress.as_ref().is_none_or(|it| it.checked < check.number)
        };
        let doubters: Vec<NodeId> = ring.ids().zip(&sequencer.seats).filter(doubts).map(|(id, _)| id).collect();
        if doubters.is_empty() && self.would_keep_lease(now, &check.roll) {
            let outcome = Outcome::Done(describe::changes(&self.view.rules.roll, &check.roll));
            let receipts = check.asked_by.map(|(position, batch)| self.receipt(position, batch, vec![outcome]));
            let rules = Some(self.view.rules.edited(|rules| rules.next = Some(check.roll)));
            return self.make_step(
                now,
                Step { rules, receipts: receipts.into_iter().collect(), ..Step::default() },
                false,
            );
        }
        if now >= check.gives_up_at {
            self.sequencer.iter_mut().for_each(|sequencer| sequencer.upkeep_at = now + timeout);
            let Some((position, batch)) = check.asked_by else { return true };
            let who = if doubters.is_empty() { vec![me] } else { doubters };
            let refusal = WouldLoseQuorum.because(format!(
                "node {} does not hear enough of the others to keep quorum through the change; see `quorumctl status`",
                describe::list(who)
            ));
            return self.finish_batch(now, position, batch, Outcome::Refused(refusal));
        }
        if now >= check.resend_at {
            // In a new ring the first answer may be no only for want of a token or two.
            let age = timeout * 3 / 2 - (check.gives_up_at - now).min(timeout * 3 / 2);
            check.resend_at = now + age.clamp(timeout / 1000, timeout / 20);
            let joint = self.view.rules.edited(|rules| rules.next = Some(check.roll.clone()));
            let joint = Amendment::new(Some(&self.view.rules), &joint);
            self.send_in_ring(now, &doubters, Route::AllLinks, RingMessage::Check { number: check.number, joint });
        }
        if let Some(sequencer) = &mut self.sequencer {
            sequencer.check = Some(check);
        }
        false
    }

    fn receipt(&self, position: usize, batch: u64, outcomes: Vec<Outcome>) -> (NodeId, Receipt) {
        let member = self.view.ring.members[position];
        (member.id, Receipt { incarnation: member.incarnation, batch, outcomes })
    }

    fn finish_batch(&mut self, now: BootTime, position: usize, batch: u64, outcome: Outcome) -> bool {
        let receipts = vec![self.receipt(position, batch, vec![outcome])];
        self.make_step(now, Step { receipts, ..Step::default() }, true)
    }

    fn serve_queue(&mut self, now: BootTime) -> bool {
        let (Some(sequencer), Some(record)) = (&mut self.sequencer, self.electorate.replica.record()) else {
            return false;
        };
        let members = &self.view.ring.members;
        // An earlier ring may have done it already.
        sequencer.queue.retain(|(position, batch)| {
            let member = members[*position];
            !record
                .receipts
                .get(&member.id)
                .is_some_and(|it| it.incarnation == member.incarnation && it.batch >= batch.number)
        });
        let (mut draft, mut decided, mut bytes) = (Draft::new(record), Vec::new(), 0);
        while bytes < STEP_BYTES
            && let Some((position, batch)) = sequencer.queue.pop_front()
        {
            match batch.work {
                Work::Writes(writes) => {
                    bytes += writes.iter().map(writes::weight).sum::<usize>();
                    decided.push((
                        position,
                        batch.number,
                        writes.into_iter().map(|write| draft.decide(write)).collect(),
                    ));
                }
                Work::Edit(edit) if decided.is_empty() => return self.serve_edit(now, position, batch.number, &edit),
                Work::RotateKey(key) if decided.is_empty() => {
                    return self.serve_rotation(now, position, batch.number, key);
                }
                Work::Edit(_) | Work::RotateKey(_) => {
                    sequencer.queue.push_front((position, batch));
                    break;
                }
            }
        }
        let writes = draft.writes;
        let receipts: Vec<_> =
            decided.into_iter().map(|(position, batch, outcomes)| self.receipt(position, batch, outcomes)).collect();
        !receipts.is_empty() && self.make_step(now, Step { writes, receipts, ..Step::default() }, true)
    }

    fn serve_edit(&mut self, now: BootTime, position: usize, batch: u64, edit: &Edit) -> bool {
        let outcome = match self.edited_roll(edit) {
            Ok(roll) if roll == self.view.rules.roll => Outcome::Done(Vec::new()),
            Ok(roll) => {
                self.begin_check(now, roll, Some((position, batch)));
                return true;
            }
            Err(refusal) => Outcome::Refused(refusal),
        };
        self.finish_batch(now, position, batch, outcome)
    }

    pub(super) fn edited_roll(&self, edit: &Edit) -> Result<Roll, Refusal> {
        let (rules, ring) = (&self.view.rules, &self.view.ring);
        if let Edit::Remove { id } = edit {
            if rules.removed.contains(id) {
                return Ok(rules.roll.clone());
            }
            let seat = self.sequencer.as_ref().zip(ring.position(*id)).map(|(sequencer, at)| &sequencer.seats[at]);
            if seat.and_then(|seat| seat.progress.as_ref()).is_some_and(|progress| progress.wishes.leaving) {
                return Err(InProgress.because(format!("in progress: node {id} is leaving already")));
            }
        }
        edit::apply(&rules.roll, edit, &ring.ids().filter(|id| !rules.removed.contains(id)).collect::<Vec<_>>())
    }

    fn serve_rotation(&mut self, now: BootTime, position: usize, batch: u64, new: totem::Key) -> bool {
        let Some(keys) = self.electorate.replica.record().map(|record| record.keys.clone()) else { return false };
        let (old, _) = self.keys_in_force();
        let outcome = if keys.is_rotating() {
            Outcome::Refused(InProgress.because("in progress: a key rotation is under way already"))
        } else if old == new {
            Outcome::Done(Vec::new())
        } else if keys.was_used(&new) {
            Outcome::Refused(Invalid.because("the cluster has used that key before; make a new one"))
        } else {
            let done = Outcome::Done(vec![format!("key: {} -> {}", old.id(), new.id())]);
            let receipts = vec![self.receipt(position, batch, vec![done])];
            return self.make_step(
                now,
                Step { keys: Some(keys.offering(old, new)), receipts, ..Step::default() },
                false,
            );
        };
        self.finish_batch(now, position, batch, outcome)
    }
}
