//! Getting clients' changes into the record: in batches, each resent until its receipt is committed.

use std::collections::VecDeque;

use totem::{BootTime, Member, Route};

use super::outbox::Outbox;
use super::situation::Situation;
use crate::RefusalKind::{Busy, NoQuorum, Unknown};
use crate::message::{Batch, Work};
use crate::record::{Outcome, Receipt, Record};
use crate::replica::Replica;
use crate::{Answer, Refusal, Reply, RequestId, timing, writes};

const MAX_QUEUED: usize = 16_384;
const MAX_QUEUED_BYTES: usize = 32 << 20;
const BATCH_REQUESTS: usize = 1024;
const BATCH_BYTES: usize = 512 << 10;

struct InFlight {
    batch: Batch,
    requesters: Vec<RequestId>,
    gives_up_at: BootTime,
    /// `None` until it has been sent in this ring.
    resend_at: Option<BootTime>,
}

/// Writes have a queue of their own, since a change may wait long for a slow member.
#[derive(Default)]
pub struct Submissions {
    writes: Queue,
    changes: Queue,
}

impl Submissions {
    pub fn push(&mut self, id: RequestId, work: Work, situation: Situation) -> Result<(), Refusal> {
        let queue = if work.is_change() { &mut self.changes } else { &mut self.writes };
        queue.push(id, work, situation)
    }

    pub fn is_idle(&self) -> bool {
        self.writes.is_idle() && self.changes.is_idle()
    }

    pub fn awaits_change(&self) -> bool {
        !self.changes.is_idle()
    }

    /// A batch that is due to go to the sequencer, for the first time or again.
    pub fn poll_batch(&mut self, situation: Situation, outbox: &mut Outbox) -> Option<(Batch, Route)> {
        self.changes.poll_batch(situation, outbox).or_else(|| self.writes.poll_batch(situation, outbox))
    }

    /// Answers the batches whose receipts the committed record holds.
    pub fn handle_commit(&mut self, me: Member, replica: &Replica, outbox: &mut Outbox) {
        assert!(replica.is_committed(), "an uncommitted change would be acknowledged");
        let Some(record) = replica.record() else { return };
        self.writes.handle_commit(me, record, outbox);
        self.changes.handle_commit(me, record, outbox);
    }

    /// A new ring has a new sequencer, which needs the batches at once.
    pub fn begin_ring(&mut self) {
        self.writes.in_flight.iter_mut().chain(&mut self.changes.in_flight).for_each(|it| it.resend_at = None);
    }

    pub fn deadline(&self) -> BootTime {
        let next = |it: &InFlight| it.resend_at.unwrap_or(BootTime::NEVER).min(it.gives_up_at);
        self.writes.in_flight.iter().chain(&self.changes.in_flight).map(next).min().unwrap_or(BootTime::NEVER)
    }
}

/// It has one batch under way at a time.
#[derive(Default)]
struct Queue {
    queue: VecDeque<(RequestId, Work)>,
    queued_bytes: usize,
    in_flight: Option<InFlight>,
    last_batch: u64,
}

impl Queue {
    fn push(&mut self, id: RequestId, work: Work, situation: Situation) -> Result<(), Refusal> {
        situation.check_changeable()?;
        if self.queue.len() >= MAX_QUEUED || self.queued_bytes >= MAX_QUEUED_BYTES {
            return Err(Busy.because("too many changes are waiting; try again"));
        }
        self.queued_bytes += weight(&work);
        self.queue.push_back((id, work));
        Ok(())
    }

    fn is_idle(&self) -> bool {
        self.in_flight.is_none() && self.queue.is_empty()
    }

    fn poll_batch(&mut self, situation: Situation, outbox: &mut Outbox) -> Option<(Batch, Route)> {
        let now = situation.now;
        if let Err(refusal) = situation.check_changeable() {
            let cause = if situation.quorate { "the other node of the pair was lost" } else { "quorum was lost" };
            self.fail_all(cause, &refusal, outbox);
        } else if let Some(late) = self.in_flight.as_ref().filter(|it| now >= it.gives_up_at) {
            let cause = match late.batch.work.is_change() {
                true => {
                    "some member did not store it in time (`quorumctl status` shows sick disks, and who catches up)"
                }
                false => "too few nodes stored it in time (`quorumctl status` shows sick disks)",
            };
            let refusal = NoQuorum.because("too few nodes are storing changes; `quorumctl status` shows sick disks");
            self.fail_all(cause, &refusal, outbox);
        } else if self.in_flight.is_none() {
            self.in_flight = self.next_batch(situation);
        }
        let due = self.in_flight.as_mut().filter(|it| it.resend_at.is_none_or(|at| now >= at))?;
        let repeated = due.resend_at.replace(now + timing::resend(situation.timeout)).is_some();
        Some((due.batch.clone(), if repeated { Route::AllLinks } else { Route::Working }))
    }

    /// Takes the first piece of work, and with a write all the writes that follow it.
    fn next_batch(&mut self, situation: Situation) -> Option<InFlight> {
        let (requester, mut work) = self.queue.pop_front()?;
        let (mut requesters, mut bytes) = (vec![requester], weight(&work));
        while let Work::Writes(taken) = &mut work
            && let Some((_, next @ Work::Writes(_))) = self.queue.front()
            && requesters.len() < BATCH_REQUESTS
            && bytes < BATCH_BYTES
        {
            bytes += weight(next);
            if let Some((requester, Work::Writes(more))) = self.queue.pop_front() {
                requesters.push(requester);
                taken.extend(more);
            }
        }
        self.queued_bytes -= bytes;
        self.last_batch += 1;
        let batch = Batch { number: self.last_batch, work };
        Some(InFlight { batch, requesters, gives_up_at: situation.request_deadline(), resend_at: None })
    }

    fn handle_commit(&mut self, me: Member, record: &Record, outbox: &mut Outbox) {
        let receipt = self.in_flight.as_ref().and_then(|it| record.receipt(me, it.batch.work.is_change()));
        let Some(receipt) = receipt else { return };
        let Some(done) = self.in_flight.take_if(|it| is_complete(&it.batch, receipt, record)) else { return };
        let mut outcomes = receipt.outcomes.iter().cloned();
        done.requesters.into_iter().for_each(|id| outbox.answer(id, answer(outcomes.next())));
    }

    /// A change that was sent may yet take effect, which `cause` explains. The rest get `refusal`.
    fn fail_all(&mut self, cause: &str, refusal: &Refusal, outbox: &mut Outbox) {
        let unknown =
            Unknown.because(format!("{cause}; the change may yet take effect, so check before you repeat it"));
        let sent = self.in_flight.take().into_iter().flat_map(|it| it.requesters).map(|it| (it, &unknown));
        let all = sent.chain(self.queue.drain(..).map(|(id, _)| (id, refusal)));
        all.for_each(|(id, refusal)| outbox.answer(id, Err(refusal.clone())));
        self.queued_bytes = 0;
    }
}

fn weight(work: &Work) -> usize {
    match work {
        Work::Writes(all) => all.iter().map(writes::weight).sum(),
        Work::Edit(_) | Work::RotateKey(_) => BATCH_BYTES,
    }
}

/// An edit or a rotation has its receipt from its first entry, and is complete with its last.
fn is_complete(batch: &Batch, receipt: &Receipt, record: &Record) -> bool {
    batch.number == receipt.batch
        && match batch.work {
            Work::Writes(_) => true,
            Work::Edit(_) => record.rules.next.is_none(),
            Work::RotateKey(_) => !record.keys.is_rotating() || matches!(receipt.outcomes[..], [Outcome::Refused(_)]),
        }
}

fn answer(outcome: Option<Outcome>) -> Answer {
    match outcome {
        Some(Outcome::Written { revision }) => Ok(Reply::Written { revision }),
        Some(Outcome::Done(lines)) => Ok(Reply::Done(lines)),
        Some(Outcome::Refused(refusal)) => Err(refusal),
        None => Err(Unknown.because("the representative did not say what became of it")),
    }
}
