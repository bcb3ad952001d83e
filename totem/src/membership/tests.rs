//! What the parts' tests share, and tests of rules that span several parts. Node 1 is the one under test, and T is 1 s.

use minicbor::{Decode, Encode};

use super::wire::Roster;
use super::*;
use crate::{Assessment, Ballot};

pub const T: Duration = Duration::from_secs(1);
pub const TIMING: Timing = Timing { timeout: T };

pub fn at(millis: u64) -> BootTime {
    BootTime(0) + Duration::from_secs(100) + Duration::from_millis(millis)
}

pub fn id(number: u32) -> NodeId {
    NodeId::new(number).unwrap()
}

pub fn members(numbers: &[u32]) -> Vec<Member> {
    numbers.iter().map(|&number| Member { id: id(number), incarnation: Incarnation(1), witness: false }).collect()
}

pub fn ring_id(seq: u64, representative: u32) -> RingId {
    RingId { seq: RingSeq(seq), representative: id(representative) }
}

pub fn terms() -> Terms {
    Terms::new(T, Duration::ZERO)
}

/// Ring 10, which passes.
pub fn view(numbers: &[u32], representative: u32) -> View {
    let ring = Ring { id: ring_id(10, representative), members: members(numbers), leader: Some(id(1)) };
    View { me: ring.members[0], ring: ring.into(), position: 0, passes: true, timing: TIMING }
}

pub fn status(ring: RingId, in_quorate_ring: bool) -> PeerStatus<Votes> {
    PeerStatus {
        ring,
        committed: ring.seq,
        reserved: RingSeq(100),
        score: Score::lowest(ring.representative),
        in_quorate_ring,
        needs_new_ring: false,
        disk_sick: false,
        witness: false,
        voter_state: Votes(1),
        unreached: Vec::new(),
        distance_ms: None,
    }
}

pub fn invite(attempt: u64, seq: u64, numbers: &[u32]) -> Invite {
    Invite {
        attempt,
        seq: RingSeq(seq),
        score: Score { passes: true, votes: 9, ..Score::lowest(id(9)) },
        in_quorate_ring: false,
        valid_for: 5 * T,
        roster: Roster::Whole(members(numbers)),
        left: Vec::new(),
        stopped: Vec::new(),
    }
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Votes(#[n(0)] u32);

/// Any three nodes pass.
#[derive(Debug)]
pub struct ThreePass;

impl Policy for ThreePass {
    type VoterState = Votes;
    type Verdict = bool;
    type Message = ();

    fn voter_state(&self, _: BootTime) -> Votes {
        Votes(1)
    }
    fn hear(&mut self, _: BootTime, _: NodeId, _: &Votes) {}
    fn needs_full_mesh(&self) -> bool {
        true
    }
    fn weight(voter_state: &Votes) -> u32 {
        voter_state.0
    }
    fn assess(&mut self, _: BootTime, ballots: &[Ballot<'_, Votes>]) -> Assessment {
        Assessment { passes: ballots.len() >= 3, ..Assessment::default() }
    }
    fn choose_leader(&mut self, _: &[Ballot<'_, Votes>]) -> Option<NodeId> {
        None
    }
    fn judge(&mut self, _: BootTime, ballots: &[Ballot<'_, Votes>]) -> Option<bool> {
        Some(ballots.len() >= 3)
    }
    fn abridge(&self, verdict: &bool, _: &Votes) -> bool {
        *verdict
    }
    fn complete(&self, verdict: bool) -> Option<bool> {
        Some(verdict)
    }
    fn passes(verdict: &bool) -> bool {
        *verdict
    }
    fn resigned_by(&self, _: BootTime) -> BootTime {
        BootTime(0)
    }
}

fn deliver(totem: &mut Totem<ThreePass>, from: u32, message: Message<ThreePass>) {
    totem.handle_message(at(1), Origin { node: id(from), link: 0 }, message, &mut ThreePass);
    totem.advance(at(1), &mut ThreePass);
}

/// In ring 10 of nodes 1 to 3, with a lease. It has also met node 4.
fn quorate_node() -> Totem<ThreePass> {
    let (me, key) = (members(&[1])[0], &Key::from_material(b"key"));
    let setup = Setup { me, cluster: "test", key, multicast: None, offer: terms(), reserved: RingSeq(0) };
    let mut totem = Totem::new(setup, at(0));
    totem.set_disk(RingSeq(100), false);
    (2..=4).for_each(|number| _ = totem.peers.meet(id(number), Incarnation(1)));
    deliver(&mut totem, 2, Message::Invite(invite(1, 10, &[1, 2, 3])));
    deliver(&mut totem, 2, Message::Commit { attempt: 1, seq: RingSeq(10), leader: None });
    deliver(&mut totem, 2, Message::Install { ring: ring_id(10, 2), verdict: true, token: None });
    assert_eq!(totem.ring().id, ring_id(10, 2));
    totem.promises.hold_all([1, 2], at(0), terms());
    totem.set_lease(at(900));
    totem
}

#[test]
fn an_invitation_from_before_a_stall_does_not_open_a_quorate_node_to_an_outsider() {
    let mut totem = quorate_node();
    // Node 4 wakes, and sends what it wrote while it still had quorum.
    deliver(&mut totem, 4, Message::Invite(Invite { in_quorate_ring: true, ..invite(1, 11, &[1, 2, 3, 4]) }));
    assert_eq!(totem.acceptor.backed().map(|(proposer, _)| proposer), Some(id(4)));
    deliver(&mut totem, 4, Message::Invite(invite(2, 11, &[1, 4])));
    assert!(totem.acceptor.backed().is_none());
    assert!(totem.promises.may_give(1, RingSeq(10)), "its partners are still promised");
}

#[test]
fn a_node_that_backed_an_outsider_without_quorum_goes_on_backing_it() {
    let mut totem = quorate_node();
    totem.set_lease(at(0));
    deliver(&mut totem, 4, Message::Invite(invite(1, 11, &[1, 2, 3, 4])));
    totem.set_lease(at(900));
    deliver(&mut totem, 4, Message::Invite(invite(2, 11, &[1, 2, 4])));
    assert!(totem.acceptor.backed().is_some());
}

#[test]
fn only_a_member_in_a_ring_that_left_this_node_behind_voids_promises() {
    for (case, from, seq, quorate, still_held) in [
        ("a member in this ring", 2, 10, true, [true, true]),
        ("a member's late packet", 2, 9, true, [true, true]),
        ("an outsider in a later ring", 4, 11, true, [true, true]),
        ("a member that merely left", 2, 11, false, [false, true]),
        ("a member in a later quorate ring", 2, 11, true, [false, false]),
    ] {
        let mut totem = quorate_node();
        let status = status(ring_id(seq, from), quorate);
        deliver(
            &mut totem,
            from,
            Message::Ping(Ping { sent: 0, asks: false, seeking: true, multicast: false, status }),
        );
        assert_eq!([1, 2].map(|position| totem.promises.held(position).until > at(1)), still_held, "{case}");
    }
}

#[test]
fn a_later_ring_that_includes_this_node_voids_nothing() {
    let mut totem = quorate_node();
    deliver(&mut totem, 2, Message::Invite(invite(2, 11, &[1, 2, 3, 4])));
    deliver(&mut totem, 2, Message::Commit { attempt: 2, seq: RingSeq(11), leader: None });
    let status = status(ring_id(11, 2), true);
    deliver(&mut totem, 3, Message::Ping(Ping { sent: 0, asks: true, seeking: true, multicast: false, status }));
    assert!(totem.held().all(|held| held.until > at(900)));
}

#[test]
fn a_rival_ring_with_the_committed_sequence_voids_promises() {
    let mut totem = quorate_node();
    deliver(&mut totem, 2, Message::Invite(invite(2, 11, &[1, 2, 3, 4])));
    deliver(&mut totem, 2, Message::Commit { attempt: 2, seq: RingSeq(11), leader: None });
    let status = status(ring_id(11, 3), true);
    deliver(&mut totem, 3, Message::Ping(Ping { sent: 0, asks: false, seeking: true, multicast: false, status }));
    assert!([1, 2].iter().all(|&position| totem.promises.held(position).until <= at(1)));
}
