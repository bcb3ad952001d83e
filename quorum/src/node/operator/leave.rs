//! `leave` and its cancelling. The wish goes to disk here; the sequencer's upkeep grants it.

use totem::{BootTime, NodeId};

use crate::RefusalKind::{InProgress, Invalid, Unknown};
use crate::node::outbox::Outbox;
use crate::node::situation::Situation;
use crate::rules::Rules;
use crate::saver::Saver;
use crate::{Refusal, Reply, RequestId};

/// A request that waits for the disk to hold the wish to leave, or to stay.
#[derive(Clone, Copy)]
struct Unstored {
    id: RequestId,
    leaving: bool,
    gives_up_at: BootTime,
}

pub struct Leave {
    me: NodeId,
    unstored: Option<Unstored>,
}

impl Leave {
    pub fn new(me: NodeId) -> Self {
        Self { me, unstored: None }
    }

    /// `None` if the answer comes later.
    pub fn start(
        &mut self,
        id: RequestId,
        leaving: bool,
        situation: Situation,
        rules: &Rules,
        saver: &mut Saver,
    ) -> Result<Option<Reply>, Refusal> {
        let me = self.me;
        let under_way = rules.next.as_ref().map_or(rules.removed.contains(&me), |next| !next.voters.contains_key(&me));
        if self.unstored.is_some() || (leaving && saver.local.leaving) || (under_way && rules.counts_on(me)) {
            return Err(InProgress.because(match leaving {
                true => "in progress: this node is leaving already",
                false => "in progress: it is too late to cancel; add this node again once it has left",
            }));
        }
        if leaving && !(rules.founded && rules.counts_on(me)) {
            return Err(Invalid
                .because("this node is not yet a voter of a cluster; stop it, and `quorumctl remove` it elsewhere"));
        }
        if leaving && !rules.voter_set.has_voter_besides(me) {
            return Err(Invalid.because("the last voter cannot leave; to end the cluster, stop this node"));
        }
        if leaving == saver.local.leaving {
            return Ok(Some(Reply::Done(Vec::new())));
        }
        saver.local.leaving = leaving;
        self.unstored = Some(Unstored { id, leaving, gives_up_at: situation.request_deadline() });
        Ok(None)
    }

    pub fn tend(&mut self, situation: Situation, saver: &Saver, outbox: &mut Outbox) {
        let Some(Unstored { id, leaving, gives_up_at }) = self.unstored else { return };
        let answer = if saver.on_disk().local.leaving == leaving || (leaving && saver.local.removed) {
            Ok(Reply::Done(vec![if leaving { "this node will leave" } else { "this node stays" }.to_owned()]))
        } else if situation.withdrawn || situation.now >= gives_up_at {
            Err(Unknown.because("the wish is in force but not on disk, so a restart may lose it"))
        } else {
            return;
        };
        self.unstored = None;
        outbox.answer(id, answer);
    }

    /// The others may have left first.
    pub fn drop_if_last_voter(&self, rules: &Rules, saver: &mut Saver, outbox: &mut Outbox) {
        if saver.local.leaving && rules.next.is_none() && !rules.voter_set.has_voter_besides(self.me) {
            saver.local.leaving = false;
            outbox.warn("this node is now the last voter, so it no longer tries to leave");
        }
    }

    pub fn deadline(&self) -> BootTime {
        self.unstored.map_or(BootTime::NEVER, |it| it.gives_up_at)
    }
}
