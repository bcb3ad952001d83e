//! Getting clients' changes into the record: one batch at a time, resent until its receipt is committed.

use std::collections::VecDeque;

use totem::{BootTime, Route};

use super::Node;
use super::requests::Read;
use crate::RefusalKind::{Busy, NoQuorum, Unknown};
use crate::message::{Batch, RingMessage, Work};
use crate::record::Outcome;
use crate::{Reply, RequestId, writes};

const MAX_QUEUED: usize = 16_384;
const MAX_QUEUED_BYTES: usize = 32 << 20;
const BATCH_REQUESTS: usize = 1024;
const BATCH_BYTES: usize = 512 << 10;

/// Who waits for a piece of work.
enum Asker {
    Change(RequestId),
    /// A read that must follow a barrier.
    Read(Read),
}

struct UnderWay {
    batch: Batch,
    askers: Vec<Asker>,
    gives_up_at: BootTime,
    /// `None` until it has been sent in this ring.
    resend_at: Option<BootTime>,
}

#[derive(Default)]
pub struct Submissions {
    queue: VecDeque<(Asker, Work)>,
    queued_bytes: usize,
    under_way: Option<UnderWay>,
    batches: u64,
}

fn weight(work: &Work) -> usize {
    match work {
        Work::Writes(all) => all.iter().map(writes::weight).sum(),
        Work::Edit(_) | Work::RotateKey(_) => BATCH_BYTES,
    }
}

impl Asker {
    fn id(&self) -> RequestId {
        match self {
            Self::Change(id) => *id,
            Self::Read(read) => read.id,
        }
    }
}

impl Submissions {
    pub fn begin_ring(&mut self) {
        if let Some(under_way) = &mut self.under_way {
            under_way.resend_at = None;
        }
    }

    pub fn deadline(&self) -> BootTime {
        self.under_way
            .as_ref()
            .map_or(BootTime::NEVER, |it| it.resend_at.unwrap_or(BootTime::NEVER).min(it.gives_up_at))
    }

    /// Takes the first piece of work, and with a write all the writes that follow it.
    fn take_batch(&mut self) -> Option<(Batch, Vec<Asker>)> {
        let (asker, mut work) = self.queue.pop_front()?;
        let (mut askers, mut bytes) = (vec![asker], weight(&work));
        while let Work::Writes(taken) = &mut work
            && let Some((_, next @ Work::Writes(_))) = self.queue.front()
            && askers.len() < BATCH_REQUESTS
            && bytes < BATCH_BYTES
        {
            bytes += weight(next);
            if let Some((asker, Work::Writes(more))) = self.queue.pop_front() {
                askers.push(asker);
                taken.extend(more);
            }
        }
        self.queued_bytes -= bytes;
        self.batches += 1;
        Some((Batch { number: self.batches, work }, askers))
    }
}

impl Node {
    pub(super) fn submit(&mut self, id: RequestId, work: Work) {
        self.enqueue(Asker::Change(id), work);
    }

    pub(super) fn read_after_barrier(&mut self, read: Read) {
        self.enqueue(Asker::Read(read), Work::Writes(Vec::new()));
    }

    fn enqueue(&mut self, asker: Asker, work: Work) {
        let submissions = &mut self.submissions;
        if submissions.queue.len() >= MAX_QUEUED || submissions.queued_bytes >= MAX_QUEUED_BYTES {
            return self.answer(asker.id(), Err(Busy.because("too many changes are waiting; try again")));
        }
        submissions.queued_bytes += weight(&work);
        submissions.queue.push_back((asker, work));
    }

    pub(super) fn tend_submissions(&mut self, now: BootTime) {
        if self.submissions.under_way.is_none() && self.submissions.queue.is_empty() {
            return;
        }
        if !self.is_quorate(now) {
            return self.fail_submissions("quorum was lost", "this node has no quorum; `quorumctl why` says why");
        }
        if let Err(refusal) = self.check_changeable(now) {
            return self.fail_submissions("the other node of the pair was lost", &refusal.message);
        }
        if self.submissions.under_way.as_ref().is_some_and(|it| now >= it.gives_up_at) {
            let cause = "too few nodes stored it in time (`quorumctl status` shows sick disks)";
            return self
                .fail_submissions(cause, "too few nodes are storing changes; `quorumctl status` shows sick disks");
        }
        if self.submissions.under_way.is_none()
            && let Some((batch, askers)) = self.submissions.take_batch()
        {
            self.submissions.under_way =
                Some(UnderWay { batch, askers, gives_up_at: now + self.patience(), resend_at: None });
        }
        let due = |it: &&mut UnderWay| it.resend_at.is_none_or(|at| now >= at);
        let Some(under_way) = self.submissions.under_way.as_mut().filter(due) else { return };
        let repeated = under_way.resend_at.replace(now + self.totem.timeout() / 20).is_some();
        let (batch, ring) = (under_way.batch.clone(), self.view.ring.clone());
        match ring.position(self.config.id).filter(|_| self.sequencer.is_some()) {
            Some(position) => self.handle_submit(position, batch),
            None => {
                let route = if repeated { Route::AllLinks } else { Route::Working };
                self.send_in_ring(now, &[ring.id.representative], route, RingMessage::Submit(batch));
            }
        }
    }

    fn fail_submissions(&mut self, cause: &str, refusal: &str) {
        let unknown =
            Unknown.because(format!("{cause}; the change may yet take effect, so check before you repeat it"));
        for asker in self.submissions.under_way.take().into_iter().flat_map(|it| it.askers) {
            let refusal = if let Asker::Change(_) = asker { unknown.clone() } else { NoQuorum.because(refusal) };
            self.answer(asker.id(), Err(refusal));
        }
        self.submissions.queued_bytes = 0;
        for (asker, _) in std::mem::take(&mut self.submissions.queue) {
            self.answer(asker.id(), Err(NoQuorum.because(refusal)));
        }
    }

    /// To be called while the record is committed.
    pub(super) fn collect_receipt(&mut self) {
        let (Some(record), me) = (self.electorate.replica.record(), self.totem.me()) else { return };
        let Some(receipt) = record.receipts.get(&me.id).filter(|it| it.incarnation == me.incarnation) else { return };
        let done = |it: &mut UnderWay| {
            it.batch.number == receipt.batch
                && match it.batch.work {
                    Work::Writes(_) => true,
                    Work::Edit(_) => record.rules.next.is_none(),
                    Work::RotateKey(_) => {
                        !record.keys.is_rotating() || matches!(receipt.outcomes[..], [Outcome::Refused(_)])
                    }
                }
        };
        let Some(under_way) = self.submissions.under_way.take_if(done) else { return };
        let mut outcomes = receipt.outcomes.clone().into_iter();
        for asker in under_way.askers {
            match asker {
                Asker::Read(read) => self.answer_read(read),
                Asker::Change(id) => {
                    let answer = match outcomes.next() {
                        Some(Outcome::Written { revision }) => Ok(Reply::Written { revision }),
                        Some(Outcome::Done(lines)) => Ok(Reply::Done(lines)),
                        Some(Outcome::Refused(refusal)) => Err(refusal),
                        None => Err(Unknown.because("the representative did not say what became of it")),
                    };
                    self.answer(id, answer);
                }
            }
        }
    }
}
