//! Reading attributes from this node's copy, once that is known to be new enough.
//!
//! Writes commit without slow members, and a member cannot know that it lags. So each read waits for a *barrier*: the
//! representative says what it has committed, some time after the read began. Reads that wait together share one.

use std::collections::VecDeque;

use totem::{BootTime, Route};

use super::outbox::Outbox;
use super::situation::{Situation, no_quorum};
use super::view::RingView;
use crate::RefusalKind::{Busy, NoQuorum};
use crate::message::RingMessage;
use crate::replica::Replica;
use crate::version::RecordVersion;
use crate::{Refusal, Reply, RequestId, timing};

const MAX_WAITING: usize = 16_384;

pub struct Read {
    pub id: RequestId,
    /// `None` lists all.
    pub key: Option<String>,
}

impl Read {
    fn answer(self, replica: &Replica, outbox: &mut Outbox) {
        let attrs = replica.record().map(|record| &record.attrs);
        let reply = match &self.key {
            Some(key) => Reply::Attr(attrs.and_then(|attrs| attrs.get(key))),
            None => Reply::Attrs(attrs.cloned().unwrap_or_default()),
        };
        outbox.answer(self.id, Ok(reply));
    }

    fn sees_only_commits(&self, situation: Situation, replica: &Replica) -> bool {
        situation.adopted && !replica.is_in_doubt(self.key.as_deref())
    }
}

/// The newest commit of the whole cluster, if this node is a representative that can vouch for it: no later ring can
/// have committed anything, and its own first entry has brought in all that earlier rings did.
pub fn newest_commit(situation: Situation, view: &RingView, replica: &Replica) -> Option<RecordVersion> {
    let ring = view.ring().id;
    let is_current = ring.representative == view.me() && situation.quorate && !situation.frozen;
    replica.committed().filter(|committed| is_current && committed.is_of(ring))
}

struct Waiting<For> {
    read: Read,
    awaits: For,
    gives_up_at: BootTime,
}

#[derive(Default)]
pub struct WaitingReads {
    /// Each awaits the answer to the barrier of that number, or to a later one.
    before_barrier: VecDeque<Waiting<u64>>,
    /// Each awaits a committed copy of at least that version.
    after_barrier: VecDeque<Waiting<RecordVersion>>,
    last_barrier: u64,
    /// While that is unanswered: when it was first sent, and when to repeat it.
    asking: Option<(BootTime, BootTime)>,
}

impl WaitingReads {
    pub fn start(
        &mut self,
        read: Read,
        stale: bool,
        situation: Situation,
        replica: &Replica,
        outbox: &mut Outbox,
    ) -> Result<(), Refusal> {
        if !stale && !situation.quorate {
            let cause = "this node has no quorum, so its copy may be old; ask for a stale read to see it anyway";
            return Err(NoQuorum.because(cause));
        }
        // One node of a `two_node` pair needs no barrier, since the other can commit nothing without it.
        if stale || (!situation.can_commit && read.sees_only_commits(situation, replica)) {
            read.answer(replica, outbox);
            return Ok(());
        }
        situation.check_changeable()?;
        if self.before_barrier.len() + self.after_barrier.len() >= MAX_WAITING {
            return Err(Busy.because(format!("{MAX_WAITING} reads are waiting already; try again")));
        }
        let (awaits, gives_up_at) = (self.last_barrier + 1, situation.request_deadline());
        self.before_barrier.push_back(Waiting { read, awaits, gives_up_at });
        Ok(())
    }

    /// Refuses the reads that have lost quorum or run out of time, and gets the others their barrier.
    pub fn tend(&mut self, situation: Situation, view: &RingView, replica: &Replica, outbox: &mut Outbox) {
        expire(&mut self.before_barrier, situation, outbox);
        expire(&mut self.after_barrier, situation, outbox);
        let (now, ring) = (situation.now, view.ring().id);
        if self.before_barrier.is_empty() {
            return self.asking = None;
        }
        let is_lone = !situation.can_commit && situation.adopted;
        if let Some(newest) = newest_commit(situation, view, replica).or(is_lone.then(|| replica.version())) {
            self.last_barrier += 1;
            return self.pass_barrier(self.last_barrier, newest, situation, replica, outbox);
        }
        if ring.representative != view.me() && self.asking.is_none_or(|(_, resend_at)| now >= resend_at) {
            let (began, route) = self.asking.map_or((now, Route::Working), |(began, _)| (began, Route::AllLinks));
            self.last_barrier += u64::from(self.asking.is_none());
            self.asking = Some((began, now + timing::resend_soon(situation.timeout, now - began)));
            let barrier = RingMessage::Barrier { number: self.last_barrier };
            outbox.send_in_ring(ring, vec![ring.representative], route, barrier);
        }
    }

    pub fn pass_barrier(
        &mut self,
        number: u64,
        newest: RecordVersion,
        situation: Situation,
        replica: &Replica,
        outbox: &mut Outbox,
    ) {
        self.asking.take_if(|_| number == self.last_barrier);
        while let Some(Waiting { read, gives_up_at, .. }) = self.before_barrier.pop_front_if(|it| it.awaits <= number) {
            if replica.version() >= newest && read.sees_only_commits(situation, replica) {
                read.answer(replica, outbox);
            } else {
                self.after_barrier.push_back(Waiting { read, awaits: newest, gives_up_at });
            }
        }
    }

    pub fn handle_commit(&mut self, replica: &Replica, outbox: &mut Outbox) {
        assert!(replica.is_committed(), "a read would see an uncommitted write");
        while let Some(waiting) = self.after_barrier.pop_front_if(|it| it.awaits <= replica.version()) {
            waiting.read.answer(replica, outbox);
        }
    }

    /// A new ring has a new representative, which needs the barrier at once.
    pub fn begin_ring(&mut self) {
        self.asking = None;
    }

    pub fn deadline(&self) -> BootTime {
        let ends = [
            self.before_barrier.front().map(|it| it.gives_up_at),
            self.after_barrier.front().map(|it| it.gives_up_at),
            self.asking.map(|(_, resend_at)| resend_at),
        ];
        ends.into_iter().flatten().min().unwrap_or(BootTime::NEVER)
    }
}

fn expire<For>(queue: &mut VecDeque<Waiting<For>>, situation: Situation, outbox: &mut Outbox) {
    let slow = || {
        NoQuorum.because(
            "this node could not get the newest change in time, and `quorumctl status` shows slow links and sick \
             disks; ask for a stale read to see its copy anyway",
        )
    };
    while let Some(it) = queue.pop_front_if(|it| !situation.quorate || situation.now >= it.gives_up_at) {
        outbox.answer(it.read.id, Err(if situation.quorate { slow() } else { no_quorum() }));
    }
}
