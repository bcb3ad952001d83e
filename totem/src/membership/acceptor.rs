//! Forming a ring, as a member: accepting an invitation, waiting out promises, and committing.

use std::time::Duration;

use super::peers::Peers;
use super::view::View;
use super::wire::{Invite, Roster, Score, Stance};
use crate::promise::Promises;
use crate::{BootTime, Departure, MAX_NODES, Member, NodeId, Ring, RingId, RingSeq};

/// A proposer, and the number of its attempt.
pub type AttemptId = (NodeId, u64);

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// It waits for its promises and its disk, and is then ready.
    Invited,
    Committing {
        leader: Option<NodeId>,
    },
}

/// The one proposal that this node has accepted. Until it commits, it may still change its mind.
struct Invitation {
    id: AttemptId,
    stage: Stage,
    score: Score,
    seq: RingSeq,
    members: Vec<Member>,
    left: Vec<(NodeId, Departure)>,
    /// The positions in the installed ring that it leaves out.
    left_out: Vec<usize>,
    /// This node has backed the proposer since a time when it had no quorum itself.
    backed_freely: bool,
    valid_for: Duration,
    lapses_at: BootTime,
    waits_until: BootTime,
    /// What the proposer was last told.
    told: Option<Stance>,
}

/// The last ring that this node committed to, until it installs it. It outlives the invitation.
struct Commitment {
    id: AttemptId,
    ring: Ring,
    left: Vec<(NodeId, Departure)>,
}

/// This node's ring sequences, and what its disk says of them.
#[derive(Clone, Copy)]
pub struct Sequences {
    pub committed: RingSeq,
    /// The highest that a proposer has asked it to reserve.
    pub wanted: RingSeq,
    pub reserved: RingSeq,
    pub disk_sick: bool,
}

pub struct Acceptor {
    sequences: Sequences,
    invitation: Option<Invitation>,
    commitment: Option<Commitment>,
    /// It has stopped claiming to lead the installed ring.
    resigned: bool,
}

impl Acceptor {
    pub fn new(committed: RingSeq, reserved: RingSeq) -> Self {
        let sequences = Sequences { committed, wanted: committed, reserved, disk_sick: false };
        Self { sequences, invitation: None, commitment: None, resigned: false }
    }

    pub fn sequences(&self) -> Sequences {
        self.sequences
    }

    pub fn set_disk(&mut self, reserved: RingSeq, sick: bool) {
        (self.sequences.reserved, self.sequences.disk_sick) = (reserved, sick);
    }

    pub fn has_resigned(&self) -> bool {
        self.resigned
    }

    pub fn deadline(&self) -> BootTime {
        self.invitation.as_ref().map_or(BootTime::NEVER, |held| held.lapses_at.min(held.waits_until))
    }

    pub fn backed(&self) -> Option<(NodeId, Score)> {
        self.invitation.as_ref().map(|held| (held.id.0, held.score))
    }

    pub fn is_committed_beyond(&self, view: &View) -> bool {
        self.sequences.committed > view.ring.id.seq
    }

    /// Whether a commit that came to nothing has left this node unable to go on in its ring.
    pub fn needs_new_ring(&self, view: &View) -> bool {
        let committing = self.invitation.as_ref().is_some_and(|held| held.stage != Stage::Invited);
        !committing && (self.resigned || self.is_committed_beyond(view))
    }

    /// An old invitation that arrives late would hold promises back for nothing.
    pub fn is_stale<C>(&self, view: &View, peers: &Peers<C>, from: NodeId, invite: &Invite) -> bool {
        let stated = peers.status(from).map(|status| status.committed);
        Some(invite.seq) <= stated.max(peers.position(view, from).map(|_| view.ring.id.seq))
            || peers.is(from, |peer| invite.attempt < peer.first_live_attempt)
            || self.invitation.as_ref().is_some_and(|held| held.id.0 == from && invite.attempt < held.id.1)
    }

    /// No outsider takes a node out of a ring in which it has quorum, unless the node backed it before that. The
    /// outsider checks that too, but by what it last heard, which may be from before a stall.
    pub fn is_closed_to<C>(&self, view: &View, peers: &Peers<C>, from: NodeId, invite: &Invite) -> bool {
        let outsider = !invite.in_quorate_ring && peers.position(view, from).is_none();
        outsider && !self.backs_freely(from) && !self.is_committed_beyond(view)
    }

    fn backs_freely(&self, proposer: NodeId) -> bool {
        self.invitation.as_ref().is_some_and(|held| held.id.0 == proposer && held.backed_freely)
    }

    /// False for a repeat. An error is the reply to send.
    pub fn accept(
        &mut self,
        now: BootTime,
        view: &View,
        promises: &mut Promises,
        (from, invite): (NodeId, Invite),
        has_quorum: bool,
        is_retired: impl Fn(&Member) -> bool,
    ) -> Result<bool, Stance> {
        let Invite { attempt, seq, score, valid_for, roster, left, .. } = invite;
        let valid_for = valid_for.min(view.timing.longest_invitation());
        if let Some(held) = self.invitation.as_mut().filter(|held| held.id == (from, attempt)) {
            if held.stage == Stage::Invited {
                (held.score, held.seq, held.lapses_at, held.told) = (score, held.seq.max(seq), now + valid_for, None);
            }
            return Ok(false);
        }
        let members = read_roster(view, roster, &left).ok_or(Stance::NeedsFullRoster)?;
        let sound = members.len() <= MAX_NODES
            && members.is_sorted_by(|a, b| a.id < b.id)
            && members.contains(&view.me)
            && members.iter().any(|member| member.id == from);
        if !sound {
            return Err(Stance::Refused);
        }
        // A retired incarnation's commitment may be one that its successor has forgotten, and gone against.
        if let Some(joiner) = members.iter().find(|it| view.ring.member(it.id) != Some(it) && is_retired(it)) {
            return Err(Stance::Disputes(joiner.id));
        }
        let stays = |it: &Member| members.binary_search_by_key(&it.id, |it| it.id).is_ok_and(|at| members[at] == *it);
        let left_out: Vec<usize> = (0..view.size()).filter(|&at| !stays(&view.ring.members[at])).collect();
        promises.withhold(&left_out);
        self.invitation = Some(Invitation {
            id: (from, attempt),
            stage: Stage::Invited,
            score,
            seq,
            members,
            left,
            left_out,
            backed_freely: !has_quorum || self.backs_freely(from),
            valid_for,
            lapses_at: now + valid_for,
            waits_until: BootTime::NEVER,
            told: None,
        });
        Ok(true)
    }

    /// Returns the reply, if it cannot wait for `advance`.
    pub fn handle_commit(
        &mut self,
        now: BootTime,
        view: &View,
        id: AttemptId,
        seq: RingSeq,
        leader: Option<NodeId>,
    ) -> Option<Stance> {
        let ring = RingId { seq, representative: id.0 };
        let repeated = self.commitment.as_ref().is_some_and(|it| (it.ring.id, it.id) == (ring, id));
        match self.invitation.as_mut().filter(|held| held.id == id) {
            Some(held) if repeated || seq > self.sequences.committed => {
                (held.stage, held.seq) = (Stage::Committing { leader }, seq);
                (held.lapses_at, held.told) = (now + held.valid_for, None);
                None
            }
            _ if repeated => Some(Stance::Committed),
            _ => (view.ring.id != ring).then_some(Stance::Refused),
        }
    }

    /// Drops an invitation of that proposer, if its attempt is numbered up to this.
    pub fn withdraw(&mut self, promises: &mut Promises, proposer: NodeId, up_to: u64) {
        if self.invitation.take_if(|held| held.id.0 == proposer && held.id.1 <= up_to).is_some() {
            promises.withhold(&[]);
        }
    }

    /// Returns a reply that is due. Nothing here will act as leader after `resigned_by`, if this node resigns now.
    pub fn advance(
        &mut self,
        now: BootTime,
        view: &View,
        promises: &mut Promises,
        resigned_by: BootTime,
    ) -> Option<(AttemptId, Stance)> {
        if self.invitation.take_if(|held| now >= held.lapses_at).is_some() {
            promises.withhold(&[]);
        }
        let (held, sequences) = (self.invitation.as_mut()?, &mut self.sequences);
        sequences.wanted = sequences.wanted.max(held.seq);
        let done = self.commitment.as_ref().is_some_and(|it| it.id == held.id);
        let mut free_at = held.left_out.iter().map(|&at| promises.given_until(at)).max().unwrap_or_default();
        if matches!(held.stage, Stage::Committing { leader } if leader != Some(view.me.id)) && !done {
            self.resigned |= view.ring.leader == Some(view.me.id);
            free_at = free_at.max(resigned_by);
        }
        held.waits_until = if now < free_at && !done { free_at } else { BootTime::NEVER };
        let stance = match held.stage {
            _ if done => Stance::Committed,
            _ if now < free_at => Stance::Waiting,
            Stage::Invited if sequences.reserved < held.seq && !sequences.disk_sick => Stance::Waiting,
            Stage::Invited => Stance::Ready,
            Stage::Committing { leader } => {
                assert!(held.seq > sequences.committed, "a committed sequence only rises");
                sequences.committed = held.seq;
                held.left_out.iter().for_each(|&position| promises.part(now, position));
                let id = RingId { seq: held.seq, representative: held.id.0 };
                let ring = Ring { id, members: held.members.clone(), leader };
                self.commitment = Some(Commitment { id: held.id, ring, left: held.left.clone() });
                Stance::Committed
            }
        };
        (held.told.replace(stance) != Some(stance)).then_some((held.id, stance))
    }

    pub fn awaits_install(&self, ring: RingId) -> bool {
        self.commitment.as_ref().is_some_and(|commitment| commitment.ring.id == ring)
    }

    /// Returns the ring that this node committed to, and the members of `old` that are not in it.
    pub fn install(
        &mut self,
        old: &View,
        promises: &Promises,
        passes: bool,
    ) -> Option<(View, Vec<(Member, Departure)>)> {
        let Commitment { ring, left: told, .. } = self.commitment.take()?;
        assert!(ring.id.seq == self.sequences.committed && ring.id.seq > old.ring.id.seq, "rings only move on");
        (self.invitation, self.resigned) = (None, false);
        let gone = old.ring.members.iter().enumerate().filter(|(_, it)| ring.member(it.id) != Some(it));
        let left = gone.map(|(position, &member)| match told.iter().find(|(id, _)| *id == member.id) {
            _ if promises.is_released(position) => (member, Departure::Stopped),
            _ if ring.contains(member.id) => (member, Departure::Restarted),
            told => (member, told.map_or(Departure::Unreachable, |(_, why)| *why)),
        });
        let (left, position) = (left.collect(), ring.position(old.me.id)?);
        Some((View { ring: ring.into(), position, passes, ..*old }, left))
    }
}

fn read_roster(view: &View, roster: Roster, left: &[(NodeId, Departure)]) -> Option<Vec<Member>> {
    match roster {
        Roster::Whole(members) => Some(members),
        Roster::Changed { base, mut added } if base == view.ring.id => {
            let stays = |member: &&Member| left.binary_search_by_key(&member.id, |(id, _)| *id).is_err();
            added.extend(view.ring.members.iter().filter(stays));
            added.sort_by_key(|member| member.id);
            Some(added)
        }
        Roster::Changed { .. } | Roster::Same => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::membership::tests::{at, id, invite, ring_id, terms, view};

    /// Node 1, which leads ring 10 of 1 to 3, has promised node 3 until 1 s, and has sequences up to 20 on disk.
    struct Node(Acceptor, View, Promises);

    impl Node {
        fn new() -> Self {
            let view = view(&[1, 2, 3], 2);
            let mut promises = Promises::new(&view.ring, terms());
            promises.give(at(0), 2);
            Self(Acceptor::new(RingSeq(10), RingSeq(20)), view, promises)
        }

        fn invite(&mut self, invite: Invite) -> Result<bool, Stance> {
            self.0.accept(at(0), &self.1, &mut self.2, (id(2), invite), true, |member| member.id == id(7))
        }

        fn commit(&mut self, attempt: u64, seq: u64, leader: u32) -> Option<Stance> {
            self.0.handle_commit(at(0), &self.1, (id(2), attempt), RingSeq(seq), Some(id(leader)))
        }

        /// Its holders of leadership take until 2 s to stop.
        fn reply(&mut self, millis: u64) -> Option<Stance> {
            self.0.advance(at(millis), &self.1, &mut self.2, at(2000)).map(|(_, stance)| stance)
        }
    }

    #[test]
    fn an_unsound_roster_is_turned_down() {
        let changed = |base| Invite { roster: Roster::Changed { base, added: Vec::new() }, ..invite(1, 11, &[]) };
        for (case, invite, answer) in [
            ("sound", invite(1, 11, &[1, 2]), Ok(true)),
            ("without this node", invite(1, 11, &[2, 3]), Err(Stance::Refused)),
            ("without the proposer", invite(1, 11, &[1, 3]), Err(Stance::Refused)),
            ("a node twice", invite(1, 11, &[1, 2, 2]), Err(Stance::Refused)),
            ("a retired incarnation", invite(1, 11, &[1, 2, 7]), Err(Stance::Disputes(NodeId::new(7).unwrap()))),
            ("a change of this ring", changed(ring_id(10, 2)), Ok(true)),
            ("a change of another", changed(ring_id(9, 2)), Err(Stance::NeedsFullRoster)),
        ] {
            assert_eq!(Node::new().invite(invite), answer, "{case}");
        }
    }

    #[test]
    fn it_is_ready_once_its_promises_and_its_disk_allow() {
        for (case, ring, seq, disk_sick, millis, stance) in [
            ("nobody is left out", &[1, 2, 3][..], 11, false, 0, Stance::Ready),
            ("a promise runs", &[1, 2], 11, false, 999, Stance::Waiting),
            ("it has ended", &[1, 2], 11, false, 1000, Stance::Ready),
            ("the sequence is not on disk", &[1, 2, 3], 21, false, 0, Stance::Waiting),
            ("and never will be", &[1, 2, 3], 21, true, 0, Stance::Ready),
        ] {
            let mut node = Node::new();
            node.0.set_disk(RingSeq(20), disk_sick);
            node.invite(invite(1, seq, ring)).unwrap();
            assert_eq!(node.reply(millis), Some(stance), "{case}");
        }
    }

    #[test]
    fn it_commits_only_when_nothing_binds_it() {
        for (case, attempt, seq, leader, millis, stance) in [
            ("a commit that came too early", 1, 11, 1, 999, Stance::Waiting),
            ("the promise has ended", 1, 11, 1, 1000, Stance::Committed),
            ("another leader, while its holders run", 1, 11, 2, 1999, Stance::Waiting),
            ("they have stopped", 1, 11, 2, 2000, Stance::Committed),
            ("a sequence that it has passed", 1, 9, 1, 1000, Stance::Refused),
            ("an attempt that it never accepted", 2, 11, 1, 1000, Stance::Refused),
        ] {
            let mut node = Node::new();
            node.invite(invite(1, 11, &[1, 2])).unwrap();
            assert_eq!(node.commit(attempt, seq, leader).or_else(|| node.reply(millis)), Some(stance), "{case}");
            assert_eq!(node.0.awaits_install(ring_id(11, 2)), stance == Stance::Committed, "{case}");
            assert_eq!(node.0.has_resigned(), leader == 2, "{case}");
        }
    }

    #[test]
    fn an_invitation_can_be_undone_and_a_commitment_cannot() {
        for committed in [false, true] {
            let mut node = Node::new();
            node.invite(invite(1, 11, &[1, 2])).unwrap();
            assert!(!node.2.may_give(2, RingSeq(10)));
            if committed {
                node.commit(1, 11, 1);
                node.reply(1000);
            }
            assert_eq!(node.reply(5000), None, "it has lapsed");
            assert_eq!((node.2.may_give(2, RingSeq(10)), node.0.needs_new_ring(&node.1)), (!committed, committed));
        }
    }
}
