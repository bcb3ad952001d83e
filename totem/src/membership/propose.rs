//! Forming a ring, as its proposer: invite, commit, install.
//!
//! All waiting happens while members are only invited, which they can undo. The commit, which they cannot, then takes
//! one round trip.

use std::time::Duration;

use super::Totem;
use super::doubt::is_unheard;
use super::plan::Proposal;
use super::probe::CROWD;
use super::wire::{Invite, Message, Roster, Stance, Standing};
use crate::transport::Route;
use crate::{Ballot, BootTime, Departure, Member, NodeId, Policy, RingId, RingSeq};

pub struct Attempt<C> {
    pub number: u64,
    proposal: Proposal,
    seq: RingSeq,
    /// Set once every member was ready: the leader that the commit names.
    committing: Option<Option<NodeId>>,
    seats: Vec<Seat<C>>,
    /// How many members have yet to finish this phase.
    outstanding: usize,
    sent_at: BootTime,
    resend_at: BootTime,
    /// The phase may be complete.
    check: bool,
}

struct Seat<C> {
    reply: Option<(Stance, Standing<C>)>,
    /// When it last did its part, or began to owe it.
    heard_at: BootTime,
}

impl<C> Attempt<C> {
    pub fn deadline(&self) -> BootTime {
        if self.check { BootTime(0) } else { self.resend_at }
    }

    pub fn recheck(&mut self) {
        self.check = true;
    }

    pub fn excuse(&mut self, now: BootTime, span: Duration) {
        self.seats.iter_mut().for_each(|seat| seat.heard_at = (seat.heard_at + span).min(now));
    }

    fn drops_unheard(&self) -> bool {
        self.proposal.left.iter().any(|(_, why)| is_unheard(*why))
    }

    pub fn ids(&self) -> impl Iterator<Item = NodeId> + '_ {
        self.proposal.members.iter().map(|member| member.id)
    }

    fn is_done(&self, stance: Option<Stance>) -> bool {
        stance == Some(if self.committing.is_some() { Stance::Committed } else { Stance::Ready })
    }

    fn ballots(&self) -> Vec<Ballot<'_, C>> {
        let replies = self.proposal.members.iter().zip(&self.seats);
        let ballots = replies.filter_map(|(&Member { id, incarnation, witness }, seat)| {
            let (_, standing) = seat.reply.as_ref()?;
            Some(Ballot { id, incarnation, witness, durable: standing.reserved >= self.seq, card: &standing.card })
        });
        ballots.collect()
    }
}

impl<C> Seat<C> {
    fn is_overdue(&self, now: BootTime, timeout: Duration) -> bool {
        now >= self.heard_at + timeout
    }

    fn stance(&self) -> Option<Stance> {
        self.reply.as_ref().map(|(stance, _)| *stance)
    }
}

impl<P: Policy> Totem<P> {
    /// A commit that has begun is seen through while all that it waits for still answer; otherwise it is given up.
    pub(super) fn is_commit_viable(&mut self, now: BootTime) -> bool {
        let Some(attempt) = self.attempt.as_ref().filter(|attempt| attempt.committing.is_some()) else { return false };
        let answers = |member: &Member| {
            self.peers.get(&member.id).is_some_and(|peer| {
                peer.incarnation == member.incarnation
                    && peer.stopped_at.is_none()
                    && now < peer.trusted_at + self.timeout()
            })
        };
        let viable = attempt.proposal.members.iter().zip(&attempt.seats).all(|(member, seat)| {
            member.id == self.me.id
                || attempt.is_done(seat.stance())
                || (answers(member) && !seat.is_overdue(now, self.timeout()))
        });
        if !viable {
            self.abandon_attempt(now, &[]);
        }
        viable
    }

    /// Makes the attempt match what this node now wants to propose.
    pub(super) fn pursue(&mut self, now: BootTime, proposal: Option<Proposal>) {
        if let (Some(attempt), Some(proposal)) = (&mut self.attempt, &proposal) {
            // More joiners are no reason to start again, or a stream of them would keep any ring from forming.
            let wanted = |id| proposal.members.binary_search_by_key(&id, |member| member.id).ok();
            let kept =
                attempt.proposal.members.iter().all(|it| wanted(it.id).is_some_and(|at| proposal.members[at] == *it));
            let reprieved =
                attempt.proposal.left.iter().any(|(it, _)| wanted(it.id).is_some_and(|at| proposal.members[at] == *it));
            let rescued = proposal.passes && !attempt.proposal.passes && proposal.members != attempt.proposal.members;
            if kept && !reprieved && !rescued {
                return;
            }
        }
        let Some(proposal) = proposal else { return self.abandon_attempt(now, &[]) };
        self.abandon_attempt(now, &proposal.members);
        let seats = proposal.members.iter().map(|_| Seat { reply: None, heard_at: now }).collect();
        self.attempt = Some(Attempt {
            number: self.next_serial(),
            seq: self.next_seq(proposal.members.iter().map(|member| member.id)),
            outstanding: proposal.members.len(),
            proposal,
            committing: None,
            seats,
            sent_at: now,
            resend_at: now,
            check: false,
        });
        self.send_phase(now);
    }

    /// Tells all that were invited, but for those about to be invited anew.
    pub(super) fn abandon_attempt(&mut self, now: BootTime, reinvited: &[Member]) {
        let Some(attempt) = self.attempt.take() else { return };
        let told = attempt.ids().filter(|id| reinvited.binary_search_by_key(id, |member| member.id).is_err());
        self.send(now, &told.collect::<Vec<_>>(), Route::AllLinks, Message::Cancel { attempt: attempt.number });
    }

    pub(super) fn tend_attempt(&mut self, now: BootTime, policy: &mut P) {
        let Some(attempt) = &mut self.attempt else { return };
        if std::mem::take(&mut attempt.check) && attempt.outstanding == 0 {
            match attempt.committing {
                None => self.begin_commit(now, policy),
                Some(_) => self.finish_commit(now, policy),
            }
        }
        let (timeout, me) = (self.timeout(), self.me.id);
        let Some(attempt) = self.attempt.as_mut().filter(|attempt| now >= attempt.resend_at) else { return };
        attempt.check = true;
        let overdue = attempt
            .ids()
            .zip(&attempt.seats)
            .filter(|(id, seat)| *id != me && !attempt.is_done(seat.stance()) && seat.is_overdue(now, timeout));
        for id in overdue.map(|(id, _)| id).collect::<Vec<_>>() {
            self.shun(now, id);
        }
        self.reconsider_now(now, policy);
        if self.attempt.as_ref().is_some_and(|attempt| now >= attempt.resend_at) {
            self.send_phase(now);
        }
    }

    /// Sends this phase's message to every member; to those that have answered, it shows that the attempt lives.
    fn send_phase(&mut self, now: BootTime) {
        let (timeout, anchored) = (self.timeout(), self.is_anchored(now));
        // A member whose own tokens came through sees no reason for doubt, but the representative sees every path.
        let drops = self.attempt.as_ref().is_some_and(Attempt::drops_unheard);
        if drops && self.ring.id.representative == self.me.id && self.is_lossy_proposer(now) {
            self.candidacy.unsteady_until = now + timeout * 3;
        }
        let Some(attempt) = &mut self.attempt else { return };
        (attempt.sent_at, attempt.resend_at) = (now, now + timeout / 20);
        let (number, seq) = (attempt.number, attempt.seq);
        if let Some(leader) = attempt.committing {
            let members: Vec<NodeId> = attempt.ids().collect();
            return self.send(now, &members, Route::AllLinks, Message::Commit { attempt: number, seq, leader });
        }
        let (mut accepted, mut neighbours, mut strangers) = (Vec::new(), Vec::new(), Vec::new());
        for (id, seat) in attempt.ids().zip(&attempt.seats) {
            let its_ring = self.peers.get(&id).and_then(|peer| peer.standing.as_ref()).map(|standing| standing.ring);
            let moved = its_ring.is_some_and(|ring| ring.seq > self.ring.id.seq);
            match seat.stance() {
                Some(Stance::Waiting | Stance::Doubting | Stance::Ready | Stance::Committed) => accepted.push(id),
                None | Some(Stance::Refused) if self.ring.contains(id) && !moved => neighbours.push(id),
                None | Some(Stance::Refused | Stance::Puzzled) => strangers.push(id),
            }
        }
        let Proposal { members, left, .. } = &attempt.proposal;
        let added = members.iter().filter(|member| self.ring.member(member.id) != Some(member)).copied().collect();
        let (score, valid_for) = (self.candidacy.score, timeout * 2 / 5);
        let stopped: Vec<Member> =
            left.iter().filter(|(_, why)| *why == Departure::Stopped).map(|(member, _)| *member).collect();
        let mut left: Vec<_> = left.iter().map(|(member, why)| (member.id, *why)).collect();
        left.sort_unstable_by_key(|(id, _)| *id);
        let invite = |roster, left, stopped| {
            Message::Invite(Invite { attempt: number, seq, score, anchored, valid_for, roster, left, stopped })
        };
        let invites = [
            (accepted, invite(Roster::Same, Vec::new(), Vec::new())),
            (neighbours, invite(Roster::Changed { base: self.ring.id, added }, left.clone(), stopped.clone())),
            (strangers, invite(Roster::Whole(members.clone()), left, stopped)),
        ];
        for (to, invite) in invites {
            self.send(now, &to, Route::AllLinks, invite);
        }
    }

    pub(super) fn handle_reply(
        &mut self,
        now: BootTime,
        from: NodeId,
        number: u64,
        stance: Stance,
        standing: Standing<P::Card>,
    ) {
        let timeout = self.timeout();
        let Some(attempt) = self.attempt.as_mut().filter(|attempt| attempt.number == number) else { return };
        let Ok(place) = attempt.proposal.members.binary_search_by_key(&from, |member| member.id) else { return };
        if let Some(peer) = self.peers.get_mut(&from) {
            if peer.incarnation != attempt.proposal.members[place].incarnation {
                return;
            }
            peer.answered(now, Duration::ZERO, timeout);
        }
        let before = attempt.seats[place].stance();
        // The card in a commitment is final; a reply that it overtook must not replace it.
        if before == Some(Stance::Committed) || (stance == Stance::Committed && standing.committed != attempt.seq) {
            return;
        }
        attempt.outstanding =
            attempt.outstanding + usize::from(attempt.is_done(before)) - usize::from(attempt.is_done(Some(stance)));
        attempt.check = attempt.outstanding == 0;
        let seat = &mut attempt.seats[place];
        seat.reply = Some((stance, standing.clone()));
        let (lost, committing) = (matches!(stance, Stance::Refused | Stance::Puzzled), attempt.committing.is_some());
        if !lost {
            seat.heard_at = now;
            // While a crowd's answers still come in, a resend would only lengthen the queues.
            if before != Some(stance)
                && attempt.seats.len() > CROWD
                && attempt.resend_at >= attempt.sent_at + timeout / 20
            {
                attempt.resend_at = attempt.resend_at.max(now + timeout / 40).min(attempt.sent_at + timeout / 6);
            }
        }
        // A reply that its successor overtook would otherwise stand until the next resend.
        let overtaken = (before, stance) == (Some(Stance::Ready), Stance::Waiting) && !committing;
        if overtaken || (lost && before != Some(stance)) {
            attempt.resend_at = attempt.resend_at.min(now + timeout / 500);
        }
        // The doubt alone proves nothing: one lossy member doubts every proposer, and all doubt one after its outage.
        if stance == Stance::Doubting && self.is_lossy_proposer(now) {
            self.candidacy.doubted_until = now + timeout * 3;
        }
        self.note_standing(now, from, standing);
        if lost && committing {
            self.abandon_attempt(now, &[]);
            self.candidacy.plan_by(now + timeout / 100);
        }
    }

    fn begin_commit(&mut self, now: BootTime, policy: &mut P) {
        let Some(attempt) = &self.attempt else { return };
        let standings = || attempt.seats.iter().filter_map(|seat| seat.reply.as_ref()).map(|(_, standing)| standing);
        let seq = standings().fold(self.sequences.committed, |seq, standing| seq.max(standing.committed)).after(1);
        if standings().any(|standing| standing.reserved < seq && !standing.disk_sick) {
            if let Some(attempt) = self.attempt.as_mut().filter(|attempt| attempt.seq < seq) {
                attempt.seq = seq;
                self.send_phase(now);
            }
            return;
        }
        let Some(attempt) = &mut self.attempt else { return };
        attempt.seq = seq;
        let ballots = attempt.ballots();
        let assessment = policy.assess(now, &ballots);
        if assessment.provisional {
            return;
        }
        if !assessment.refused.is_empty() || (attempt.proposal.passes && !assessment.passes) {
            self.abandon_attempt(now, &[]);
            return self.candidacy.plan_by(now + self.timeout() / 100);
        }
        attempt.committing = Some(policy.choose_leader(&ballots));
        attempt.outstanding = attempt.seats.len();
        attempt.seats.iter_mut().for_each(|seat| seat.heard_at = now);
        self.send_phase(now);
    }

    fn finish_commit(&mut self, now: BootTime, policy: &mut P) {
        let Some(attempt) = &self.attempt else { return };
        let Some(verdict) = policy.judge(now, &attempt.ballots()) else { return };
        let ring = RingId { seq: attempt.seq, representative: self.me.id };
        // Whatever else a member has said since, the install must fit the card that it committed with.
        for (id, seat) in attempt.ids().zip(&attempt.seats) {
            if let (Some(peer), Some((_, standing))) = (self.peers.get_mut(&id), &seat.reply) {
                peer.standing = Some(standing.clone());
            }
        }
        self.attempt = None;
        self.handle_install(now, ring, verdict, policy);
    }
}
