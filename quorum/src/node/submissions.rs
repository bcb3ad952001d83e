//! Getting clients' changes into the record: one batch at a time, resent until its receipt is committed.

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

#[derive(Default)]
pub struct Submissions {
    queue: VecDeque<(RequestId, Work)>,
    queued_bytes: usize,
    in_flight: Option<InFlight>,
    last_batch: u64,
}

impl Submissions {
    pub fn push_change(&mut self, id: RequestId, work: Work, situation: Situation) -> Result<(), Refusal> {
        situation.check_changeable()?;
        if self.queue.len() >= MAX_QUEUED || self.queued_bytes >= MAX_QUEUED_BYTES {
            return Err(Busy.because("too many changes are waiting; try again"));
        }
        self.queued_bytes += weight(&work);
        self.queue.push_back((id, work));
        Ok(())
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_none() && self.queue.is_empty()
    }

    /// The batch that is due to go to the sequencer, for the first time or again.
    pub fn poll_batch(&mut self, situation: Situation, outbox: &mut Outbox) -> Option<(Batch, Route)> {
        let now = situation.now;
        if let Err(refusal) = situation.check_changeable() {
            let cause = if situation.quorate { "the other node of the pair was lost" } else { "quorum was lost" };
            self.fail_all(cause, &refusal, outbox);
        } else if self.in_flight.as_ref().is_some_and(|it| now >= it.gives_up_at) {
            let refusal = NoQuorum.because("too few nodes are storing changes; `quorumctl status` shows sick disks");
            self.fail_all("too few nodes stored it in time (`quorumctl status` shows sick disks)", &refusal, outbox);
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

    /// Answers the batch in flight, if the committed record holds its receipt.
    pub fn handle_commit(&mut self, me: Member, replica: &Replica, outbox: &mut Outbox) {
        assert!(replica.is_committed(), "an uncommitted change would be acknowledged");
        let Some(record) = replica.record() else { return };
        let Some(receipt) = record.receipts.get(&me.id).filter(|it| it.incarnation == me.incarnation) else { return };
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

    /// A new ring has a new sequencer, which needs the batch at once.
    pub fn begin_ring(&mut self) {
        if let Some(in_flight) = &mut self.in_flight {
            in_flight.resend_at = None;
        }
    }

    pub fn deadline(&self) -> BootTime {
        let next = |it: &InFlight| it.resend_at.unwrap_or(BootTime::NEVER).min(it.gives_up_at);
        self.in_flight.as_ref().map_or(BootTime::NEVER, next)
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
