//! The tally against a twin that tries every subset, and knows only that a side must outweigh the rest.

use fastrand::Rng;
use totem::{BootTime, Held, NodeId};

use super::Tally;
use crate::disk::DiskId;
use crate::voter_set::{Voter, VoterSet};
use crate::{NodeSpec, Options, TieBreaker};

const NODES: usize = 6;
const EVERYONE: u32 = (1 << NODES) - 1;

fn ids() -> impl Iterator<Item = NodeId> + Clone {
    (1..=NODES as u32).filter_map(NodeId::new)
}

fn draw_voter_set(rng: &mut Rng) -> VoterSet {
    let mut voter_set = VoterSet {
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
        voter_set.voters.extend((rng.u8(..3) > 0).then_some((id, voter)));
    }
    if rng.bool() {
        voter_set.options.tie_breaker = Some(TieBreaker::Lowest);
        voter_set.tie_breaker = rng.choice(voter_set.voters.keys().copied());
    }
    voter_set
}

fn has(set: u32, id: NodeId) -> bool {
    set >> (id.get() - 1) & 1 == 1
}

fn is_pair(voter_set: &VoterSet) -> bool {
    voter_set.options.two_node && voter_set.options.tie_breaker.is_none() && voter_set.voters.len() == 2
}

/// Pairs each vote inside the set off against one outside it, and sees who has any left.
fn twin_passes(voter_set: &VoterSet, set: u32) -> bool {
    let (mut inside, mut outside) = (Vec::new(), vec![(); voter_set.empty_seats as usize]);
    for (&id, voter) in voter_set.voters.iter().filter(|(_, voter)| !voter.suspended) {
        if has(set, id) { &mut inside } else { &mut outside }.extend((0..voter.spec.votes).map(drop));
    }
    if inside.is_empty() || is_pair(voter_set) {
        return !inside.is_empty();
    }
    while outside.pop().is_some() {
        if inside.pop().is_none() {
            return false;
        }
    }
    !inside.is_empty() || voter_set.tie_breaker.is_some_and(|id| has(set, id))
}

/// One voter set, or the two of a joint record.
fn for_many_records(check: impl Fn(&[VoterSet], &Tally, &mut Rng)) {
    for seed in 0..1000 {
        let mut rng = Rng::with_seed(seed);
        let voter_sets: Vec<VoterSet> = (0..rng.usize(1..=2)).map(|_| draw_voter_set(&mut rng)).collect();
        check(&voter_sets, &Tally::by_id(&voter_sets, ids()), &mut rng);
    }
}

fn member_of(set: u32) -> impl Fn(usize) -> bool {
    move |position| set >> position & 1 == 1
}

#[test]
fn every_subset_gets_the_twins_verdict() {
    for_many_records(|voter_sets, tally, _| {
        for set in 0..=EVERYONE {
            let passes = voter_sets.iter().all(|voter_set| twin_passes(voter_set, set));
            assert_eq!(tally.passes(member_of(set)), passes, "{set:06b} under {voter_sets:?}");
            assert_eq!(tally.shortfall(member_of(set)).is_none(), passes, "{set:06b} under {voter_sets:?}");
        }
    });
}

#[test]
fn a_set_that_commits_meets_every_set_that_passes_either_voter_set() {
    for_many_records(|voter_sets, tally, _| {
        for set in (0..=EVERYONE).filter(|&set| tally.commits(member_of(set))) {
            assert!(
                voter_sets.iter().all(|voter_set| !twin_passes(voter_set, EVERYONE & !set)),
                "{set:06b} under {voter_sets:?}"
            );
        }
    });
}

#[test]
fn the_lease_is_that_of_the_longest_lasting_subset_that_passes() {
    for_many_records(|voter_sets, tally, rng| {
        let ends: Vec<BootTime> = ids().map(|_| BootTime(rng.u64(..5))).collect();
        let lasts = |set: u32| (0..NODES).filter(|&at| member_of(set)(at)).map(|at| ends[at]).min();
        let passing = (0..=EVERYONE).filter(|&set| voter_sets.iter().all(|voter_set| twin_passes(voter_set, set)));
        let held: Vec<Held> = ends.iter().map(|&until| Held { until, stop_by: until }).collect();
        assert_eq!(
            tally.lease(&held).until,
            passing.filter_map(lasts).max().unwrap_or_default(),
            "{ends:?} {voter_sets:?}"
        );
    });
}

/// Each id has two hosts, and the sets are of those that one ring has. The other ring has the bound disks.
#[test]
fn a_set_that_commits_without_every_voter_meets_each_quorum_in_a_bound_disk() {
    for seed in 0..1000 {
        let mut rng = Rng::with_seed(seed);
        let (mut voter_set, replaced) = (draw_voter_set(&mut rng), rng.u32(..=EVERYONE));
        ids().for_each(|id| voter_set.bind(id, DiskId::MIGRATED));
        let unbound: Vec<_> = ids().filter(|id| has(replaced, *id)).map(|id| (id, DiskId::draw(&mut rng))).collect();
        let tally = Tally::new([&voter_set], ids(), &unbound);
        let lacks_a_voter = |set: u32| ids().any(|id| !has(set, id) && voter_set.votes_of(id) > 0);
        for set in (0..=EVERYONE).filter(|&set| lacks_a_voter(set) && tally.commits(member_of(set))) {
            assert!(
                !twin_passes(&voter_set, EVERYONE & (!set | replaced)),
                "{set:06b} with {replaced:06b} under {voter_set:?}"
            );
        }
    }
}
