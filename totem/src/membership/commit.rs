//! Forming a ring, as a member: accepting an invitation, waiting out promises, and committing.

use std::time::Duration;

use super::Totem;
use super::wire::{Invite, Message, Roster, Score, Stance};
use crate::transport::Route;
use crate::{BootTime, Departure, MAX_NODES, Member, NodeId, Policy, Ring, RingId, RingSeq};

/// The one proposal that this node has accepted. Until it commits, it may still change its mind.
pub struct Invitation {
    pub proposer: NodeId,
    attempt: u64,
    pub score: Score,
    seq: RingSeq,
    members: Vec<Member>,
    left: Vec<(NodeId, Departure)>,
    /// The positions in the installed ring that it leaves out.
    left_out: Vec<usize>,
    /// This node goes on promising them, as it reaches one that the proposer may have missed by its own fault.
    in_doubt: bool,
    was_ready: bool,
    /// This node has backed the proposer since a time when it had no quorum itself.
    backed_freely: bool,
    valid_for: Duration,
    lapses_at: BootTime,
    /// Set by the commit message: the leader that it names.
    commit: Option<Option<NodeId>>,
    /// What the proposer was last told.
    told: Option<Stance>,
    waits_until: BootTime,
}

impl Invitation {
    pub fn is_committing(&self) -> bool {
        self.commit.is_some()
    }

    pub fn deadline(&self) -> BootTime {
        self.lapses_at.min(self.waits_until)
    }
}

/// The last ring that this node committed to, if it has not installed it.
pub struct Commitment {
    pub ring: Ring,
    pub attempt: u64,
    pub left: Vec<(NodeId, Departure)>,
}

impl<P: Policy> Totem<P> {
    /// Once true, the installed ring may change nothing that this node has stated for the next.
    pub fn is_committed_beyond_ring(&self) -> bool {
        self.sequences.committed > self.ring.id.seq
    }

    fn reply(&mut self, now: BootTime, to: NodeId, attempt: u64, stance: Stance, policy: &P) {
        let standing = self.standing(now, policy);
        self.send(now, &[to], Route::AllLinks, Message::Reply { attempt, stance, standing });
    }

    pub(super) fn handle_invite(&mut self, now: BootTime, from: NodeId, invite: Invite, policy: &mut P) {
        let Invite { attempt, seq, score, anchored, valid_for, roster, left, stopped } = invite;
        // An old invitation that arrives late would hold promises back for nothing.
        let stated = self.peers.get(&from).and_then(|peer| peer.standing.as_ref()).map(|standing| standing.committed);
        let passed = stated.max(self.member_position(from).map(|_| self.ring.id.seq)).is_some_and(|past| seq <= past);
        let given_up = self.peers.get(&from).is_some_and(|peer| attempt < peer.first_live_attempt);
        if passed
            || given_up
            || self.invitation.as_ref().is_some_and(|held| held.proposer == from && attempt < held.attempt)
        {
            return;
        }
        for member in stopped.iter().filter(|member| member.id != from) {
            self.note_stop(now, member.id, member.incarnation);
        }
        let own = from == self.me.id;
        let unwelcome = !own
            && ((!anchored && self.is_closed_to(now, from))
                || self.followed_score(now, Some(from)) > Some(score)
                || self.outbids(now, score, policy));
        if unwelcome {
            self.withdraw_if(|held| held.proposer == from);
            return self.reply(now, from, attempt, Stance::Refused, policy);
        }
        // A repeated invitation does not list again whom it leaves out.
        let held = self.invitation.as_ref().filter(|held| (held.proposer, held.attempt) == (from, attempt));
        let doubted = self.doubted_departures(now, from, held.map_or(&left, |held| &held.left));
        self.check_departures(now, &doubted, policy);
        let valid_for = valid_for.min(self.timeout() * 64);
        if let Some(held) = self.invitation.as_mut().filter(|held| (held.proposer, held.attempt) == (from, attempt)) {
            if held.commit.is_none() {
                (held.score, held.seq, held.lapses_at, held.told) = (score, held.seq.max(seq), now + valid_for, None);
            }
            return;
        }
        let Some(members) = self.read_roster(roster, &left) else {
            return self.reply(now, from, attempt, Stance::Puzzled, policy);
        };
        if !self.is_sound(from, &members) {
            return self.reply(now, from, attempt, Stance::Refused, policy);
        }
        if !own {
            self.abandon_attempt(now, &[]);
        }
        let stays = |member: &Member| {
            members.binary_search_by_key(&member.id, |it| it.id).is_ok_and(|at| members[at] == *member)
        };
        let left_out: Vec<usize> = (0..self.ring.members.len()).filter(|&at| !stays(&self.ring.members[at])).collect();
        self.promises.withhold(&left_out);
        let backed_freely = !self.is_anchored(now) || self.backs_freely(from);
        self.invitation = Some(Invitation {
            proposer: from,
            attempt,
            score,
            seq,
            members,
            left,
            left_out,
            in_doubt: false,
            was_ready: false,
            backed_freely,
            valid_for,
            lapses_at: now + valid_for,
            commit: None,
            told: None,
            waits_until: BootTime::NEVER,
        });
    }

    /// No outsider takes a node out of a ring in which it has quorum, unless the node backed it before that. The
    /// outsider checks that too, but by what it last heard, which may be from before a stall.
    fn is_closed_to(&self, now: BootTime, proposer: NodeId) -> bool {
        self.is_anchored(now)
            && !self.backs_freely(proposer)
            && !self.is_committed_beyond_ring()
            && self.member_position(proposer).is_none()
    }

    fn backs_freely(&self, proposer: NodeId) -> bool {
        self.invitation.as_ref().is_some_and(|held| held.proposer == proposer && held.backed_freely)
    }

    fn read_roster(&self, roster: Roster, left: &[(NodeId, Departure)]) -> Option<Vec<Member>> {
        match roster {
            Roster::Whole(members) => Some(members),
            Roster::Changed { base, mut added } if base == self.ring.id => {
                let stays = |member: &&Member| left.binary_search_by_key(&member.id, |(id, _)| *id).is_err();
                added.extend(self.ring.members.iter().filter(stays));
                added.sort_by_key(|member| member.id);
                Some(added)
            }
            Roster::Changed { .. } | Roster::Same => None,
        }
    }

    fn is_sound(&self, proposer: NodeId, members: &[Member]) -> bool {
        // A retired incarnation's commitment may be one that its successor has forgotten, and gone against.
        let retired = |member: &Member| {
            self.ring.member(member.id) != Some(member) && self.transport.is_retired(member.id, member.incarnation)
        };
        members.len() <= MAX_NODES
            && members.is_sorted_by(|a, b| a.id < b.id)
            && members.contains(&self.me)
            && members.iter().any(|member| member.id == proposer)
            && !members.iter().any(retired)
    }

    pub(super) fn handle_commit(
        &mut self,
        now: BootTime,
        from: NodeId,
        attempt: u64,
        seq: RingSeq,
        leader: Option<NodeId>,
        policy: &P,
    ) {
        let id = RingId { seq, representative: from };
        let repeated = self.commitment.as_ref().is_some_and(|it| (it.ring.id, it.attempt) == (id, attempt));
        match self.invitation.as_mut().filter(|held| (held.proposer, held.attempt) == (from, attempt)) {
            Some(held) if repeated || seq > self.sequences.committed => {
                (held.seq, held.commit, held.lapses_at, held.told) = (seq, Some(leader), now + held.valid_for, None);
            }
            _ if repeated => self.reply(now, from, attempt, Stance::Committed, policy),
            _ if self.ring.id == id => {}
            _ => self.reply(now, from, attempt, Stance::Refused, policy),
        }
    }

    pub(super) fn end_attempts_below(&mut self, proposer: NodeId, first_live: u64) {
        if let Some(peer) = self.peers.get_mut(&proposer) {
            peer.first_live_attempt = peer.first_live_attempt.max(first_live);
        }
        self.withdraw_if(|held| held.proposer == proposer && held.attempt < first_live);
    }

    pub(super) fn withdraw_if(&mut self, condition: impl FnOnce(&mut Invitation) -> bool) {
        if self.invitation.take_if(condition).is_some() {
            self.promises.withhold(&[]);
        }
    }

    pub(super) fn tend_invitation(&mut self, now: BootTime, policy: &P) {
        self.withdraw_if(|held| now >= held.lapses_at);
        // A promise that was renewed after `Ready` would hold up the commit, which the others cannot undo.
        let open = self.invitation.as_ref().filter(|held| held.commit.is_none() && !held.was_ready);
        let in_doubt =
            open.is_some_and(|held| self.reaches_any(now, &self.doubted_departures(now, held.proposer, &held.left)));
        let Some(held) = &mut self.invitation else { return };
        if std::mem::replace(&mut held.in_doubt, in_doubt) != in_doubt {
            self.promises.withhold(if in_doubt { &[] } else { &held.left_out });
        }
        let sequences = &mut self.sequences;
        sequences.wanted = sequences.wanted.max(held.seq);
        let done = self
            .commitment
            .as_ref()
            .is_some_and(|it| (it.ring.id.representative, it.attempt) == (held.proposer, held.attempt));

        let mut free_at = held.left_out.iter().map(|&at| self.promises.given_until(at)).max().unwrap_or_default();
        if held.commit.is_some_and(|leader| leader != Some(self.me.id)) && !done {
            self.resigned |= self.ring.leader == Some(self.me.id);
            free_at = free_at.max(policy.resigned_by(now));
        }
        held.waits_until = if now < free_at && !done { free_at } else { BootTime::NEVER };
        let stance = match held.commit {
            _ if done => Stance::Committed,
            _ if in_doubt => Stance::Doubting,
            _ if now < free_at => Stance::Waiting,
            None if sequences.reserved < held.seq && !sequences.disk_sick => Stance::Waiting,
            None => Stance::Ready,
            Some(leader) => {
                sequences.committed = held.seq;
                held.left_out.iter().for_each(|&position| self.promises.part(position));
                let id = RingId { seq: held.seq, representative: held.proposer };
                let ring = Ring { id, members: held.members.clone(), leader };
                self.commitment = Some(Commitment { ring, attempt: held.attempt, left: held.left.clone() });
                Stance::Committed
            }
        };
        held.was_ready |= stance == Stance::Ready;
        if held.told.replace(stance) != Some(stance) {
            let (proposer, attempt) = (held.proposer, held.attempt);
            self.reply(now, proposer, attempt, stance, policy);
        }
    }
}
