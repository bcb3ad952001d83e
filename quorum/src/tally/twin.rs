//! The tally against a twin that tries every subset, and knows only that a side must outweigh the rest.

use fastrand::Rng;
use totem::{BootTime, Held, NodeId};

use super::Tally;
use crate::disk::DiskId;
use crate::roll::{Roll, Voter};
use crate::{NodeSpec, Options, TieBreaker};

const NODES: usize = 6;
const EVERYONE: u32 = (1 << NODES) - 1;

fn ids() -> impl Iterator<Item = NodeId> + Clone {
    (1..=NODES as u32).filter_map(NodeId::new)
}

fn draw_roll(rng: &mut Rng) -> Roll {
    let mut roll = Roll {
        options: Options { two_node: rng.u8(..4) == 0, ..Options::default() },
        listed: true,
        voters: Default::default(),
        empty_seats: rng.u32(..8).saturating_sub(5),
        tie_breaker: None,
        disks: Default::default(),
    };
    for id in ids() {
        let spec = NodeSpec { votes: [0, 1, 1, 1, 2, 5][rng.usize(..6)], ..NodeSpec::default() };
        let voter = Voter { spec, suspended: rng.u8(..6) == 0 };
        roll.voters.extend((rng.u8(..3) > 0).then_some((id, voter)));
    }
    if rng.bool() {
        roll.options.tie_breaker = Some(TieBreaker::Lowest);
        roll.tie_breaker = rng.choice(roll.voters.keys().copied());
    }
    roll
}

fn has(set: u32, id: NodeId) -> bool {
    set >> (id.get() - 1) & 1 == 1
}

fn is_pair(roll: &Roll) -> bool {
    roll.options.two_node && roll.options.tie_breaker.is_none() && roll.voters.len() == 2
}

/// Pairs each vote inside the set off against one outside it, and sees who has any left.
fn twin_passes(roll: &Roll, set: u32) -> bool {
    let (mut inside, mut outside) = (Vec::new(), vec![(); roll.empty_seats as usize]);
    for (&id, voter) in roll.voters.iter().filter(|(_, voter)| !voter.suspended) {
        if has(set, id) { &mut inside } else { &mut outside }.extend((0..voter.spec.votes).map(drop));
    }
    if inside.is_empty() || is_pair(roll) {
        return !inside.is_empty();
    }
    while outside.pop().is_some() {
        if inside.pop().is_none() {
            return false;
        }
    }
    !inside.is_empty() || roll.tie_breaker.is_some_and(|id| has(set, id))
}

/// One roll, or the two of a joint record.
fn for_many_records(check: impl Fn(&[Roll], &Tally, &mut Rng)) {
    for seed in 0..1000 {
        let mut rng = Rng::with_seed(seed);
        let rolls: Vec<Roll> = (0..rng.usize(1..=2)).map(|_| draw_roll(&mut rng)).collect();
        check(&rolls, &Tally::by_id(&rolls, ids()), &mut rng);
    }
}

fn member_of(set: u32) -> impl Fn(usize) -> bool {
    move |position| set >> position & 1 == 1
}

#[test]
fn every_subset_gets_the_twins_verdict() {
    for_many_records(|rolls, tally, _| {
        for set in 0..=EVERYONE {
            let passes = rolls.iter().all(|roll| twin_passes(roll, set));
            assert_eq!(tally.passes(member_of(set)), passes, "{set:06b} under {rolls:?}");
            assert_eq!(tally.shortfall(member_of(set)).is_none(), passes, "{set:06b} under {rolls:?}");
        }
    });
}

#[test]
fn a_set_that_commits_meets_every_set_that_passes_either_roll() {
    for_many_records(|rolls, tally, _| {
        for set in (0..=EVERYONE).filter(|&set| tally.commits(member_of(set))) {
            assert!(rolls.iter().all(|roll| !twin_passes(roll, EVERYONE & !set)), "{set:06b} under {rolls:?}");
        }
    });
}

#[test]
fn the_lease_is_that_of_the_longest_lasting_subset_that_passes() {
    for_many_records(|rolls, tally, rng| {
        let ends: Vec<BootTime> = ids().map(|_| BootTime(rng.u64(..5))).collect();
        let lasts = |set: u32| (0..NODES).filter(|&at| member_of(set)(at)).map(|at| ends[at]).min();
        let passing = (0..=EVERYONE).filter(|&set| rolls.iter().all(|roll| twin_passes(roll, set)));
        let held: Vec<Held> = ends.iter().map(|&until| Held { until, stop_by: until }).collect();
        assert_eq!(tally.lease(&held).until, passing.filter_map(lasts).max().unwrap_or_default(), "{ends:?} {rolls:?}");
    });
}

/// Each id has two hosts, and the sets are of those that one ring has. The other ring has the bound disks.
#[test]
fn a_set_that_commits_without_every_voter_meets_each_quorum_in_a_bound_disk() {
    for seed in 0..1000 {
        let mut rng = Rng::with_seed(seed);
        let (mut roll, replaced) = (draw_roll(&mut rng), rng.u32(..=EVERYONE));
        ids().for_each(|id| roll.bind(id, DiskId::MIGRATED));
        let unbound: Vec<_> = ids().filter(|id| has(replaced, *id)).map(|id| (id, DiskId::draw(&mut rng))).collect();
        let tally = Tally::new([&roll], ids(), &unbound);
        let lacks_a_voter = |set: u32| ids().any(|id| !has(set, id) && roll.votes_of(id) > 0);
        for set in (0..=EVERYONE).filter(|&set| lacks_a_voter(set) && tally.commits(member_of(set))) {
            assert!(!twin_passes(&roll, EVERYONE & (!set | replaced)), "{set:06b} with {replaced:06b} under {roll:?}");
        }
    }
}
