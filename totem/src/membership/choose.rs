//! Which ring this node could represent, and whether it should propose it. Nothing here changes any state.
//!
//! Every candidate scores the nodes that it reaches, less those that back a better score. So the best candidate of
//! all has its whole reach, the next best has what is left, and while the faults stay the same nothing moves.

use std::cmp::Reverse;
use std::time::Duration;

use super::mesh;
use super::peers::{Peer, Peers};
use super::view::View;
use super::wire::{PeerStatus, Score};
use crate::bitmap::Bitmap;
use crate::{Assessment, Ballot, BootTime, Departure, MAX_NODES, Member, NodeId, Policy};

/// How things stand with this node at one instant.
pub struct Own<C> {
    pub now: BootTime,
    pub status: PeerStatus<C>,
    pub grace: Duration,
    /// It sends tokens, or gathers.
    pub is_candidate: bool,
    /// It has just become a backup token sender, and does not yet know whom it reaches.
    pub is_new_backup: bool,
    pub is_lossy: bool,
    /// No member is clearly nearer to most of the ring.
    pub is_near: bool,
    /// The best other candidate that it backs.
    pub backed: Option<Score>,
    /// The members that its token sender hears, if it has one.
    pub heard: Option<Bitmap>,
    /// Members that have stopped cleanly.
    pub stopped: Bitmap,
}

/// All that a choice depends on.
pub struct Snapshot<'a, P: Policy> {
    pub now: BootTime,
    pub own: &'a Own<P::VoterState>,
    pub view: &'a View,
    pub peers: &'a Peers<P::VoterState>,
    pub better_since: Option<BootTime>,
    pub is_proposing: bool,
    pub awaits_joiners: bool,
}

pub struct Choice {
    pub score: Score,
    /// Shunned nodes that the score counts all the same.
    pub needed: Vec<NodeId>,
    /// Nodes that it leaves out for a full mesh.
    pub outside_mesh: Vec<NodeId>,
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

/// The best set that this node could gather, and the nodes that it may not have.
struct Best {
    side: Side,
    refused: Vec<NodeId>,
    outside_mesh: Vec<NodeId>,
}

impl<P: Policy> Snapshot<'_, P> {
    pub fn choose(&self, policy: &mut P) -> Choice {
        let Best { side, refused, outside_mesh } = self.best_side(policy);
        let needed = side.ids.iter().copied().filter(|id| self.is_shunned(*id)).collect();
        let (score, better_since) = (side.score, self.better_since);
        let mut choice =
            Choice { score, needed, outside_mesh, better_since, again_at: BootTime::NEVER, decision: Decision::Stay };
        if side.assessment.provisional {
            return Choice { decision: Decision::Undecided, ..choice };
        } else if self.own.backed >= Some(score) || self.own.is_new_backup {
            return Choice { better_since: None, ..choice };
        }
        let representative = self.view.ring.member(self.view.ring.id.representative).and_then(|it| self.peers.of(it));
        let gives_way =
            self.own.backed.is_some_and(|it| !it.near && it.candidate.0 == self.view.ring.id.representative);
        let representative = representative.filter(|_| !gives_way);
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

    pub fn best_score(&self, policy: &mut P) -> Score {
        self.best_side(policy).side.score
    }

    /// Whether this node reaches one that its token sender leaves out for no reason but reach.
    pub fn reaches_more(&self, policy: &mut P) -> bool {
        let Self { now, view, .. } = *self;
        let backed = (self.own.backed.is_some() || self.is_proposing).then_some(self.own.status.score.candidate);
        self.peers.iter().filter(|(_, peer)| peer.is_reached(now, view)).any(|(id, peer)| {
            let Some(status) = &peer.status else { return false };
            match self.peers.position(view, id) {
                Some(at) => {
                    peer.health.answered_within(now, view.timing.cut_off())
                        && !self.own.heard.as_ref().is_some_and(|it| it.contains(at))
                }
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

    fn is_shunned(&self, id: NodeId) -> bool {
        self.peers.is(id, |peer| peer.health.is_shunned(self.now))
    }

    fn status(&self, id: NodeId) -> Option<&PeerStatus<P::VoterState>> {
        if id == self.view.me.id { Some(&self.own.status) } else { self.peers.status(id) }
    }

    /// Judges some nodes by what each last said, expecting every sound disk to reserve what is needed.
    fn assess(&self, ids: &[NodeId], policy: &mut P) -> Assessment {
        let (seq, voter_state) =
            (self.peers.next_seq(self.own.status.committed, ids.iter().copied()), policy.voter_state(self.now));
        let ballot = |&id: &NodeId| {
            let (status, peer) = (self.status(id)?, self.peers.get(id));
            let (incarnation, voter_state) =
                peer.map_or((self.view.me.incarnation, &voter_state), |it| (it.incarnation, &status.voter_state));
            Some(Ballot {
                id,
                incarnation,
                witness: status.witness,
                durable: status.reserved >= seq || !status.disk_sick,
                voter_state,
            })
        };
        let mut ballots = Vec::with_capacity(ids.len());
        ballots.extend(ids.iter().filter_map(ballot));
        policy.assess(self.now, &ballots)
    }

    fn side(&self, mut ids: Vec<NodeId>, policy: &mut P) -> Side {
        let assessment = self.assess(&ids, policy);
        ids.retain(|id| !assessment.refused.contains(id));
        let weights = ids.iter().filter_map(|id| self.status(*id)).map(|status| P::weight(&status.voter_state));
        // Loss counts only beside a failing path, or mere jitter would keep changing the representative.
        let fails = |id| self.peers.is(id, |peer| !peer.health.is_reached(self.now, self.view.timing));
        let score = Score {
            passes: assessment.passes,
            votes: weights.fold(0, u32::saturating_add),
            healthy: !(self.own.is_lossy && self.view.ring.ids().any(fails)),
            members: ids.len() as u16,
            keeps_leader: assessment.keeps_leader,
            near: self.own.is_near,
            incumbent: if self.view.represents() { self.view.size() as u16 - 1 } else { 0 },
            candidate: Reverse(self.view.me.id),
        };
        Side { ids, assessment, score }
    }

    /// `None` if all are kept.
    fn subset(&self, side: &Side, policy: &mut P, keep: impl Fn(NodeId) -> bool) -> Option<Side> {
        let kept = |id: &NodeId| *id == self.view.me.id || keep(*id);
        (!side.ids.iter().all(kept)).then(|| self.side(side.ids.iter().copied().filter(kept).collect(), policy))
    }

    fn backs_better(&self, id: NodeId, score: Score) -> bool {
        self.peers.status(id).is_some_and(|status| {
            let Reverse(candidate) = status.score.candidate;
            candidate != self.view.me.id && status.score > score && !self.peers.has_stopped(candidate)
        })
    }

    /// Whether a node could be in this one's ring at all. No outsider takes one out of a ring in which it has quorum.
    fn is_available(&self, id: NodeId, peer: &Peer<P::VoterState>) -> bool {
        let Some(status) = &peer.status else { return false };
        let with_us = self.is_member(id) && status.ring.seq <= self.view.ring.id.seq;
        let backs_us = status.score.candidate == Reverse(self.view.me.id);
        let taken = status.in_quorate_ring && !with_us && !backs_us && !self.own.status.in_quorate_ring;
        // A member counts however poor its path is. Else luck would decide which end of a lossy path has more votes.
        let answers = peer.stopped_at.is_none() && peer.health.answered_within(self.now, self.view.timing.reach());
        !self.view.me.witness && answers && (with_us || peer.health.is_good()) && !taken
    }

    /// The best part in which all reach each other. Between equals, members stay, and then those that lose no packets.
    fn best_mesh(&self, side: &Side, policy: &mut P) -> Option<Side> {
        let counts = |id| side.ids.binary_search(&id).is_ok() && self.peers.status(id).is_some_and(|it| !it.witness);
        let cuts = Vec::from_iter(self.peers.cuts(counts).take_while(|_| policy.needs_full_mesh()));
        let since = Some(self.now - self.view.timing.loss_memory());
        let sides =
            mesh::ways_to_part(&cuts).into_iter().filter_map(|out| self.subset(side, policy, |id| !out.contains(&id)));
        sides.max_by_key(|Side { ids, score, .. }| {
            let members = ids.iter().filter(|id| self.is_member(**id)).count();
            let lossy = ids.iter().filter(|id| self.peers.is(**id, |peer| peer.health.lost_at() > since)).count();
            (*score, members, Reverse(lossy), Reverse(ids.clone()))
        })
    }

    fn best_side(&self, policy: &mut P) -> Best {
        let Self { now, view, peers, .. } = *self;
        let available = peers.iter().filter(|(id, peer)| self.is_available(*id, peer));
        let mut ids: Vec<NodeId> = available.map(|(id, _)| id).take(MAX_NODES - 1).collect();
        ids.insert(ids.partition_point(|id| *id < view.me.id), view.me.id);
        let mut side = self.side(ids, policy);
        let refused = std::mem::take(&mut side.assessment.refused);

        // Nodes that are shunned or backing off are left out, unless quorum needs them.
        let unshunned = self.subset(&side, policy, |id| !self.is_shunned(id));
        side = unshunned.filter(|rest| rest.score.passes || !side.score.passes).unwrap_or(side);
        let backs_off = |peer: &Peer<P::VoterState>| peer.health.backs_off_until(now, view.timing).is_some();
        let welcome = self.subset(&side, policy, |id| view.ring.contains(id) || !peers.is(id, backs_off));
        side = welcome.filter(|rest| rest.score.passes).unwrap_or(side);
        let mut outside_mesh = Vec::new();
        if let Some(mesh) = self.best_mesh(&side, policy) {
            outside_mesh = std::mem::replace(&mut side, mesh).ids;
            outside_mesh.retain(|id| side.ids.binary_search(id).is_err());
        }
        loop {
            // A joiner can raise the sequence beyond a member's sick disk, and so cost more votes than it brings.
            if view.passes && !side.score.passes {
                let members = self.subset(&side, policy, |id| self.is_member(id));
                side =
                    members.filter(|members| members.score.passes || self.own.status.in_quorate_ring).unwrap_or(side);
            }
            match self.subset(&side, policy, |id| !self.backs_better(id, side.score)) {
                Some(rest) => side = rest,
                None => return Best { side, refused, outside_mesh },
            }
        }
    }

    /// Whether a member can no longer be in this node's ring, having installed or committed to a later one.
    fn has_moved_on(&self, peer: &Peer<P::VoterState>) -> bool {
        peer.status.as_ref().is_some_and(|it| it.ring != self.view.ring.id && it.committed > self.view.ring.id.seq)
    }

    /// Why a member that is not in this node's reach must go now, if it must.
    fn departure(&self, id: NodeId, peer: &Peer<P::VoterState>, refused: &[NodeId]) -> Option<Departure> {
        let (now, t) = (self.now, self.view.timing);
        if refused.contains(&id) {
            Some(Departure::Removed)
        } else if peer.health.is_shunned(now) {
            Some(Departure::Stuck)
        } else if peer.outside_mesh_since.is_some_and(|since| now >= since + t.mesh_patience()) {
            Some(Departure::Unreachable)
        } else if now >= peer.health.trusted_at() + t.timeout {
            Some(if now < peer.heard_at + t.lately() { Departure::Unreachable } else { Departure::Silent })
        } else {
            (self.has_moved_on(peer) && peer.health.answered_within(now, t.two_rounds()))
                .then_some(Departure::Unreachable)
        }
    }

    fn proposal(&self, side: Side, refused: &[NodeId], again_at: &mut BootTime, policy: &mut P) -> Option<Proposal> {
        let Self { now, view, .. } = *self;
        let (t, mut needed) = (view.timing, !view.represents() || self.own.status.needs_new_ring);
        let (mut staying, mut left) = (Vec::with_capacity(view.size()), Vec::new());
        for (position, member) in view.ring.members.iter().enumerate() {
            let departure = match self.peers.of(member) {
                _ if position == view.position => None,
                _ if self.own.stopped.contains(position) => Some(Departure::Stopped),
                None => Some(Departure::Restarted),
                Some(peer) if side.ids.binary_search(&member.id).is_ok() => {
                    let asks = peer.status.as_ref().is_some_and(|it| it.needs_new_ring && it.ring == view.ring.id);
                    needed |= asks || self.has_moved_on(peer);
                    None
                }
                Some(peer) => match self.departure(member.id, peer, refused) {
                    Some(departure) => Some(departure),
                    // It backs a better candidate, who will act.
                    None if peer.health.answered_within(now, t.reach()) && self.backs_better(member.id, side.score) => {
                        return None;
                    }
                    None if view.me.witness => Some(Departure::Unreachable),
                    None => {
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
        if view.me.witness && self.own.heard.is_some() {
            return None;
        }

        // Joiners wait for the next ring if the members have quorum and a change of their own to make.
        let members_alone = self.subset(&side, policy, |id| self.is_member(id));
        let (has_joiners, urgent) = (members_alone.is_some(), needed || !left.is_empty());
        let side = match members_alone {
            Some(members) if urgent && members.score.passes => members,
            Some(_) if self.awaits_joiners && !self.is_proposing => return None,
            _ if urgent || has_joiners || (side.score.passes && !view.passes) => side,
            _ => return None,
        };
        // A member on a poor path is no cause for a new ring, but it must not slow one down.
        let is_poor = |id| self.is_member(id) && self.peers.is(id, |peer| peer.health.stays_poor(now, t));
        let rest = self.subset(&side, policy, |id| !is_poor(id));
        if !self.own.is_lossy && rest.as_ref().unwrap_or(&side).score.passes {
            left.extend(staying.extract_if(.., |it| is_poor(it.id)).map(|member| (member, Departure::Unreachable)));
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Incarnation;
    use crate::membership::tests::{TIMING, ThreePass, at, id, ring_id, status, view};

    const NOW: u64 = 5000;

    /// Node 1 chooses in a ring of 1 to 4. There is a letter for each node from 2 on:
    ///
    /// `+` answers; `q` has been quiet for 0.8 T; `s` is silent; `p` answers one probe in five; `x` is shunned;
    /// `b` backs a better candidate; `Q` is in another quorate ring; `c` does not reach node 2; `C` has not for long.
    fn choose(representative: u32, nodes: &str, is_lossy: bool) -> Choice {
        let (view, mut peers) = (view(&[1, 2, 3, 4], representative), Peers::new());
        for (number, letter) in (2..).zip(nodes.chars()) {
            let peer = peers.meet(id(number), Incarnation(1));
            let quiet_for = if letter == 'q' {
                800
            } else if letter == 's' {
                1500
            } else {
                0
            };
            for time in (0..=NOW - quiet_for).step_by(100) {
                peer.health.probed(at(time), TIMING);
                if letter != 'p' || time % 500 == 0 {
                    peer.health.answered(at(time), Duration::ZERO, TIMING);
                }
            }
            peer.health.shun_until(if letter == 'x' { BootTime::NEVER } else { BootTime(0) });
            let mut status = status(if number <= 4 { view.ring.id } else { ring_id(7, number) }, letter == 'Q');
            if letter == 'b' {
                status.score = Score { passes: true, votes: 9, ..Score::lowest(id(9)) };
            }
            if "cC".contains(letter) {
                status.unreached = vec![id(2)];
            }
            peer.outside_mesh_since = "cC".contains(letter).then_some(at(NOW - 699 - u64::from(letter == 'C')));
            peer.status = Some(status);
        }
        let own = &Own {
            now: at(NOW),
            status: status(view.ring.id, !nodes.contains('Q')),
            grace: Duration::ZERO,
            is_candidate: true,
            is_new_backup: false,
            is_lossy,
            is_near: true,
            backed: None,
            heard: None,
            stopped: Bitmap::default(),
        };
        let (now, view, peers) = (own.now, &view, &peers);
        Snapshot { now, own, view, peers, better_since: None, is_proposing: false, awaits_joiners: false }
            .choose(&mut ThreePass)
    }

    fn proposed(choice: &Choice) -> Vec<u32> {
        let Decision::Propose(proposal) = &choice.decision else { return Vec::new() };
        proposal.members.iter().map(|member| member.id.get()).collect()
    }

    #[test]
    fn a_representative_proposes_only_what_its_reach_calls_for() {
        for (case, nodes, votes, ring) in [
            ("all is well", "+++", 4, vec![]),
            ("a member is quiet", "++q", 3, vec![]),
            ("a member is silent", "++s", 3, vec![1, 2, 3]),
            ("a joiner", "++++", 5, vec![1, 2, 3, 4, 5]),
            ("a joiner waits for the members' own change", "++s+", 4, vec![1, 2, 3]),
            ("unless quorum needs it", "+ss+", 3, vec![1, 2, 5]),
            ("a joiner on a poor path", "+++p", 4, vec![]),
            ("a joiner that has quorum elsewhere", "+++Q", 4, vec![]),
            ("a shunned member", "++x", 3, vec![1, 2, 3]),
            ("a shunned member that quorum needs", "+xs", 3, vec![1, 2, 3]),
            ("a member backs a better candidate", "+bs", 2, vec![]),
        ] {
            let choice = choose(1, nodes, false);
            assert_eq!((choice.score.votes, proposed(&choice)), (votes, ring), "{case}");
        }
    }

    #[test]
    fn a_member_on_a_poor_path_counts_and_causes_no_ring() {
        let choice = choose(1, "++p", false);
        assert_eq!((choice.score.votes, proposed(&choice)), (4, vec![]));
    }

    #[test]
    fn a_member_on_a_poor_path_is_left_out_of_the_next_ring() {
        for (case, nodes, is_lossy, ring) in [
            ("the rest pass", "++p+", false, vec![1, 2, 3, 5]),
            ("quorum needs it", "+ps", false, vec![1, 2, 3]),
            ("this node is the lossy one", "++p+", true, vec![1, 2, 3, 4, 5]),
        ] {
            assert_eq!(proposed(&choose(1, nodes, is_lossy)), ring, "{case}");
        }
    }

    #[test]
    fn a_full_mesh_leaves_out_as_few_as_it_can_and_only_after_a_wait() {
        for (case, nodes, outside, ring) in [
            ("a new cut", "++c", vec![4], vec![]),
            ("a lasting cut", "++C", vec![4], vec![1, 2, 3]),
            ("one is cut from two", "+cc", vec![2], vec![]),
            ("a joiner that is cut from a member", "+++c", vec![5], vec![]),
            ("a cut from a node that is gone", "s+c", vec![], vec![1, 3, 4]),
        ] {
            let choice = choose(1, nodes, false);
            let left_out = Vec::from_iter(choice.outside_mesh.iter().map(|id| id.get()));
            assert_eq!((left_out, proposed(&choice)), (outside, ring), "{case}");
        }
    }

    #[test]
    fn loss_counts_against_a_candidate_only_beside_a_failing_path() {
        for (nodes, is_lossy, healthy) in
            [("+++", true, true), ("++q", false, true), ("++q", true, false), ("++p", true, false)]
        {
            assert_eq!(choose(1, nodes, is_lossy).score.healthy, healthy, "{nodes}, lossy: {is_lossy}");
        }
        assert!(choose(1, "++p", true).score > choose(1, "++q", false).score, "votes come first");
    }

    #[test]
    fn a_choice_is_made_again_when_a_timeout_ends() {
        assert_eq!(choose(1, "++q", false).again_at, at(NOW + 200));
        for (representative, again_at, ring) in
            [('+', at(NOW + 1000), vec![]), ('q', at(NOW + 200), vec![]), ('s', BootTime::NEVER, vec![1, 3, 4])]
        {
            let choice = choose(2, &format!("{representative}++"), false);
            assert_eq!((choice.again_at, proposed(&choice)), (again_at, ring), "{representative}");
        }
    }
}
