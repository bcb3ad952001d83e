//! Which ring this node could represent, and whether it should propose it. Nothing here changes any state.
//!
//! Every candidate scores the nodes that it reaches, less those that back a better score. So the best candidate of
//! all has its whole reach, the next best has what is left, and while the faults stay the same nothing moves.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::candidacy::Candidacy;
use super::peers::{Peer, Peers};
use super::view::View;
use super::wire::{PeerStatus, Score};
use crate::bitmap::Bitmap;
use crate::transport::Contact;
use crate::{Assessment, Ballot, BootTime, Departure, MAX_NODES, Member, NodeId, Policy};

/// All that a choice depends on.
pub struct Snapshot<'a, C> {
    pub now: BootTime,
    pub view: &'a View,
    /// What this node would say of itself now.
    pub own: PeerStatus<C>,
    pub peers: &'a Peers<C>,
    pub contacts: &'a BTreeMap<NodeId, Contact>,
    pub candidacy: &'a Candidacy,
    /// Members that have stopped cleanly.
    pub stopped: &'a Bitmap,
    /// Members that this node's token sender hears; empty if it has none.
    pub heard: Bitmap,
    /// A full node sends it tokens, and hears it.
    pub is_served: bool,
    /// The best other candidate that this node backs.
    pub backed: Option<Score>,
    /// It has just become a backup token sender, and does not yet know whom it reaches.
    pub is_new_backup: bool,
    pub is_proposing: bool,
}

pub struct Choice {
    pub score: Score,
    /// The nodes that the score counts.
    pub reach: Vec<NodeId>,
    pub better_since: Option<BootTime>,
    /// When time alone may change the choice.
    pub again_at: BootTime,
    pub decision: Decision,
}

pub enum Decision {
    /// The policy awaits something, and an attempt that is under way goes on.
    Undecided,
    Stay,
    Propose(Proposal),
}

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

impl<C> Snapshot<'_, C> {
    pub fn choose<P: Policy<Card = C>>(&self, policy: &mut P) -> Choice {
        let (side, refused) = self.best_side(policy);
        let (score, reach, better_since) = (side.score, side.ids.clone(), self.candidacy.better_since());
        let mut choice = Choice { score, reach, better_since, again_at: BootTime::NEVER, decision: Decision::Stay };
        if side.assessment.provisional {
            return Choice { decision: Decision::Undecided, ..choice };
        } else if self.backed >= Some(score) || self.is_new_backup {
            return Choice { better_since: None, ..choice };
        }
        let representative = self.view.ring.member(self.view.ring.id.representative).and_then(|it| self.peers.of(it));
        if let Some(peer) = representative.filter(|peer| peer.stopped_at.is_none() && !self.has_moved_on(peer)) {
            // A representative may stall for most of a timeout without being replaced.
            let since = (*choice.better_since.get_or_insert(self.now)).min(peer.health.trusted_at());
            if self.now < since + self.view.timing.timeout {
                return Choice { again_at: since + self.view.timing.timeout, ..choice };
            }
        }
        let proposal = self.proposal(side, &refused, &mut choice.again_at, policy);
        Choice { decision: proposal.map_or(Decision::Stay, Decision::Propose), ..choice }
    }

    pub fn best_score<P: Policy<Card = C>>(&self, policy: &mut P) -> Score {
        self.best_side(policy).0.score
    }

    /// Whether this node reaches one that its token sender leaves out for no reason but reach.
    pub fn reaches_more<P: Policy<Card = C>>(&self, policy: &mut P) -> bool {
        let Self { now, view, .. } = *self;
        let backed = (self.backed.is_some() || self.is_proposing).then_some(self.own.score.candidate);
        self.peers.iter().filter(|(_, peer)| peer.is_reached(now, view)).any(|(id, peer)| {
            let Some(status) = &peer.status else { return false };
            match self.peers.position(view, id) {
                Some(at) => peer.health.answered_within(now, view.timing.cut_off()) && !self.heard.contains(at),
                None => {
                    Some(status.score.candidate) != backed
                        && !status.in_quorate_ring
                        && peer.health.backs_off_until(now, view.timing).is_none()
                        && self.assess(&[view.me.id.min(id), view.me.id.max(id)], policy).refused.is_empty()
                }
            }
        })
    }

    fn is_member(&self, id: NodeId) -> bool {
        self.peers.position(self.view, id).is_some()
    }

    fn status(&self, id: NodeId) -> Option<&PeerStatus<C>> {
        if id == self.view.me.id { Some(&self.own) } else { self.peers.status(id) }
    }

    /// Judges some nodes by what each last said, expecting every sound disk to reserve what is needed.
    fn assess<P: Policy<Card = C>>(&self, ids: &[NodeId], policy: &mut P) -> Assessment {
        let (seq, card) = (self.peers.next_seq(self.own.committed, ids.iter().copied()), policy.card(self.now));
        let ballot = |&id: &NodeId| {
            let (status, peer) = (self.status(id)?, self.peers.get(id));
            let (incarnation, card) =
                peer.map_or((self.view.me.incarnation, &card), |it| (it.incarnation, &status.card));
            Some(Ballot {
                id,
                incarnation,
                witness: status.witness,
                durable: status.reserved >= seq || !status.disk_sick,
                card,
            })
        };
        let mut ballots = Vec::with_capacity(ids.len());
        ballots.extend(ids.iter().filter_map(ballot));
        policy.assess(self.now, &ballots)
    }

    fn side<P: Policy<Card = C>>(&self, mut ids: Vec<NodeId>, policy: &mut P) -> Side {
        let assessment = self.assess(&ids, policy);
        ids.retain(|id| !assessment.refused.contains(id));
        let weights = ids.iter().filter_map(|id| self.status(*id)).map(|status| P::weight(&status.card));
        let score = Score {
            passes: assessment.passes,
            credible: assessment.passes && self.candidacy.is_credible(self.now),
            votes: weights.fold(0, u32::saturating_add),
            steady: self.candidacy.is_steady(self.now) && !self.is_lossy_challenger(&ids, policy),
            members: ids.len() as u16,
            keeps_leader: assessment.keeps_leader,
            incumbent: if self.view.represents() { self.view.size() as u16 - 1 } else { 0 },
            candidate: Reverse(self.view.me.id),
        };
        Side { ids, assessment, score }
    }

    /// Whether this node would drop a member that its token sender hears, and has a quorum only by lossy paths.
    fn is_lossy_challenger<P: Policy<Card = C>>(&self, reach: &[NodeId], policy: &mut P) -> bool {
        let Self { now, view, .. } = *self;
        let drops = |(position, id)| reach.binary_search(&id).is_err() && self.heard.contains(position);
        if view.represents() || !view.passes || !view.ring.ids().enumerate().any(drops) {
            return false;
        }
        let lost = |peer: &Peer<C>| peer.health.has_lost_within(now, view.timing.timeout);
        let clean = reach.iter().copied().filter(|&id| !(view.ring.contains(id) && self.peers.is(id, lost)));
        let clean: Vec<NodeId> = clean.collect();
        clean.len() < reach.len() && !self.assess(&clean, policy).passes
    }

    /// `None` if all are kept.
    fn subset<P: Policy<Card = C>>(&self, side: &Side, policy: &mut P, keep: impl Fn(NodeId) -> bool) -> Option<Side> {
        let kept = |id: &NodeId| *id == self.view.me.id || keep(*id);
        (!side.ids.iter().all(kept)).then(|| self.side(side.ids.iter().copied().filter(kept).collect(), policy))
    }

    fn backs_better(&self, id: NodeId, score: Score) -> bool {
        self.peers.status(id).is_some_and(|status| {
            let Reverse(candidate) = status.score.candidate;
            candidate != self.view.me.id
                && status.score > score
                && !self.peers.is(candidate, |it| it.stopped_at.is_some())
        })
    }

    /// Whether a node could be in this one's ring at all. No outsider takes one out of a ring in which it has quorum.
    fn is_available(&self, id: NodeId, peer: &Peer<C>) -> bool {
        let Some(status) = &peer.status else { return false };
        let with_us = self.is_member(id) && status.ring.seq <= self.view.ring.id.seq;
        let backs_us = status.score.candidate == Reverse(self.view.me.id);
        let taken = status.in_quorate_ring && !with_us && !backs_us && !self.own.in_quorate_ring;
        !self.view.me.witness && peer.is_reached(self.now, self.view) && !taken
    }

    /// The best set that this node could gather, and the nodes that the policy refuses.
    fn best_side<P: Policy<Card = C>>(&self, policy: &mut P) -> (Side, Vec<NodeId>) {
        let Self { now, view, peers, .. } = *self;
        let available = peers.iter().filter(|(id, peer)| self.is_available(*id, peer));
        let mut ids: Vec<NodeId> = available.map(|(id, _)| id).take(MAX_NODES - 1).collect();
        ids.insert(ids.partition_point(|id| *id < view.me.id), view.me.id);
        let mut side = self.side(ids, policy);
        let refused = std::mem::take(&mut side.assessment.refused);

        // Nodes that are shunned or backing off are left out, unless quorum needs them.
        let unshunned = self.subset(&side, policy, |id| !peers.is(id, |peer| peer.health.is_shunned(now)));
        side = unshunned.filter(|rest| rest.score.passes || !side.score.passes).unwrap_or(side);
        let backs_off = |peer: &Peer<C>| peer.health.backs_off_until(now, view.timing).is_some();
        let welcome = self.subset(&side, policy, |id| view.ring.contains(id) || !peers.is(id, backs_off));
        side = welcome.filter(|rest| rest.score.passes).unwrap_or(side);
        loop {
            // A joiner can raise the sequence beyond a member's sick disk, and so cost more votes than it brings.
            if view.passes && !side.score.passes {
                let members = self.subset(&side, policy, |id| self.is_member(id));
                side = members.filter(|members| members.score.passes || self.own.in_quorate_ring).unwrap_or(side);
            }
            match self.subset(&side, policy, |id| !self.backs_better(id, side.score)) {
                Some(rest) => side = rest,
                None => return (side, refused),
            }
        }
    }

    /// Whether a member can no longer be in this node's ring, having installed or committed to a later one.
    fn has_moved_on(&self, peer: &Peer<C>) -> bool {
        peer.status.as_ref().is_some_and(|it| it.ring != self.view.ring.id && it.committed > self.view.ring.id.seq)
    }

    /// Why a member that is not in this node's reach must go now, if it must.
    fn departure(&self, id: NodeId, peer: &Peer<C>, refused: &[NodeId]) -> Option<Departure> {
        let (now, t) = (self.now, self.view.timing);
        let heard_at = || self.contacts.get(&id)?.session.as_ref()?.heard_at;
        if refused.contains(&id) {
            Some(Departure::Removed)
        } else if peer.health.is_shunned(now) {
            Some(Departure::Stuck)
        } else if now >= peer.health.trusted_at() + t.timeout {
            let heard = heard_at().is_some_and(|at| now < at + t.lately());
            Some(if heard { Departure::Unreachable } else { Departure::Silent })
        } else {
            (self.has_moved_on(peer) && peer.health.answered_within(now, t.two_rounds()))
                .then_some(Departure::Unreachable)
        }
    }

    fn proposal<P: Policy<Card = C>>(
        &self,
        side: Side,
        refused: &[NodeId],
        again_at: &mut BootTime,
        policy: &mut P,
    ) -> Option<Proposal> {
        let Self { now, view, .. } = *self;
        let (t, mut needed) = (view.timing, !view.represents() || self.own.needs_new_ring);
        let (mut staying, mut left, mut poor) = (Vec::with_capacity(view.size()), Vec::new(), Vec::new());
        for (position, member) in view.ring.members.iter().enumerate() {
            let departure = match self.peers.of(member) {
                _ if position == view.position => None,
                _ if self.stopped.contains(position) => Some(Departure::Stopped),
                None => Some(Departure::Restarted),
                Some(peer) if side.ids.binary_search(&member.id).is_ok() => {
                    let asks = peer.status.as_ref().is_some_and(|it| it.needs_new_ring && it.ring == view.ring.id);
                    needed |= asks || self.has_moved_on(peer);
                    None
                }
                Some(peer) => match self.departure(member.id, peer, refused) {
                    Some(departure) => Some(departure),
                    // It backs a better candidate, who will act.
                    None if peer.is_reached(now, view) && self.backs_better(member.id, side.score) => return None,
                    None if view.me.witness => Some(Departure::Unreachable),
                    None => {
                        poor.extend(peer.health.stays_poor(now, t).then_some(*member));
                        let earliest = if self.is_proposing { now + t.retry() } else { now };
                        *again_at = (*again_at).min(earliest.max(peer.health.trusted_at() + t.timeout));
                        None
                    }
                },
            };
            match departure {
                Some(departure) => left.push((*member, departure)),
                None => staying.push(*member),
            }
        }
        if view.me.witness && self.is_served {
            return None;
        }

        // Joiners wait for the next ring if the members have quorum and a change of their own to make.
        let members_alone = self.subset(&side, policy, |id| self.is_member(id));
        let (has_joiners, urgent) = (members_alone.is_some(), needed || !left.is_empty());
        let side = match members_alone {
            Some(members) if urgent && members.score.passes => members,
            Some(_) if self.candidacy.awaits_joiners() && !self.is_proposing => return None,
            _ if urgent || has_joiners || (side.score.passes && !view.passes) => side,
            _ => return None,
        };
        // A member on a poor path is no cause for a new ring, but it must not slow one down.
        if side.score.passes {
            staying.retain(|member| !poor.contains(member));
            left.extend(poor.into_iter().map(|member| (member, Departure::Unreachable)));
        }
        let joiner = |&id: &NodeId| {
            let peer = self.peers.get(id).filter(|_| !self.is_member(id))?;
            Some(Member { id, incarnation: peer.incarnation, witness: peer.status.as_ref()?.witness })
        };
        staying.extend(side.ids.iter().filter_map(joiner));
        staying.sort_unstable_by_key(|member| member.id);
        Some(Proposal { members: staying, left, passes: side.score.passes })
    }
}
