//! The representative's part in keeping the record: making steps, one at a time, and seeing each committed.

mod checkpoints;
mod followers;
mod lease_check;
mod queue;

use std::sync::Arc;
use std::time::Duration;

use checkpoints::Checkpoints;
use followers::Followers;
use lease_check::{CheckResult, LeaseCheck};
use queue::{BatchId, BatchQueue, Proposal};
use totem::{BootTime, NodeId, Ring, Route, Totem};

use super::keyring::Keyring;
use super::outbox::Outbox;
use super::situation::Situation;
use super::view::RingView;
use crate::electorate::Electorate;
use crate::host_file::{self, HostFile};
use crate::message::{Batch, Edit, Progress, RingMessage};
use crate::record::{Record, Step};
use crate::replica::Replica;
use crate::roll::Roll;
use crate::rules::Rules;
use crate::stamp::Stamp;
use crate::tally::Tally;
use crate::{Refusal, timing, upkeep};

/// What the sequencer reads.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub situation: Situation,
    pub view: &'a RingView,
    pub replica: &'a Replica,
    pub keyring: &'a Keyring,
    pub file: &'a HostFile,
    pub totem: &'a Totem<Electorate>,
}

/// What the node must do to its own record before it asks the sequencer again.
pub enum Decision {
    /// Take this as the first record of a new cluster.
    Found(Box<Record>),
    Apply(Arc<Step>),
    Commit(Stamp),
    /// Nothing, but the sequencer has more to do.
    Continue,
}

enum State {
    /// Free to make the next step.
    Idle,
    /// A change of voters waits for every member to confirm that it would keep its lease.
    Checking(Box<LeaseCheck>),
    /// A step is applied here, and not yet committed.
    Replicating { tally: Tally, scope: Scope },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    /// The step need not wait for witnesses.
    Attributes,
    Cluster,
}

pub struct Sequencer {
    ring: Arc<Ring>,
    state: State,
    followers: Followers,
    queue: BatchQueue,
    checkpoints: Checkpoints,
    last_check: u64,
    /// Why the edit that all members have was last refused, so that the log says it once.
    edit_refused: Option<Refusal>,
    /// When to look again at whether the voters are due a change.
    upkeep_at: BootTime,
    resend_at: BootTime,
    /// Something has come in since it last looked.
    has_news: bool,
    /// The last commit is yet to be announced, unless the next update carries it.
    commit_unannounced: bool,
}

impl Sequencer {
    pub fn new(view: &RingView) -> Self {
        let (ring, now) = (view.ring().clone(), view.entered_at());
        Self {
            state: State::Idle,
            followers: Followers::new(ring.members.len(), view.rules().clone()),
            queue: BatchQueue::new(ring.members.len()),
            ring,
            checkpoints: Checkpoints::default(),
            last_check: 0,
            edit_refused: None,
            upkeep_at: now,
            resend_at: now,
            has_news: true,
            commit_unannounced: false,
        }
    }

    pub fn handle_batch(&mut self, position: usize, batch: Batch) {
        self.has_news |= self.queue.push(position, self.ring.members[position], batch);
    }

    /// A follower's report. A repeated one is answered with what is committed.
    pub fn handle_progress(
        &mut self,
        situation: Situation,
        position: usize,
        progress: Progress,
        replica: &Replica,
        outbox: &mut Outbox,
    ) {
        if progress.wants_answer {
            let answer = RingMessage::Committed { stamp: replica.committed(), acknowledges: Some(progress.serial) };
            outbox.send_in_ring(self.ring.id, vec![self.ring.members[position].id], Route::AllLinks, answer);
        }
        self.note_progress(situation, position, progress, replica);
    }

    fn note_progress(&mut self, situation: Situation, position: usize, progress: Progress, replica: &Replica) {
        let (now, ring) = (situation.now, self.ring.id);
        let for_upkeep = |it: &Progress| (it.wishes, it.introduction.is_some(), it.on_disk.is_of(ring));
        let Some(before) = self.followers.record(position, progress) else { return };
        let Some(new) = self.followers.progress(position) else { return };
        self.checkpoints.note_stored(now, situation.timeout, before.on_disk, new.on_disk);
        let has_changed = for_upkeep(&before) != for_upkeep(new) || before.edits != new.edits;
        if has_changed || new.wishes.stopping || replica.record().is_some_and(|it| it.keys.is_rotating()) {
            self.upkeep_at = self.upkeep_at.min(now);
        }
        self.has_news = true;
    }

    /// Does the next thing that is due, given this node's own progress. `None` when it must wait.
    pub fn poll(&mut self, inputs: &Inputs<'_>, own: Progress, outbox: &mut Outbox) -> Option<Decision> {
        let (now, position) = (inputs.situation.now, self.ring.position(inputs.view.me())?);
        if self.followers.progress(position) != Some(&own) {
            self.note_progress(inputs.situation, position, own, inputs.replica);
        }
        if !inputs.situation.adopted {
            return self.first_step(inputs, outbox);
        }
        if !std::mem::take(&mut self.has_news) && now < self.deadline() {
            return None;
        }
        let decision = match &mut self.state {
            State::Idle => self.next_step(inputs, outbox),
            State::Checking(check) => {
                let result = check.tend(inputs, &self.followers, outbox);
                self.conclude_check(inputs, result)
            }
            State::Replicating { .. } => self.try_commit(inputs.replica.stamp()),
        };
        match decision {
            Some(_) => self.has_news = true,
            None => self.update_followers(inputs, outbox),
        }
        decision
    }

    /// The first step of a ring puts its own sequence on the newest record, so that no other can come back to life.
    fn first_step(&mut self, inputs: &Inputs<'_>, outbox: &mut Outbox) -> Option<Decision> {
        let Inputs { situation, view, replica, .. } = *inputs;
        let (ring, rules, have) = (view.ring(), view.rules(), replica.stamp());
        // A force may have founded the record since the ring was judged.
        if !rules.founded && have.epoch == 0 {
            self.state = State::Replicating { tally: view.tally_of(rules.rolls()), scope: Scope::Cluster };
            return Some(Decision::Found(Box::new(Record::new(Stamp::default().next_in(ring), rules.clone()))));
        }
        if have != view.verdict().stamp {
            if situation.now >= self.resend_at {
                self.resend_at = situation.now + timing::refetch_record(situation.timeout);
                self.upkeep_at = BootTime::NEVER;
                outbox.send_in_ring(ring.id, vec![view.verdict().source], Route::AllLinks, RingMessage::Fetch { have });
            }
            return None;
        }
        // This ring passed without them, so they hold no lease.
        let gone = rules.departing.iter().any(|id| !ring.contains(*id));
        let rules = gone.then(|| rules.edited(|rules| rules.departing.retain(|id| ring.contains(*id))));
        Some(self.begin_step(inputs, Step { rules, ..Step::default() }, Scope::Cluster))
    }

    /// Finishes a founding or a change that is half made; then does the ring's own upkeep; then serves clients.
    fn next_step(&mut self, inputs: &Inputs<'_>, outbox: &mut Outbox) -> Option<Decision> {
        let rules = inputs.view.rules();
        if !rules.founded {
            return Some(self.change_rules(inputs, rules.edited(|it| it.founded = true)));
        }
        if rules.next.is_some() {
            return Some(self.change_rules(inputs, rules.edited(|it| it.finish_change(inputs.view.ring()))));
        }
        if inputs.situation.now >= self.upkeep_at {
            return Some(self.do_upkeep(inputs, inputs.replica.record()?, outbox));
        }
        if let Some(checkpoint) = self.checkpoints.poll(inputs, &self.followers, inputs.replica.record()?) {
            let step = Step { checkpoint: Some(checkpoint), ..Step::default() };
            return Some(self.begin_step(inputs, step, Scope::Attributes));
        }
        Some(match self.queue.propose(inputs, &self.followers)? {
            Proposal::Attributes(step) => self.begin_step(inputs, step, Scope::Attributes),
            Proposal::Keys(step) => self.begin_step(inputs, step, Scope::Cluster),
            Proposal::Roll(roll, batch) => self.begin_check(inputs, roll, Some(batch)),
        })
    }

    fn change_rules(&mut self, inputs: &Inputs<'_>, rules: Rules) -> Decision {
        self.begin_step(inputs, Step { rules: Some(rules), ..Step::default() }, Scope::Cluster)
    }

    fn begin_step(&mut self, inputs: &Inputs<'_>, step: Step, scope: Scope) -> Decision {
        let base = inputs.replica.stamp();
        let (stamp, rules) = (base.next_in(&self.ring), step.rules.as_ref().unwrap_or(inputs.view.rules()));
        let tally = inputs.view.tally_of(rules.rolls());
        if step.checkpoint.is_none() {
            self.checkpoints.note_change(stamp);
        }
        self.state = State::Replicating { tally, scope };
        (self.commit_unannounced, self.has_news) = (false, true);
        if scope == Scope::Cluster {
            self.upkeep_at = inputs.situation.now;
        }
        Decision::Apply(Arc::new(Step { base, stamp, ..step }))
    }

    fn update_followers(&mut self, inputs: &Inputs<'_>, outbox: &mut Outbox) {
        if std::mem::take(&mut self.commit_unannounced) {
            let others = self.ring.ids().filter(|id| *id != inputs.view.me()).collect();
            let message = RingMessage::Committed { stamp: inputs.replica.committed(), acknowledges: None };
            outbox.send_in_ring(self.ring.id, others, Route::Working, message);
        }
        self.resend_at = self.followers.send_updates(inputs, outbox);
    }

    /// A step commits when every member has applied it, and members that pass the tally have it on disk.
    fn try_commit(&mut self, stamp: Stamp) -> Option<Decision> {
        let State::Replicating { tally, scope } = &self.state else { return None };
        let excused = |at: usize| *scope == Scope::Attributes && self.ring.members[at].witness;
        let applied = self.followers.all(|at, it| it.applied == stamp || excused(at));
        let on_disk = |at: usize| self.followers.progress(at).is_some_and(|it| it.on_disk == stamp);
        if !applied || !tally.commits(on_disk) {
            return None;
        }
        (self.state, self.commit_unannounced) = (State::Idle, true);
        Some(Decision::Commit(stamp))
    }

    /// The changes that nobody asks for, the stages of a key rotation, and letting stopping members go.
    fn do_upkeep(&mut self, inputs: &Inputs<'_>, record: &Record, outbox: &mut Outbox) -> Decision {
        let (now, window) = (inputs.situation.now, record.rules.roll.options.last_man_standing);
        let window_ends_at = window.map_or(BootTime::NEVER, |window| inputs.view.entered_at() + window);
        self.upkeep_at = if now < window_ends_at { window_ends_at } else { BootTime::NEVER };
        let Some(members) = self.followers.progress_of_all() else { return Decision::Continue };
        if let Some(roll) = upkeep::due(&record.rules, &self.ring, &members, now >= window_ends_at) {
            return self.begin_check(inputs, roll, None);
        }
        match agreed_roll(inputs, &members) {
            Ok(Some(roll)) => return self.begin_check(inputs, roll, None),
            Err(refusal) if self.edit_refused.as_ref() != Some(&refusal) => {
                outbox.warn(format!("every member's file has an edit, but it cannot apply: {refusal}"));
                self.edit_refused = Some(refusal);
            }
            Ok(None) | Err(_) => {}
        }
        if let Some(level) = upkeep::higher_feature_level(&record.rules, &self.ring, &members) {
            return self.change_rules(inputs, record.rules.edited(|rules| rules.feature_level = level));
        }
        if let Some(keys) = record.keys.next_stage().filter(|_| members.iter().all(|it| it.on_disk == record.stamp)) {
            return self.begin_step(inputs, Step { keys: Some(keys), ..Step::default() }, Scope::Cluster);
        }
        let stopping = self.ring.ids().zip(members).filter(|(_, it)| it.wishes.stopping);
        let stopping: Vec<NodeId> = stopping.map(|(id, _)| id).collect();
        if !stopping.is_empty() {
            self.update_followers(inputs, outbox);
            outbox.send_in_ring(self.ring.id, stopping, Route::AllLinks, RingMessage::MayStop);
        }
        Decision::Continue
    }

    fn begin_check(&mut self, inputs: &Inputs<'_>, roll: Roll, asked_by: Option<BatchId>) -> Decision {
        self.last_check += 1;
        self.state = State::Checking(Box::new(LeaseCheck::new(inputs.situation, self.last_check, roll, asked_by)));
        Decision::Continue
    }

    fn conclude_check(&mut self, inputs: &Inputs<'_>, result: CheckResult) -> Option<Decision> {
        match result {
            CheckResult::Pending => None,
            CheckResult::Passed(step) => Some(self.begin_step(inputs, step, Scope::Cluster)),
            CheckResult::Failed(refusal) => {
                self.state = State::Idle;
                self.upkeep_at = inputs.situation.now + timing::upkeep_retry(inputs.situation.timeout);
                Some(refusal.map_or(Decision::Continue, |step| self.begin_step(inputs, step, Scope::Attributes)))
            }
        }
    }

    /// This node did not run for that long, which is no fault of the members'.
    pub fn excuse(&mut self, span: Duration) {
        self.followers.excuse(span);
    }

    pub fn deadline(&self) -> BootTime {
        self.resend_at.min(match &self.state {
            State::Idle => self.upkeep_at.min(self.checkpoints.deadline()),
            State::Checking(check) => check.deadline(),
            State::Replicating { .. } => BootTime::NEVER,
        })
    }
}

/// The roll with the edits that every member has, if there are any.
fn agreed_roll(inputs: &Inputs<'_>, members: &[&Progress]) -> Result<Option<Roll>, Refusal> {
    let (agreed, roll) = (host_file::agreed(members.iter().map(|it| &it.edits[..])), &inputs.view.rules().roll);
    if agreed.is_empty() {
        return Ok(None);
    }
    let base = Box::new(roll.settings());
    let file = Box::new(inputs.file.applied(&base, |edit, _| agreed.contains(&edit)));
    inputs.view.edited_roll(&Edit::Reload { base, file }).map(|edited| (edited != *roll).then_some(edited))
}
