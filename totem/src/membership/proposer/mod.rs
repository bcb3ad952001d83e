//! This node as a candidate for representative: it chooses a ring whenever that is due, and tries to form it.

mod attempt;

use std::time::Duration;

use attempt::{Attempt, Step};

use super::choose::{Decision, Own, Proposal, Snapshot};
use super::peers::Peers;
use super::view::View;
use super::wire::{Message, Reply, Score};
use crate::timing::Timing;
use crate::{BootTime, Member, NodeId, Policy, RingId};

pub struct Proposer<P: Policy> {
    score: Score,
    choose_at: BootTime,
    /// Joiners that answer close together share one ring change: when the first answered, and when to stop waiting.
    joiners: Option<(BootTime, BootTime)>,
    /// Since when this node would make a better representative than the one that it has.
    better_since: Option<BootTime>,
    attempt: Option<Attempt<P::VoterState>>,
    next_attempt: u64,
    outbox: Vec<(Vec<NodeId>, Message<P>)>,
}

impl<P: Policy> Proposer<P> {
    pub fn new(me: NodeId, next_attempt: u64) -> Self {
        let (score, choose_at, outbox) = (Score::lowest(me), BootTime::NEVER, Vec::new());
        Self { score, choose_at, joiners: None, better_since: None, attempt: None, next_attempt, outbox }
    }

    pub fn score(&self) -> Score {
        self.score
    }

    pub fn is_proposing(&self) -> bool {
        self.attempt.is_some()
    }

    pub fn first_live_attempt(&self) -> u64 {
        self.attempt.as_ref().map_or(self.next_attempt, Attempt::number)
    }

    pub fn take_messages(&mut self) -> Vec<(Vec<NodeId>, Message<P>)> {
        std::mem::take(&mut self.outbox)
    }

    pub fn deadline(&self) -> BootTime {
        self.attempt.as_ref().map_or(BootTime::NEVER, Attempt::deadline).min(self.next_choice())
    }

    fn next_choice(&self) -> BootTime {
        self.choose_at.min(self.joiners.map_or(BootTime::NEVER, |(_, until)| until))
    }

    pub fn choose_by(&mut self, at: BootTime) {
        self.choose_at = self.choose_at.min(at);
    }

    /// The policy's judgement may have changed, also of an attempt that waits for it.
    pub fn reconsider(&mut self, now: BootTime) {
        self.choose_by(now);
        self.attempt.iter_mut().for_each(Attempt::recheck);
    }

    pub fn await_joiners(&mut self, now: BootTime, t: Timing, nodes: usize) {
        let (first, (for_next, for_all)) = (self.joiners.map_or(now, |(first, _)| first), t.joiner_waits(nodes));
        self.joiners = Some((first, (now + for_next).min(first + for_all)));
    }

    pub fn begin_ring(&mut self) {
        self.better_since = None;
        self.abandon(&[]);
    }

    pub fn excuse(&mut self, now: BootTime, span: Duration) {
        self.better_since = self.better_since.map(|since| (since + span).min(now));
        self.attempt.iter_mut().for_each(|attempt| attempt.excuse(now, span));
    }

    /// Tells all that were invited, but for those about to be invited anew.
    pub fn abandon(&mut self, reinvited: &[Member]) {
        let Some(attempt) = self.attempt.take() else { return };
        let told = attempt.ids().filter(|id| reinvited.binary_search_by_key(id, |member| member.id).is_err());
        self.outbox.push((told.collect(), Message::Cancel { attempt: attempt.number() }));
    }

    fn give_up(&mut self, now: BootTime, t: Timing) {
        self.abandon(&[]);
        self.choose_by(now + t.retry());
    }

    pub fn snapshot<'a>(
        &self,
        own: &'a Own<P::VoterState>,
        view: &'a View,
        peers: &'a Peers<P::VoterState>,
    ) -> Snapshot<'a, P> {
        let (better_since, is_proposing) = (self.better_since, self.is_proposing());
        Snapshot { now: own.now, own, view, peers, better_since, is_proposing, awaits_joiners: self.joiners.is_some() }
    }

    /// Scores this node's reach, and starts, changes or drops its attempt to match.
    pub fn choose(&mut self, own: &Own<P::VoterState>, view: &View, peers: &mut Peers<P::VoterState>, policy: &mut P) {
        self.choose_at = BootTime::NEVER;
        self.joiners.take_if(|(_, until)| own.now >= *until);
        match &self.attempt {
            None if !own.is_candidate => {
                peers.note_outside_mesh(own.now, &[]);
                return self.better_since = None;
            }
            Some(attempt) if attempt.is_committing() && attempt.can_finish(own.now, view, peers) => return,
            Some(attempt) if attempt.is_committing() => self.abandon(&[]),
            None | Some(_) => {}
        }
        let choice = self.snapshot(own, view, peers).choose(policy);
        (self.score, self.better_since, self.choose_at) = (choice.score, choice.better_since, choice.again_at);
        peers.note_outside_mesh(own.now, &choice.outside_mesh);
        // One that quorum needs is judged afresh, or it would pay for an old fault whenever another node returned.
        for id in choice.needed {
            peers.update(id, |peer| peer.health.shun_until(BootTime(0)));
        }
        match choice.decision {
            Decision::Undecided => {}
            Decision::Stay => self.abandon(&[]),
            Decision::Propose(proposal) if self.attempt.as_ref().is_some_and(|it| it.serves_for(&proposal)) => {}
            Decision::Propose(proposal) => self.propose(own, view, peers, proposal),
        }
    }

    fn propose(&mut self, own: &Own<P::VoterState>, view: &View, peers: &Peers<P::VoterState>, proposal: Proposal) {
        self.abandon(&proposal.members);
        let seq = peers.next_seq(own.status.committed, proposal.members.iter().map(|member| member.id));
        self.attempt = Some(Attempt::new(own.now, self.next_attempt, proposal, seq));
        self.next_attempt += 1;
        self.send(own, view, peers);
    }

    fn send(&mut self, own: &Own<P::VoterState>, view: &View, peers: &Peers<P::VoterState>) {
        if let Some(attempt) = &mut self.attempt {
            self.outbox.extend(attempt.messages(own, view, peers, self.score));
        }
    }

    /// Proposes a ring at once if this node has a better score than that. True if it now has an attempt.
    pub fn outbid(
        &mut self,
        own: &Own<P::VoterState>,
        view: &View,
        peers: &mut Peers<P::VoterState>,
        score: Score,
        policy: &mut P,
    ) -> bool {
        if self.snapshot(own, view, peers).best_score(policy) <= score {
            return false;
        }
        self.better_since = Some(own.now - view.timing.timeout);
        self.choose(own, view, peers, policy);
        self.is_proposing()
    }

    /// False if the reply does not count.
    pub fn handle_reply(
        &mut self,
        now: BootTime,
        t: Timing,
        peers: &mut Peers<P::VoterState>,
        from: NodeId,
        reply: &Reply<P::VoterState>,
    ) -> bool {
        let Some(attempt) = &mut self.attempt else { return false };
        let counts = attempt.handle_reply(now, t, peers, from, reply);
        if counts && attempt.is_committing() && reply.stance.declines() {
            self.give_up(now, t);
        }
        counts
    }

    /// Does what is due. Returns a ring that every member has committed to.
    pub fn advance(
        &mut self,
        own: &Own<P::VoterState>,
        view: &View,
        peers: &mut Peers<P::VoterState>,
        policy: &mut P,
    ) -> Option<(RingId, P::Verdict)> {
        let now = own.now;
        if now >= self.next_choice() {
            self.choose(own, view, peers, policy);
        }
        match self.attempt.as_mut()?.advance(now, own.status.committed, peers, policy) {
            Step::Wait => {}
            Step::Send => self.send(own, view, peers),
            Step::GiveUp => self.give_up(now, view.timing),
            Step::Install(seq, verdict) => {
                self.attempt = None;
                return Some((RingId { seq, representative: view.me.id }, verdict));
            }
        }
        let attempt = self.attempt.as_mut().filter(|attempt| attempt.is_resend_due(now))?;
        attempt.recheck();
        for id in attempt.overdue(now, view) {
            peers.shun(now, view, id, own.grace);
        }
        self.choose(own, view, peers, policy);
        if self.attempt.as_ref()?.is_resend_due(now) {
            self.send(own, view, peers);
        }
        None
    }
}
