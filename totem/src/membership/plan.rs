//! Which ring this node could represent, and whether it should propose it.
//!
//! Every candidate scores the nodes that it reaches, less those that follow a better score. So the best candidate of
//! all has its whole reach, the next best has what is left, and while the faults stay the same nothing moves.

use std::cmp::Reverse;
use std::time::Duration;

use super::Totem;
use super::peer::Peer;
use super::probe::CROWD;
use super::wire::Score;
use crate::{Assessment, Ballot, BootTime, Departure, Member, NodeId, Policy, RingSeq};

pub struct Candidacy {
    pub score: Score,
    plan_at: BootTime,
    /// Joiners that answer close together share one ring change: when the first answered, and when to stop waiting.
    joiners: Option<(BootTime, BootTime)>,
    /// Since when this node would make a better representative than the one that it has.
    better_since: Option<BootTime>,
    /// Until then any other candidate that passes goes before this node.
    pub doubted_until: BootTime,
    /// Until then any other candidate with as many votes does.
    pub unsteady_until: BootTime,
}

impl Candidacy {
    pub fn new(me: NodeId) -> Self {
        Self {
            score: Self::nobody(me),
            plan_at: BootTime::NEVER,
            joiners: None,
            better_since: None,
            doubted_until: BootTime(0),
            unsteady_until: BootTime(0),
        }
    }

    pub fn nobody(me: NodeId) -> Score {
        Score {
            passes: false,
            credible: false,
            votes: 0,
            steady: false,
            members: 0,
            keeps_leader: false,
            incumbent: 0,
            candidate: Reverse(me),
        }
    }

    pub fn plan_by(&mut self, at: BootTime) {
        self.plan_at = self.plan_at.min(at);
    }

    pub fn await_joiners(&mut self, now: BootTime, timeout: Duration, nodes: usize) {
        let first = self.joiners.map_or(now, |(first, _)| first);
        let quiet = Duration::from_micros(1500 + 200 * nodes as u64);
        let longest = if nodes > CROWD { timeout / 4 } else { timeout / 20 };
        self.joiners = Some((first, (now + quiet).min(first + longest.min(quiet * 10))));
    }

    pub fn begin_ring(&mut self) {
        (self.better_since, self.doubted_until, self.unsteady_until) = (None, BootTime(0), BootTime(0));
    }

    pub fn excuse(&mut self, now: BootTime, span: Duration) {
        self.better_since = self.better_since.map(|since| (since + span).min(now));
    }

    pub fn deadline(&self) -> BootTime {
        self.plan_at.min(self.joiners.map_or(BootTime::NEVER, |(_, until)| until))
    }
}

/// A ring worth proposing.
pub struct Proposal {
    pub members: Vec<Member>,
    pub left: Vec<(Member, Departure)>,
    pub passes: bool,
}

/// A set of nodes, this one included and sorted, with its judgement.
struct Side {
    ids: Vec<NodeId>,
    assessment: Assessment,
    score: Score,
}

impl<P: Policy> Totem<P> {
    /// The best candidate that this node backs, apart from `except`.
    pub(super) fn followed_score(&self, now: BootTime, except: Option<NodeId>) -> Option<Score> {
        let own = (self.carrier.is_some() || self.attempt.is_some()).then_some((self.me.id, self.candidacy.score));
        let invited = self.invitation.as_ref().map(|invitation| (invitation.proposer, invitation.score));
        let invited = invited.filter(|(proposer, _)| *proposer != self.me.id);
        let all = self.following.scores(now, self.timeout()).chain(own).chain(invited);
        all.filter(|(id, _)| Some(*id) != except).map(|(_, score)| score).max()
    }

    /// The least sequence that a ring of these nodes may have.
    pub(super) fn next_seq(&self, ids: impl Iterator<Item = NodeId>) -> RingSeq {
        let theirs = ids.filter_map(|id| self.peers.get(&id)?.standing.as_ref()).map(|standing| standing.committed);
        theirs.fold(self.sequences.committed, RingSeq::max).after(1)
    }

    /// Judges some nodes by what each last said, expecting every sound disk to reserve what is needed.
    pub(super) fn assess(&self, now: BootTime, ids: &[NodeId], policy: &mut P) -> Assessment {
        let (seq, card) = (self.next_seq(ids.iter().copied()), policy.card(now));
        let ballot = |&id: &NodeId| {
            if id == self.me.id {
                let durable = self.sequences.reserved >= seq || !self.sequences.disk_sick;
                return Some(Ballot {
                    id,
                    incarnation: self.me.incarnation,
                    witness: self.me.witness,
                    durable,
                    card: &card,
                });
            }
            let peer = self.peers.get(&id)?;
            let standing = peer.standing.as_ref()?;
            let durable = standing.reserved >= seq || !standing.disk_sick;
            Some(Ballot { id, incarnation: peer.incarnation, witness: standing.witness, durable, card: &standing.card })
        };
        let mut ballots = Vec::with_capacity(ids.len());
        ballots.extend(ids.iter().filter_map(ballot));
        policy.assess(now, &ballots)
    }

    fn side(&self, now: BootTime, mut ids: Vec<NodeId>, policy: &mut P) -> Side {
        let assessment = self.assess(now, &ids, policy);
        ids.retain(|id| !assessment.refused.contains(id));
        let theirs = ids.iter().filter_map(|id| self.peers.get(id)?.standing.as_ref());
        let votes = theirs.fold(P::weight(&policy.card(now)), |sum, it| sum.saturating_add(P::weight(&it.card)));
        let incumbent = if self.ring.id.representative == self.me.id { self.ring.members.len() as u16 - 1 } else { 0 };
        let (passes, keeps_leader, candidate) = (assessment.passes, assessment.keeps_leader, Reverse(self.me.id));
        let credible = passes && now >= self.candidacy.doubted_until;
        let steady = now >= self.candidacy.unsteady_until && !self.is_lossy_challenger(now, &ids, policy);
        let members = ids.len() as u16;
        let score = Score { passes, credible, votes, steady, members, keeps_leader, incumbent, candidate };
        Side { ids, assessment, score }
    }

    fn subset(&self, now: BootTime, side: &Side, policy: &mut P, keep: impl Fn(NodeId) -> bool) -> Option<Side> {
        let kept = |id: &NodeId| *id == self.me.id || keep(*id);
        (!side.ids.iter().all(kept)).then(|| self.side(now, side.ids.iter().copied().filter(kept).collect(), policy))
    }

    fn follows_better(&self, id: NodeId, score: Score) -> bool {
        let Some(standing) = self.peers.get(&id).and_then(|peer| peer.standing.as_ref()) else { return false };
        let Reverse(candidate) = standing.score.candidate;
        let stopped = || self.peers.get(&candidate).is_some_and(|peer| peer.stopped_at.is_some());
        candidate != self.me.id && standing.score > score && !stopped()
    }

    /// Whether a node that this one reaches could be in its ring at all.
    fn is_available(&self, now: BootTime, id: NodeId, peer: &Peer<P::Card>) -> bool {
        let Some(standing) = &peer.standing else { return false };
        let with_us = self.member_position(id).is_some() && standing.ring.seq <= self.ring.id.seq;
        let backs_us = standing.score.candidate == Reverse(self.me.id);
        let taken = standing.anchored && !with_us && !backs_us && !self.is_anchored(now);
        !self.me.witness && peer.is_reached(now, self.timeout()) && !taken
    }

    /// The best set that this node could gather, and the nodes that the policy refuses.
    fn best_side(&self, now: BootTime, policy: &mut P) -> (Side, Vec<NodeId>) {
        let mut ids = Vec::with_capacity(self.peers.len() + 1);
        ids.extend(self.peers.iter().filter(|(id, peer)| self.is_available(now, **id, peer)).map(|(id, _)| *id));
        ids.truncate(crate::MAX_NODES - 1);
        ids.insert(ids.partition_point(|id| *id < self.me.id), self.me.id);
        let mut side = self.side(now, ids, policy);
        let refused = std::mem::take(&mut side.assessment.refused);

        // Nodes that are shunned or backing off are left out, unless quorum needs them.
        let unshunned = |id: NodeId| self.peers.get(&id).is_none_or(|peer| now >= peer.shunned_until);
        if let Some(rest) =
            self.subset(now, &side, policy, unshunned).filter(|it| it.score.passes || !side.score.passes)
        {
            side = rest;
        }
        let welcome = |id: NodeId| {
            self.ring.contains(id)
                || self.peers.get(&id).is_none_or(|it| it.backs_off_until(now, self.timeout()).is_none())
        };
        if let Some(steady) = self.subset(now, &side, policy, welcome).filter(|steady| steady.score.passes) {
            side = steady;
        }
        loop {
            // A joiner can raise the sequence beyond a member's sick disk, and so cost more votes than it brings.
            if self.ring_passes
                && !side.score.passes
                && let Some(members) = self.subset(now, &side, policy, |id| self.member_position(id).is_some())
                && (members.score.passes || self.is_anchored(now))
            {
                side = members;
            }
            match self.subset(now, &side, policy, |id| !self.follows_better(id, side.score)) {
                Some(rest) => side = rest,
                None => return (side, refused),
            }
        }
    }

    pub(super) fn tend_candidacy(&mut self, now: BootTime, policy: &mut P) {
        if now >= self.candidacy.deadline() {
            self.reconsider_now(now, policy);
        }
    }

    /// Scores this node's reach, and starts, changes or drops its proposal to match.
    pub(super) fn reconsider_now(&mut self, now: BootTime, policy: &mut P) {
        self.candidacy.plan_at = BootTime::NEVER;
        self.candidacy.joiners.take_if(|(_, until)| now >= *until);
        if self.carrier.is_none() && self.attempt.is_none() && !self.probing.is_gathering(now) {
            return self.candidacy.better_since = None;
        }
        if self.is_commit_viable(now) {
            return;
        }
        let (side, refused) = self.best_side(now, policy);
        self.candidacy.score = side.score;
        // One that quorum needs is judged afresh, or it would pay for an old fault whenever another node returned.
        for (_, peer) in
            self.peers.iter_mut().filter(|(_, peer)| now < peer.shunned_until).filter(|(id, _)| side.ids.contains(id))
        {
            peer.shunned_until = BootTime(0);
        }
        if side.assessment.provisional {
            return;
        }
        let proposal = self.may_propose(now).then(|| self.proposal(now, side, &refused, policy)).flatten();
        self.pursue(now, proposal);
    }

    /// Whether this node would rather propose a ring itself than accept one of this score.
    pub(super) fn outbids(&mut self, now: BootTime, score: Score, policy: &mut P) -> bool {
        if !self.probing.is_gathering(now) || self.best_side(now, policy).0.score <= score {
            return false;
        }
        self.candidacy.better_since = Some(now - self.timeout());
        self.reconsider_now(now, policy);
        self.attempt.is_some()
    }

    fn may_propose(&mut self, now: BootTime) -> bool {
        let (timeout, representative) = (self.timeout(), self.ring.id.representative);
        let best = self.followed_score(now, Some(self.me.id)).is_none_or(|followed| followed < self.candidacy.score);
        if !best || self.carrier.as_ref().is_some_and(|it| !it.has_listened() && representative != self.me.id) {
            self.candidacy.better_since = None;
            return false;
        }
        let peer = self.member_position(representative).and_then(|_| self.peers.get(&representative));
        let Some(peer) = peer.filter(|peer| peer.stopped_at.is_none() && !self.has_moved_on(peer)) else { return true };
        // A representative may stall for most of a timeout without being replaced.
        let turn_at = (*self.candidacy.better_since.get_or_insert(now)).min(peer.trusted_at) + timeout;
        if now < turn_at {
            self.candidacy.plan_by(turn_at);
        }
        now >= turn_at
    }

    /// Whether a member can no longer be in this node's ring, having installed or committed to a later one.
    fn has_moved_on(&self, peer: &Peer<P::Card>) -> bool {
        peer.standing.as_ref().is_some_and(|it| it.ring != self.ring.id && it.committed > self.ring.id.seq)
    }

    fn proposal(&mut self, now: BootTime, side: Side, refused: &[NodeId], policy: &mut P) -> Option<Proposal> {
        let (timeout, ring) = (self.timeout(), self.ring.clone());
        let mut needed = ring.id.representative != self.me.id || self.is_unsettled();
        let (mut staying, mut left, mut poor) = (Vec::with_capacity(ring.members.len()), Vec::new(), Vec::new());
        for (position, member) in ring.members.iter().enumerate() {
            let peer = self.peers.get(&member.id).filter(|peer| peer.incarnation == member.incarnation);
            let departure = match peer {
                _ if position == self.position => None,
                _ if self.promises.is_released(position) => Some(Departure::Stopped),
                None => Some(Departure::Restarted),
                Some(peer) if side.ids.binary_search(&member.id).is_ok() => {
                    needed |= self.has_moved_on(peer)
                        || peer.standing.as_ref().is_some_and(|it| it.unsettled && it.ring == ring.id);
                    None
                }
                Some(_) if refused.contains(&member.id) => Some(Departure::Removed),
                Some(peer) if now < peer.shunned_until => Some(Departure::Stuck),
                Some(peer) if now >= peer.trusted_at + timeout => Some(self.silence(now, member.id)),
                Some(peer) if self.has_moved_on(peer) && peer.answered_within(now, timeout / 4) => {
                    Some(Departure::Unreachable)
                }
                // It backs a better candidate, who will act.
                Some(peer) if peer.is_reached(now, timeout) && self.follows_better(member.id, side.score) => {
                    return None;
                }
                Some(_) if self.me.witness => Some(Departure::Unreachable),
                Some(peer) => {
                    let silent_at = peer.trusted_at + timeout;
                    if peer.is_poor_for(now, timeout) {
                        poor.push(*member);
                    }
                    // Members that failed together fall silent moments apart, and must not each restart the attempt.
                    let pause = if self.attempt.is_some() { timeout / 100 } else { Duration::ZERO };
                    self.candidacy.plan_by(silent_at.max(now + pause));
                    None
                }
            };
            match departure {
                Some(departure) => left.push((*member, departure)),
                None => staying.push(*member),
            }
        }
        if self.me.witness && self.is_fed(now) {
            return None;
        }

        // Joiners wait for the next ring if the members have quorum and a change of their own to make.
        let members_alone = self.subset(now, &side, policy, |id| self.member_position(id).is_some());
        let (has_joiners, urgent) = (members_alone.is_some(), needed || !left.is_empty());
        let gathering = self.candidacy.joiners.is_some() && self.attempt.is_none();
        let side = match members_alone {
            Some(members) if urgent && members.score.passes => members,
            Some(_) if gathering => return None,
            _ if urgent || has_joiners || (side.score.passes && !self.ring_passes) => side,
            _ => return None,
        };
        // A member on a poor path is no cause for a new ring, but it must not slow one down.
        if side.score.passes {
            staying.retain(|member| !poor.contains(member));
            left.extend(poor.into_iter().map(|member| (member, Departure::Unreachable)));
        }
        let joiner = |&id: &NodeId| {
            let peer = self.peers.get(&id).filter(|_| self.member_position(id).is_none())?;
            Some(Member { id, incarnation: peer.incarnation, witness: peer.standing.as_ref()?.witness })
        };
        staying.extend(side.ids.iter().filter_map(joiner));
        staying.sort_unstable_by_key(|member| member.id);
        Some(Proposal { members: staying, left, passes: side.score.passes })
    }

    /// Why a member that gives no answers is dropped.
    fn silence(&self, now: BootTime, id: NodeId) -> Departure {
        let heard_at = self.transport.contacts.get(&id).and_then(|contact| contact.session.as_ref()?.heard_at);
        if heard_at.is_some_and(|at| now < at + self.timeout() / 2) {
            Departure::Unreachable
        } else {
            Departure::Silent
        }
    }
}
