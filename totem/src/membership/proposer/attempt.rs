//! Forming a ring, as its proposer: invite, commit, install.
//!
//! All waiting happens while members are only invited, which they can undo. The commit, which they cannot, then takes
//! one round trip.

use std::time::Duration;

use crate::membership::choose::{Own, Proposal};
use crate::membership::peers::{Peer, Peers};
use crate::membership::view::View;
use crate::membership::wire::{Invite, Message, PeerStatus, Reply, Roster, Score, Stance};
use crate::timing::{SMALL_CLUSTER, Timing};
use crate::{Ballot, BootTime, Departure, Member, NodeId, Policy, RingSeq};

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Inviting,
    /// Every member was ready.
    Committing {
        leader: Option<NodeId>,
    },
}

impl Phase {
    fn is_done(self, stance: Option<Stance>) -> bool {
        stance == Some(if self == Self::Inviting { Stance::Ready } else { Stance::Committed })
    }
}

/// What the caller is to do next with an attempt.
pub enum Step<V> {
    Wait,
    Send,
    GiveUp,
    Install(RingSeq, V),
}

struct InviteeState<C> {
    reply: Option<(Stance, PeerStatus<C>)>,
    /// When it last did its part, or began to owe it.
    heard_at: BootTime,
}

impl<C> InviteeState<C> {
    fn stance(&self) -> Option<Stance> {
        self.reply.as_ref().map(|(stance, _)| *stance)
    }
}

/// One try at forming one ring.
pub struct Attempt<C> {
    number: u64,
    proposal: Proposal,
    seq: RingSeq,
    phase: Phase,
    /// In the order of the proposal's members.
    invitees: Vec<InviteeState<C>>,
    /// How many of them have yet to finish this phase.
    outstanding: usize,
    sent_at: BootTime,
    resend_at: BootTime,
    /// The phase may be complete.
    check: bool,
}

impl<C: Clone> Attempt<C> {
    pub fn new(now: BootTime, number: u64, proposal: Proposal, seq: RingSeq) -> Self {
        Self {
            number,
            seq,
            phase: Phase::Inviting,
            invitees: proposal.members.iter().map(|_| InviteeState { reply: None, heard_at: now }).collect(),
            outstanding: proposal.members.len(),
            proposal,
            sent_at: now,
            resend_at: now,
            check: false,
        }
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn ids(&self) -> impl Iterator<Item = NodeId> + '_ {
        self.proposal.members.iter().map(|member| member.id)
    }

    pub fn deadline(&self) -> BootTime {
        if self.check { BootTime(0) } else { self.resend_at }
    }

    pub fn is_resend_due(&self, now: BootTime) -> bool {
        now >= self.resend_at
    }

    pub fn recheck(&mut self) {
        self.check = true;
    }

    pub fn excuse(&mut self, now: BootTime, span: Duration) {
        self.invitees.iter_mut().for_each(|invitee| invitee.heard_at = (invitee.heard_at + span).min(now));
    }

    /// More joiners are no reason to start again, or a stream of them would keep any ring from forming.
    pub fn serves_for(&self, wanted: &Proposal) -> bool {
        let (own, members) = (&self.proposal, &wanted.members);
        let is_wanted =
            |it: &Member| members.binary_search_by_key(&it.id, |it| it.id).is_ok_and(|at| members[at] == *it);
        let gains_quorum = wanted.passes && !own.passes && *members != own.members;
        own.members.iter().all(is_wanted) && !own.left.iter().any(|(it, _)| is_wanted(it)) && !gains_quorum
    }

    /// The other members that have yet to finish this phase, and whether each has owed that for a timeout.
    fn awaited(&self, now: BootTime, view: &View) -> impl Iterator<Item = (&Member, bool)> {
        let all = self.proposal.members.iter().zip(&self.invitees);
        let awaited = all.filter(|(member, it)| member.id != view.me.id && !self.phase.is_done(it.stance()));
        awaited.map(move |(member, invitee)| (member, now >= invitee.heard_at + view.timing.timeout))
    }

    /// Those that have held this attempt up for a timeout. A member is not blamed for a joiner that it disputes.
    pub fn overdue(&self, now: BootTime, view: &View) -> Vec<NodeId> {
        let disputed = |id: NodeId| match self.invitees[self.ids().position(|it| it == id)?].stance()? {
            Stance::Disputes(joiner) if view.ring.contains(id) && !view.ring.contains(joiner) => Some(joiner),
            _ => None,
        };
        let overdue = self.awaited(now, view).filter(|(_, overdue)| *overdue);
        overdue.map(|(member, _)| disputed(member.id).unwrap_or(member.id)).collect()
    }

    pub fn is_committing(&self) -> bool {
        self.phase != Phase::Inviting
    }

    /// A commit that has begun is seen through while all that it waits for still answer. The verdict has a timeout
    /// too, since it may need rules that their holder no longer has.
    pub fn can_finish(&self, now: BootTime, view: &View, peers: &Peers<C>) -> bool {
        let answers = |it: &Peer<C>| it.stopped_at.is_none() && now < it.health.trusted_at() + view.timing.timeout;
        self.invitees.iter().any(|invitee| now < invitee.heard_at + view.timing.timeout)
            && self.awaited(now, view).all(|(member, overdue)| !overdue && peers.of(member).is_some_and(answers))
    }

    /// This phase's message for every member; to those that have answered, it shows that the attempt lives.
    pub fn messages<P: Policy>(
        &mut self,
        own: &Own<C>,
        view: &View,
        peers: &Peers<C>,
        score: Score,
    ) -> Vec<(Vec<NodeId>, Message<P>)> {
        let (now, in_quorate_ring) = (own.now, own.status.in_quorate_ring);
        (self.sent_at, self.resend_at) = (now, now + view.timing.invite_resend());
        let (attempt, seq, valid_for) = (self.number, self.seq, view.timing.invitation());
        if let Phase::Committing { leader } = self.phase {
            return vec![(self.ids().collect(), Message::Commit { attempt, seq, leader })];
        }
        let (mut accepted, mut in_ring, mut outside) = (Vec::new(), Vec::new(), Vec::new());
        for (id, invitee) in self.ids().zip(&self.invitees) {
            let moved = peers.status(id).is_some_and(|status| status.ring.seq > view.ring.id.seq);
            match invitee.stance() {
                Some(Stance::Waiting | Stance::Ready | Stance::Committed) => accepted.push(id),
                None | Some(Stance::Refused | Stance::Disputes(_)) if view.ring.contains(id) && !moved => {
                    in_ring.push(id)
                }
                None | Some(Stance::Refused | Stance::Disputes(_) | Stance::NeedsFullRoster) => outside.push(id),
            }
        }
        let Proposal { members, left, .. } = &self.proposal;
        let added = members.iter().filter(|member| view.ring.member(member.id) != Some(member)).copied().collect();
        let stopped: Vec<Member> = left.iter().filter(|(_, why)| *why == Departure::Stopped).map(|it| it.0).collect();
        let mut left: Vec<_> = left.iter().map(|(member, why)| (member.id, *why)).collect();
        left.sort_unstable_by_key(|(id, _)| *id);
        let invite = |roster, left, stopped| {
            Message::Invite(Invite { attempt, seq, score, in_quorate_ring, valid_for, roster, left, stopped })
        };
        vec![
            (accepted, invite(Roster::Same, Vec::new(), Vec::new())),
            (in_ring, invite(Roster::Changed { base: view.ring.id, added }, left.clone(), stopped.clone())),
            (outside, invite(Roster::Whole(members.clone()), left, stopped)),
        ]
    }

    /// False if the reply does not count.
    pub fn handle_reply(
        &mut self,
        now: BootTime,
        t: Timing,
        peers: &mut Peers<C>,
        from: NodeId,
        reply: &Reply<C>,
    ) -> bool {
        let Reply { attempt, stance, ref status } = *reply;
        let Ok(place) = self.proposal.members.binary_search_by_key(&from, |member| member.id) else { return false };
        if attempt != self.number || peers.is(from, |peer| peer.incarnation != self.proposal.members[place].incarnation)
        {
            return false;
        }
        peers.update(from, |peer| peer.health.answered(now, Duration::ZERO, t));
        let before = self.invitees[place].stance();
        // The voter state in a commitment is final; a reply that it overtook must not replace it.
        if before == Some(Stance::Committed) || (stance == Stance::Committed && status.committed != self.seq) {
            return false;
        }
        self.outstanding += usize::from(self.phase.is_done(before));
        self.outstanding -= usize::from(self.phase.is_done(Some(stance)));
        self.check = self.outstanding == 0;
        self.invitees[place].reply = Some((stance, status.clone()));
        let (declined, changed) = (stance.declines(), before != Some(stance));
        if !declined {
            self.invitees[place].heard_at = now;
            // While a large ring's replies still come in, a resend would only lengthen the queues.
            if changed && self.invitees.len() > SMALL_CLUSTER && self.resend_at >= self.sent_at + t.invite_resend() {
                self.resend_at = self.resend_at.max(now + t.reply_lull()).min(self.sent_at + t.latest_invite_resend());
            }
        }
        // A reply that its successor overtook would otherwise stand until the next resend.
        let overtaken = (before, stance) == (Some(Stance::Ready), Stance::Waiting) && !self.is_committing();
        if overtaken || (declined && changed) {
            self.resend_at = self.resend_at.min(now + t.prompt_resend());
        }
        true
    }

    /// Moves on if every member has finished this phase.
    pub fn advance<P: Policy<VoterState = C>>(
        &mut self,
        now: BootTime,
        committed: RingSeq,
        peers: &mut Peers<C>,
        policy: &mut P,
    ) -> Step<P::Verdict> {
        if !std::mem::take(&mut self.check) || self.outstanding > 0 {
            return Step::Wait;
        } else if self.phase == Phase::Inviting {
            return self.begin_commit(now, committed, policy);
        }
        let Some(verdict) = policy.judge(now, &self.ballots()) else { return Step::Wait };
        // Whatever else a member has said since, the install must fit the voter state that it committed with.
        for (member, status) in self.replies() {
            peers.update(member.id, |peer| peer.status = Some(status.clone()));
        }
        Step::Install(self.seq, verdict)
    }

    fn begin_commit<P: Policy<VoterState = C>>(
        &mut self,
        now: BootTime,
        committed: RingSeq,
        policy: &mut P,
    ) -> Step<P::Verdict> {
        let seq = self.replies().map(|(_, status)| status.committed).fold(committed, RingSeq::max).after(1);
        if self.replies().any(|(_, status)| status.reserved < seq && !status.disk_sick) {
            let raised = seq > self.seq;
            self.seq = self.seq.max(seq);
            return if raised { Step::Send } else { Step::Wait };
        }
        self.seq = seq;
        let ballots = self.ballots();
        let assessment = policy.assess(now, &ballots);
        if assessment.provisional {
            return Step::Wait;
        } else if !assessment.refused.is_empty() || (self.proposal.passes && !assessment.passes) {
            return Step::GiveUp;
        }
        (self.phase, self.outstanding) =
            (Phase::Committing { leader: policy.choose_leader(&ballots) }, self.invitees.len());
        self.invitees.iter_mut().for_each(|invitee| invitee.heard_at = now);
        Step::Send
    }

    fn replies(&self) -> impl Iterator<Item = (&Member, &PeerStatus<C>)> {
        let all = self.proposal.members.iter().zip(&self.invitees);
        all.filter_map(|(member, invitee)| Some((member, &invitee.reply.as_ref()?.1)))
    }

    fn ballots(&self) -> Vec<Ballot<'_, C>> {
        let ballots = self.replies().map(|(&Member { id, incarnation, witness }, status)| Ballot {
            id,
            incarnation,
            witness,
            durable: status.reserved >= self.seq,
            voter_state: &status.voter_state,
        });
        ballots.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::membership::tests::{TIMING, ThreePass, at, id, members, ring_id, status, view};

    #[test]
    fn a_commit_is_given_up_when_no_verdict_comes_for_a_timeout() {
        let proposal = Proposal { members: members(&[1, 2, 3]), left: Vec::new(), passes: true };
        let (mut attempt, mut peers) = (Attempt::new(at(0), 1, proposal, RingSeq(11)), Peers::new());
        for (stance, committed) in [(Stance::Ready, RingSeq(10)), (Stance::Committed, RingSeq(11))] {
            attempt.advance(at(0), RingSeq(10), &mut peers, &mut ThreePass);
            let reply = Reply { attempt: 1, stance, status: PeerStatus { committed, ..status(ring_id(10, 1), true) } };
            assert!((1..=3).all(|from| attempt.handle_reply(at(0), TIMING, &mut peers, id(from), &reply)));
        }
        let view = view(&[1, 2, 3], 1);
        assert!(attempt.is_committing() && attempt.can_finish(at(999), &view, &peers));
        assert!(!attempt.can_finish(at(1000), &view, &peers));
    }
}
