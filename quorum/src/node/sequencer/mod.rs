//! The representative's part in keeping the record: making entries, one at a time, and seeing each committed.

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
use crate::record::{LogEntry, Record};
use crate::replica::Replica;
use crate::rules::{Rules, RulesData};
use crate::tally::Tally;
use crate::version::RecordVersion;
use crate::voter_set::VoterSet;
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
    Apply(Arc<LogEntry>),
    Commit(RecordVersion),
    /// Nothing, but the sequencer has more to do.
    Continue,
}

enum State {
    /// Free to make the next entry.
    Idle,
    /// A log entry is applied here, and not yet committed.
    Replicating { tally: Tally, scope: Scope },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    /// The entry commits once members that pass the tally have it on disk.
    Quorum,
    /// It changes voters, options or keys, so every member must have applied it too.
    Cluster,
}

pub struct Sequencer {
    ring: Arc<Ring>,
    state: State,
    followers: Followers,
    queue: BatchQueue,
    checkpoints: Checkpoints,
    /// A change of voters that waits for every member to confirm that it would keep its lease. Writes go on meanwhile.
    check: Option<Box<LeaseCheck>>,
    last_check: u64,
    /// A change is due, and begins once every member has come this far. Writes go on meanwhile.
    change_awaits: Option<RecordVersion>,
    /// The last entry that may have brought some member other keys.
    keys_as_of: RecordVersion,
    /// Why the edit that all members have was last refused, so that the log says it once.
    edit_refused: Option<Refusal>,
    /// The marks by which the record is to overrule a force on another side.
    overruling: Option<Vec<u64>>,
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
            check: None,
            last_check: 0,
            change_awaits: None,
            keys_as_of: RecordVersion::default(),
            edit_refused: None,
            overruling: None,
            upkeep_at: now,
            resend_at: now,
            has_news: true,
            commit_unannounced: false,
        }
    }

    pub fn handle_batch(&mut self, position: usize, batch: Batch) {
        self.has_news |= self.queue.push(position, self.ring.members[position], batch);
    }

    /// False if it has been told already.
    pub fn overrule(&mut self, marks: Vec<u64>) -> bool {
        self.has_news = true;
        self.overruling.replace(marks).is_none()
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
            let answer = RingMessage::Committed { version: replica.committed(), acknowledges: Some(progress.serial) };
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
            return self.first_entry(inputs, outbox);
        }
        if !std::mem::take(&mut self.has_news) && now < self.deadline() {
            return None;
        }
        let decision = match &mut self.state {
            State::Idle => self.next_entry(inputs, outbox),
            State::Replicating { .. } => self.try_commit(inputs.replica.version()),
        };
        match decision {
            Some(_) => self.has_news = true,
            None => self.update_followers(inputs, outbox),
        }
        decision
    }

    /// The first entry of a ring puts its own sequence on the newest record, so that no other can come back to life.
    fn first_entry(&mut self, inputs: &Inputs<'_>, outbox: &mut Outbox) -> Option<Decision> {
        let Inputs { situation, view, replica, .. } = *inputs;
        let (ring, rules, have) = (view.ring(), view.rules(), replica.version());
        // A force may have founded the record since the ring was judged.
        if !rules.founded && have.epoch == 0 {
            self.state = State::Replicating { tally: view.tally_of(rules.voter_sets()), scope: Scope::Cluster };
            return Some(Decision::Found(Box::new(Record::new(RecordVersion::default().next_in(ring), rules.clone()))));
        }
        if have != view.verdict().version {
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
        // Every member got the rules with the ring, so this entry need not wait for them all.
        Some(self.begin_entry(inputs, LogEntry { rules, ..LogEntry::default() }, Scope::Quorum))
    }

    /// Finishes a founding or a change that is half made; then does the ring's own upkeep; then serves clients.
    fn next_entry(&mut self, inputs: &Inputs<'_>, outbox: &mut Outbox) -> Option<Decision> {
        let rules = inputs.view.rules();
        if !rules.founded {
            return Some(self.change_rules(inputs, rules.edited(|it| it.founded = true)));
        }
        // The count of forces rises only once the marks have committed. So a ring that lacks the entry which raises it
        // makes its own before any other, and loses nothing to a copy that has it.
        let version = RecordVersion { epoch: rules.forced.len() as u32, ..RecordVersion::default() };
        if version.epoch > inputs.replica.version().epoch {
            return Some(self.begin_entry(inputs, LogEntry { version, ..LogEntry::default() }, Scope::Cluster));
        }
        if let Some(check) = &mut self.check {
            let result = check.tend(inputs, &self.followers, outbox);
            if let Some(decision) = self.conclude_check(inputs, result) {
                return Some(decision);
            }
        }
        let may_change = self.may_change(inputs);
        if may_change && let Some(decision) = self.own_change(inputs, outbox) {
            return Some(decision);
        }
        if let Some(checkpoint) = self.checkpoints.poll(inputs, &self.followers, inputs.replica.record()?) {
            let entry = LogEntry { checkpoint: Some(checkpoint), ..LogEntry::default() };
            return Some(self.begin_entry(inputs, entry, Scope::Quorum));
        }
        Some(match self.queue.propose(inputs, &self.followers, may_change)? {
            Proposal::Attributes(entry) => self.begin_entry(inputs, entry, Scope::Quorum),
            Proposal::Keys(entry) => self.begin_entry(inputs, entry, Scope::Cluster),
            Proposal::VoterSet(voter_set, batch) => self.begin_check(inputs, voter_set, Some(batch)),
        })
    }

    /// A change needs every member, and holds up the writes behind it. So it first lets the members catch up with the
    /// record as it was when the change fell due.
    fn may_change(&mut self, inputs: &Inputs<'_>) -> bool {
        let is_due = inputs.view.rules().next.is_some()
            || self.overruling.is_some()
            || inputs.situation.now >= self.upkeep_at
            || self.queue.has_change();
        if is_due && self.check.is_none() {
            self.change_awaits.get_or_insert(inputs.replica.version());
        }
        self.change_awaits.take_if(|version| self.followers.all(|_, it| it.applied >= *version)).is_some()
    }

    /// Whether a change waits for some member that is being sent what it lacks.
    pub fn awaits_transfer(&self, situation: Situation, totem: &Totem<Electorate>) -> bool {
        let is_under_way = matches!(self.state, State::Replicating { scope: Scope::Cluster, .. });
        let moves = |id| situation.now < totem.transfer_moved_at(id) + timing::transfer_pause(situation.timeout);
        (is_under_way || self.change_awaits.is_some()) && self.ring.ids().any(moves)
    }

    /// The changes that no client has asked for just now.
    fn own_change(&mut self, inputs: &Inputs<'_>, outbox: &mut Outbox) -> Option<Decision> {
        let rules = inputs.view.rules();
        if rules.next.is_some() {
            return Some(self.change_rules(inputs, rules.edited(|it| self.finish_change(inputs.view, it))));
        }
        if let Some(marks) = self.overruling.take().filter(|marks| marks.starts_with(&rules.forced)) {
            return Some(self.change_rules(inputs, rules.edited(|it| it.forced = marks)));
        }
        let record = inputs.replica.record().filter(|_| inputs.situation.now >= self.upkeep_at)?;
        Some(self.do_upkeep(inputs, record, outbox))
    }

    /// New voters with too few bound disks commit only all together, so all have the record by now. Left unbound, they
    /// could never form a ring without the old ones.
    fn finish_change(&self, view: &RingView, rules: &mut RulesData) {
        if let Some(next) = rules.next.as_mut().filter(|next| !view.tally_of([&**next]).bound_members_pass(|_| true)) {
            for (position, id) in self.ring.ids().enumerate() {
                let stored = self.followers.progress(position).filter(|it| it.on_disk.is_of(self.ring.id));
                stored.into_iter().for_each(|it| next.bind(id, it.disk));
            }
        }
        rules.finish_change(&self.ring);
    }

    fn change_rules(&mut self, inputs: &Inputs<'_>, rules: Rules) -> Decision {
        self.begin_entry(inputs, LogEntry { rules: Some(rules), ..LogEntry::default() }, Scope::Cluster)
    }

    fn begin_entry(&mut self, inputs: &Inputs<'_>, entry: LogEntry, scope: Scope) -> Decision {
        let base = inputs.replica.version();
        let version = RecordVersion { epoch: base.epoch.max(entry.version.epoch), ..base.next_in(&self.ring) };
        let rules = entry.rules.as_ref().unwrap_or(inputs.view.rules());
        let tally = inputs.view.tally_of(rules.voter_sets());
        if entry.checkpoint.is_none() {
            self.checkpoints.note_change(version);
        }
        self.state = State::Replicating { tally, scope };
        (self.commit_unannounced, self.has_news) = (false, true);
        if scope == Scope::Cluster || !base.is_of(self.ring.id) {
            (self.upkeep_at, self.keys_as_of) = (inputs.situation.now, version);
        }
        Decision::Apply(Arc::new(LogEntry { base, version, ..entry }))
    }

    fn update_followers(&mut self, inputs: &Inputs<'_>, outbox: &mut Outbox) {
        if std::mem::take(&mut self.commit_unannounced) {
            let others = self.ring.ids().filter(|id| *id != inputs.view.me()).collect();
            let message = RingMessage::Committed { version: inputs.replica.committed(), acknowledges: None };
            outbox.send_in_ring(self.ring.id, others, Route::Working, message);
        }
        self.resend_at = self.followers.send_updates(inputs, outbox);
    }

    fn try_commit(&mut self, version: RecordVersion) -> Option<Decision> {
        let State::Replicating { tally, scope } = &self.state else { return None };
        let applied = *scope == Scope::Quorum || self.followers.all(|_, it| it.applied == version);
        let on_disk = |at: usize| self.followers.progress(at).is_some_and(|it| it.on_disk == version);
        if !applied || !tally.commits(on_disk) {
            return None;
        }
        (self.state, self.commit_unannounced) = (State::Idle, true);
        Some(Decision::Commit(version))
    }

    /// The changes that nobody asks for, the stages of a key rotation, and letting stopping members go.
    fn do_upkeep(&mut self, inputs: &Inputs<'_>, record: &Record, outbox: &mut Outbox) -> Decision {
        let (now, window) = (inputs.situation.now, record.rules.voter_set.options.last_man_standing);
        let window_ends_at = window.map_or(BootTime::NEVER, |window| inputs.view.entered_at() + window);
        self.upkeep_at = if now < window_ends_at { window_ends_at } else { BootTime::NEVER };
        let Some(members) = self.followers.progress_of_all() else { return Decision::Continue };
        let due = upkeep::due(&record.rules, &self.ring, &members, now >= window_ends_at, inputs.file.governs());
        if let Some(voter_set) = due {
            return self.begin_check(inputs, voter_set, None);
        }
        match agreed_voter_set(inputs, &members) {
            Ok(Some(voter_set)) => return self.begin_check(inputs, voter_set, None),
            Err(refusal) if self.edit_refused.as_ref() != Some(&refusal) => {
                outbox.warn(format!("every member's file has an edit, but it cannot apply: {refusal}"));
                self.edit_refused = Some(refusal);
            }
            Ok(None) | Err(_) => {}
        }
        if let Some(level) = upkeep::higher_feature_level(&record.rules, &self.ring, &members) {
            return self.change_rules(inputs, record.rules.edited(|rules| rules.feature_level = level));
        }
        if let Some(keys) = record.keys.next_stage().filter(|_| members.iter().all(|it| it.on_disk >= self.keys_as_of))
        {
            return self.begin_entry(inputs, LogEntry { keys: Some(keys), ..LogEntry::default() }, Scope::Cluster);
        }
        let stopping = self.ring.ids().zip(members).filter(|(_, it)| it.wishes.stopping);
        let stopping: Vec<NodeId> = stopping.map(|(id, _)| id).collect();
        if !stopping.is_empty() {
            self.update_followers(inputs, outbox);
            outbox.send_in_ring(self.ring.id, stopping, Route::AllLinks, RingMessage::MayStop);
        }
        Decision::Continue
    }

    fn begin_check(&mut self, inputs: &Inputs<'_>, voter_set: VoterSet, asked_by: Option<BatchId>) -> Decision {
        self.last_check += 1;
        self.check = Some(Box::new(LeaseCheck::new(inputs.situation, self.last_check, voter_set, asked_by)));
        Decision::Continue
    }

    fn conclude_check(&mut self, inputs: &Inputs<'_>, result: CheckResult) -> Option<Decision> {
        self.check.take_if(|_| !matches!(result, CheckResult::Pending));
        match result {
            CheckResult::Pending => None,
            CheckResult::Passed(entry) => Some(self.begin_entry(inputs, entry, Scope::Cluster)),
            CheckResult::Failed(refusal) => {
                self.upkeep_at = inputs.situation.now + timing::upkeep_retry(inputs.situation.timeout);
                Some(refusal.map_or(Decision::Continue, |entry| self.begin_entry(inputs, entry, Scope::Quorum)))
            }
        }
    }

    /// This node did not run for that long, which is no fault of the members'.
    pub fn excuse(&mut self, span: Duration) {
        self.followers.excuse(span);
    }

    /// The log must keep the entries that follow on this version.
    pub fn oldest_unsent(&self) -> Option<RecordVersion> {
        self.followers.oldest_unsent()
    }

    pub fn deadline(&self) -> BootTime {
        let change_at = match &self.check {
            Some(check) => check.deadline(),
            None if self.change_awaits.is_none() => self.upkeep_at,
            None => BootTime::NEVER,
        };
        self.resend_at.min(match self.state {
            State::Idle => change_at.min(self.checkpoints.deadline()),
            State::Replicating { .. } => BootTime::NEVER,
        })
    }
}

/// The voter set with the edits that every member has, if there are any.
fn agreed_voter_set(inputs: &Inputs<'_>, members: &[&Progress]) -> Result<Option<VoterSet>, Refusal> {
    let agreed = host_file::agreed(members.iter().filter(|it| !it.abstains).map(|it| &it.edits[..]));
    let voter_set = &inputs.view.rules().voter_set;
    if agreed.is_empty() {
        return Ok(None);
    }
    let base = Box::new(voter_set.settings());
    let file = Box::new(inputs.file.applied(&base, |edit, _| agreed.contains(&edit)));
    inputs.view.edited_voter_set(&Edit::Reload { base, file }).map(|edited| (edited != *voter_set).then_some(edited))
}
