//! `expected-votes --force`: giving quorum to a ring whose majority is lost for good.

use std::sync::Arc;

use totem::{BootTime, NodeId, Route};

use super::Node;
use crate::RefusalKind::{InProgress, Invalid, NoQuorum, Unknown, WouldLoseQuorum};
use crate::message::{Edit, RingMessage, Work};
use crate::record::{Record, Stamp, Step};
use crate::{Refusal, Reply, RequestId, describe, edit, tally};

pub struct Forcing {
    id: RequestId,
    votes: u32,
    /// What was changed, once it has been.
    done: Option<Vec<String>>,
    fetch_at: BootTime,
    gives_up_at: BootTime,
}

impl Forcing {
    pub fn deadline(&self) -> BootTime {
        self.gives_up_at.min(if self.done.is_some() { BootTime::NEVER } else { self.fetch_at })
    }
}

impl Node {
    pub(super) fn start_force(
        &mut self,
        now: BootTime,
        id: RequestId,
        votes: u32,
        force: bool,
    ) -> Result<Option<Reply>, Refusal> {
        if !force {
            return Err(NoQuorum.because(format!(
                "this node has no quorum, so the absent nodes may be running with it. Giving this side quorum too would be \
                 a split brain, and whatever they committed since would be lost. Only if they are powered off or fenced, \
                 run `quorumctl expected-votes {votes} --force`"
            )));
        }
        if self.waiting.is_forcing() {
            return Err(InProgress.because("in progress: force is being applied already"));
        }
        self.waiting.force = Some(Forcing { id, votes, done: None, fetch_at: now, gives_up_at: now + self.patience() });
        Ok(None)
    }

    pub(super) fn tend_force(&mut self, now: BootTime) {
        let Some(mut forcing) = self.waiting.force.take() else { return };
        let (id, verdict) = (forcing.id, &self.view.verdict);
        if self.is_quorate(now) && self.can_commit() && self.has_adopted() && self.electorate.replica.is_committed() {
            // If quorum came back by itself, this is an ordinary change.
            let answer = match forcing.done {
                Some(lines) => Ok(Some(Reply::Done(lines))),
                None => self.start_work(now, id, Work::Edit(Edit::ExpectedVotes(forcing.votes))),
            };
            return answer.transpose().into_iter().for_each(|answer| self.answer(id, answer));
        }
        if now >= forcing.gives_up_at || self.is_withdrawn() {
            let refusal = match forcing.done {
                Some(_) => {
                    Unknown.because("the record was forced, but this node has no quorum yet; see `quorumctl why`")
                }
                None => NoQuorum.because("the ring did not settle, so nothing was forced; try again"),
            };
            return self.answer(id, Err(refusal));
        }
        let have = self.electorate.replica.stamp();
        if forcing.done.is_none() && !self.can_commit() && !self.is_frozen() && have >= verdict.stamp {
            match self.force(now, forcing.votes) {
                Ok(lines) => forcing.done = Some(lines),
                Err(refusal) => return self.answer(id, Err(refusal)),
            }
        } else if forcing.done.is_none() && now >= forcing.fetch_at {
            forcing.fetch_at = now + self.totem.timeout() / 10;
            if !self.view.passes() && have < verdict.stamp {
                self.send_in_ring(now, &[verdict.source], Route::AllLinks, RingMessage::Fetch { have });
            }
        }
        self.waiting.force = Some(forcing);
    }

    /// Rewrites this node's record, the newest in its ring, under a higher epoch. The next ring is judged by it.
    fn force(&mut self, now: BootTime, votes: u32) -> Result<Vec<String>, Refusal> {
        let (ring, old, me) = (self.view.ring.clone(), self.electorate.rules().clone(), self.config.id);
        if !old.founded && self.electorate.joins_only() {
            return Err(Invalid.because(
                "no node here has the cluster's state, and this host never founds a cluster; use force on a host that has it",
            ));
        }
        let stateless = self.view.verdict.stateless.clone();
        // Whoever else lacks the record gets it, and its vote, from the forced ring.
        let here = |id: NodeId| id == me || (old.founded && ring.contains(id) && !stateless.contains(&id));
        let mut roll = old.next.clone().unwrap_or_else(|| old.roll.clone());
        roll.voters.iter_mut().for_each(|(id, voter)| voter.suspended &= !here(*id));
        edit::set_expected_votes(&mut roll, votes, here)?;
        roll.place_tie_breaker(here);
        if !tally::suffice(&roll, ring.ids().filter(|id| here(*id))) {
            let have: u32 = ring.ids().filter(|id| here(*id)).map(|id| roll.votes_of(id)).sum();
            return Err(WouldLoseQuorum.because(format!(
                "the nodes here that hold the record have {have} votes, too few of {votes}; force expected votes of {}",
                have.max(1)
            )));
        }
        let mut lines = describe::changes(&old.roll, &roll);
        lines.extend(
            (!old.founded).then(|| "a new, empty cluster is founded, since no node here has a record".to_owned()),
        );
        let (mark, cluster) = (self.electorate.rng.u64(1..), self.electorate.rng.u64(1..));
        let rules = old.edited(|rules| {
            rules.next = Some(roll);
            rules.finish_change(&ring);
            rules.forced.push(mark);
            rules.cluster = if rules.cluster == 0 { cluster } else { rules.cluster };
            rules.founded = true;
        });
        let base = self.electorate.replica.stamp();
        let stamp =
            Stamp { epoch: rules.forced.len() as u32, version: base.version.saturating_add(1), by: None, ..base };
        match self.electorate.replica.record() {
            Some(_) => self.apply_step(now, &Arc::new(Step { base, stamp, rules: Some(rules), ..Step::default() })),
            None => self.replace_record(now, Record::new(stamp, rules)),
        }
        self.electorate.unblocked = true;
        self.totem.ask_for_new_ring(now, &self.electorate);
        self.notice(true, format!("quorum was forced: {}", describe::list(&lines)));
        Ok(lines)
    }
}
