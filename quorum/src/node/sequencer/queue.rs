//! The batches that wait at the sequencer, and deciding what becomes of each.

use std::collections::VecDeque;

use totem::{Key, Member, NodeId};

use super::Inputs;
use super::followers::Followers;
use crate::Refusal;
use crate::RefusalKind::{InProgress, Invalid};
use crate::message::{Batch, Edit, Work};
use crate::node::operator::rotation;
use crate::record::{LogEntry, Outcome, Receipt, Record};
use crate::voter_set::VoterSet;
use crate::writes::{self, Draft};

/// A log entry stops taking in batches at this size.
const ENTRY_BYTES: usize = 1 << 20;

/// Names one batch of one run of a node.
#[derive(Clone, Copy)]
pub struct BatchId {
    member: Member,
    number: u64,
    of_change: bool,
}

impl BatchId {
    pub fn receipt(self, outcomes: Vec<Outcome>) -> (NodeId, Receipt) {
        (
            self.member.id,
            Receipt { incarnation: self.member.incarnation, batch: self.number, outcomes, of_change: self.of_change },
        )
    }

    /// A log entry that only gives this batch its outcome.
    pub fn closing_entry(self, outcome: Outcome) -> LogEntry {
        LogEntry { receipts: vec![self.receipt(vec![outcome])], ..LogEntry::default() }
    }

    fn is_done_in(self, record: &Record) -> bool {
        record.receipt(self.member, self.of_change).is_some_and(|it| it.batch >= self.number)
    }
}

/// What the batches at the head of the queue come to.
pub enum Proposal {
    /// It changes attributes and receipts only.
    Attributes(LogEntry),
    Keys(LogEntry),
    /// New voters or options, which need a lease check first.
    VoterSet(VoterSet, BatchId),
}

pub struct BatchQueue {
    /// At most one of writes and one change for each member.
    waiting: VecDeque<(BatchId, Work)>,
    /// By position: the numbers of the newest batch of writes and the newest change taken in.
    newest: Vec<[u64; 2]>,
}

impl BatchQueue {
    pub fn new(members: usize) -> Self {
        Self { waiting: VecDeque::new(), newest: vec![[0; 2]; members] }
    }

    /// False for a repeat.
    pub fn push(&mut self, position: usize, member: Member, batch: Batch) -> bool {
        let id = BatchId { member, number: batch.number, of_change: batch.work.is_change() };
        let newest = &mut self.newest[position][usize::from(id.of_change)];
        if id.number <= *newest {
            return false;
        }
        *newest = id.number;
        self.waiting.retain(|(other, _)| (other.member.id, other.of_change) != (member.id, id.of_change));
        self.waiting.push_back((id, batch.work));
        true
    }

    pub fn has_change(&self) -> bool {
        self.waiting.iter().any(|(id, _)| id.of_change)
    }

    /// Takes one edit or rotation if it `may_change`, or else as many batches of writes as fit in a log entry.
    pub fn propose(&mut self, inputs: &Inputs<'_>, followers: &Followers, may_change: bool) -> Option<Proposal> {
        let record = inputs.replica.record()?;
        // An earlier ring may have done it already.
        self.waiting.retain(|(id, _)| !id.is_done_in(record));
        let next = self.waiting.iter().position(|(id, _)| may_change || !id.of_change)?;
        Some(match self.waiting.remove(next)? {
            (id, Work::Edit(edit)) => match edited_voter_set(&edit, inputs, followers) {
                Ok(voter_set) if voter_set != inputs.view.rules().voter_set => Proposal::VoterSet(voter_set, id),
                Ok(_) => Proposal::Attributes(id.closing_entry(Outcome::Done(Vec::new()))),
                Err(refusal) => Proposal::Attributes(id.closing_entry(Outcome::Refused(refusal))),
            },
            (id, Work::RotateKey(new)) => rotation(id, inputs, new, record),
            first @ (_, Work::Writes(_)) => {
                self.waiting.push_front(first);
                Proposal::Attributes(self.decide_writes(record))
            }
        })
    }

    fn decide_writes(&mut self, record: &Record) -> LogEntry {
        let (mut draft, mut receipts, mut bytes) = (Draft::new(record), Vec::new(), 0);
        while bytes < ENTRY_BYTES
            && let Some(next) = self.waiting.iter().position(|(id, _)| !id.of_change)
            && let Some((id, Work::Writes(writes))) = self.waiting.remove(next)
        {
            bytes += writes.iter().map(writes::weight).sum::<usize>();
            receipts.push(id.receipt(writes.into_iter().map(|write| draft.decide(write)).collect()));
        }
        LogEntry { writes: draft.writes, receipts, ..LogEntry::default() }
    }
}

fn edited_voter_set(edit: &Edit, inputs: &Inputs<'_>, followers: &Followers) -> Result<VoterSet, Refusal> {
    let view = inputs.view;
    if let Edit::Remove { id } = edit {
        if view.rules().removed.contains(id) {
            return Ok(view.rules().voter_set.clone());
        }
        if view.ring().position(*id).and_then(|at| followers.progress(at)).is_some_and(|it| it.wishes.leaving) {
            return Err(InProgress.because(format!("in progress: node {id} is leaving already")));
        }
    }
    view.edited_voter_set(edit)
}

fn rotation(id: BatchId, inputs: &Inputs<'_>, new: Key, record: &Record) -> Proposal {
    let old = inputs.keyring.sealing(inputs.replica);
    let outcome = if record.keys.is_rotating() {
        Outcome::Refused(InProgress.because("in progress: a key rotation is under way already"))
    } else if let Err(refusal) = rotation::check_no_removal(&record.rules) {
        Outcome::Refused(refusal)
    } else if *old == new {
        Outcome::Done(Vec::new())
    } else if record.keys.was_used(&new) && !inputs.keyring.allows_reuse() {
        Outcome::Refused(Invalid.because("the cluster has used that key before; make a new one"))
    } else {
        let entry = id.closing_entry(Outcome::Done(vec![format!("key: {} -> {}", old.id(), new.id())]));
        return Proposal::Keys(LogEntry { keys: Some(record.keys.offering(old.clone(), new)), ..entry });
    };
    Proposal::Attributes(id.closing_entry(outcome))
}
