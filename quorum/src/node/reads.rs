//! Reading attributes from this node's copy, once that is known to be the newest.

use std::collections::VecDeque;

use totem::BootTime;

use super::outbox::Outbox;
use super::situation::{Situation, no_quorum};
use crate::RefusalKind::{Busy, NoQuorum};
use crate::replica::Replica;
use crate::{Refusal, Reply, RequestId};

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
            Some(key) => Reply::Attr(attrs.and_then(|attrs| attrs.get(key)).cloned()),
            None => Reply::Attrs(attrs.cloned().unwrap_or_default()),
        };
        outbox.answer(self.id, Ok(reply));
    }
}

/// False if it must wait for the commit of a log entry that touches what it reads.
fn may_answer(read: &Read, stale: bool, situation: Situation, replica: &Replica) -> Result<bool, Refusal> {
    if !stale && !situation.quorate {
        return Err(
            NoQuorum.because("this node has no quorum, so its copy may be old; ask for a stale read to see it anyway")
        );
    }
    // No entry commits before every full member has applied it, so a copy with nothing in doubt is the newest.
    if stale || (situation.adopted && !replica.is_in_doubt(read.key.as_deref())) {
        return Ok(true);
    }
    situation.check_changeable().map(|()| false)
}

/// The reads that wait for a commit, each with the time at which it gives up.
#[derive(Default)]
pub struct WaitingReads {
    queue: VecDeque<(Read, BootTime)>,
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
        if may_answer(&read, stale, situation, replica)? {
            read.answer(replica, outbox);
            return Ok(());
        }
        if self.queue.len() >= MAX_WAITING {
            return Err(Busy.because("too many reads are waiting; try again"));
        }
        self.queue.push_back((read, situation.request_deadline()));
        Ok(())
    }

    pub fn handle_commit(&mut self, replica: &Replica, outbox: &mut Outbox) {
        assert!(replica.is_committed(), "a read would see an uncommitted write");
        self.queue.drain(..).for_each(|(read, _)| read.answer(replica, outbox));
    }

    /// Refuses those that have lost quorum, or run out of time.
    pub fn expire(&mut self, situation: Situation, outbox: &mut Outbox) {
        let slow =
            || NoQuorum.because("too few nodes have stored the last change; ask for a stale read to see it anyway");
        while let Some((read, _)) = self.queue.pop_front_if(|(_, at)| !situation.quorate || situation.now >= *at) {
            outbox.answer(read.id, Err(if situation.quorate { slow() } else { no_quorum() }));
        }
    }

    pub fn deadline(&self) -> BootTime {
        self.queue.front().map_or(BootTime::NEVER, |(_, at)| *at)
    }
}
