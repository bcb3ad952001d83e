//! Whether a set of nodes makes a quorate ring, by the newest rules that any of them holds.

use totem::NodeId;

use crate::card::Card;
use crate::roll::Roll;
use crate::rules::Rules;
use crate::{NodeSpec, Obstacle};

pub type Ballot<'a> = totem::Ballot<'a, Card>;

pub fn claimed_votes(ballots: &[&Ballot<'_>]) -> u32 {
    ballots.iter().fold(0, |sum, ballot| sum.saturating_add(ballot.card.votes))
}

fn may_found(ballot: &Ballot<'_>) -> bool {
    ballot.card.file.is_some_and(|file| !file.join_only)
}

/// A founding counts votes by number, so it names every founder that the files do not.
pub fn name_founders(roll: &mut Roll, ballots: &[&Ballot<'_>]) {
    for ballot in ballots.iter().filter(|ballot| may_found(ballot)) {
        if !roll.voters.contains_key(&ballot.id) && roll.has_seat_for(ballot.card.votes) {
            roll.name(ballot.id, NodeSpec { votes: ballot.card.votes, witness: ballot.witness, ..NodeSpec::default() });
        }
    }
}

/// By position: whether a member lacks the record, or has gone back on it.
pub fn stateless(rules: &Rules, ballots: &[&Ballot<'_>]) -> Vec<bool> {
    let accusations: Vec<_> = ballots.iter().flat_map(|ballot| &ballot.card.rolled_back).collect();
    let lacks = |ballot: &&Ballot<'_>| {
        if !rules.founded {
            return !may_found(ballot);
        }
        ballot.card.cluster != rules.cluster
            || accusations.iter().any(|(id, had)| *id == ballot.id && ballot.card.stamp < *had)
    };
    ballots.iter().map(lacks).collect()
}

/// `None` if the ring passes. For a founding, `rules` name the founders already.
pub fn obstacle(rules: &Rules, ballots: &[&Ballot<'_>]) -> Option<Obstacle> {
    let tally = rules.tally(ballots.iter().map(|ballot| ballot.id));
    let present = |id: NodeId| ballots.binary_search_by_key(&id, |ballot| ballot.id).is_ok();
    let those =
        |test: &dyn Fn(usize) -> bool| (0..ballots.len()).filter(|&at| test(at)).map(|at| ballots[at].id).collect();
    let stateless = stateless(rules, ballots);
    if !rules.founded && !tally.passes(|at| !stateless[at]) && stateless.contains(&true) {
        return Some(Obstacle::JoinOnly);
    }
    if let Some(shortfall) = tally.shortfall(|_| true) {
        return Some(shortfall);
    }

    let all_voters = rules.rolls().all(|roll| roll.voters.iter().all(|(id, voter)| voter.votes() == 0 || present(*id)));
    let unblocked = ballots.iter().any(|ballot| ballot.card.unblocked);
    if rules.roll.waits_for_all() && !unblocked && !all_voters {
        return Some(Obstacle::WaitForAll);
    }
    if !rules.founded
        && let Some(obstacle) = objection_of_a_file(ballots, unblocked)
    {
        return Some(obstacle);
    }

    // A node may have stored a step, or committed to a ring, that it no longer knows of. With every voter here,
    // some other member knows of it too, unless such nodes could have acted alone. For that to hold of this ring
    // in its turn, members that pass must have its sequence on disk.
    let unreliable = |at: usize| stateless[at] || !ballots[at].durable;
    let excused =
        rules.founded && all_voters && !tally.could_commit(unreliable) && tally.passes(|at| ballots[at].durable);
    let reliable = |at: usize| excused || !unreliable(at);
    if !tally.passes(reliable) {
        let lost = !tally.passes(|at| !stateless[at]);
        return Some(if lost {
            Obstacle::NoState(those(&|at| stateless[at]))
        } else {
            Obstacle::SickDisks(those(&unreliable))
        });
    }

    // A node that has just started may have promised anyone who is not here. Nobody can be, if all are.
    let whole = rules.named().all(present) && (rules.founded || rules.roll.listed || rules.roll.empty_seats == 0);
    let forgetful = |at: usize| ballots[at].card.forgetful && !whole;
    (!tally.passes(|at| reliable(at) && !forgetful(at))).then(|| Obstacle::JustStarted(those(&forgetful)))
}

/// A founding must pass every founder's own file.
fn objection_of_a_file(ballots: &[&Ballot<'_>], unblocked: bool) -> Option<Obstacle> {
    let founders: Vec<&Ballot<'_>> = ballots.iter().copied().filter(|ballot| may_found(ballot)).collect();
    let votes = claimed_votes(&founders);
    founders.iter().filter_map(|ballot| ballot.card.file).find_map(|file| {
        let here = |holder: NodeId| founders.binary_search_by_key(&holder, |ballot| ballot.id).is_ok();
        if !file.bar.is_cleared(votes, file.bar.tie_breaker.is_some_and(here)) {
            return Some(file.bar.shortfall(votes));
        }
        file.all.filter(|all| votes < *all && !unblocked).map(|_| Obstacle::WaitForAll)
    })
}

/// The leader of the last quorate ring that any of them was in.
pub fn sitting_leader(ballots: &[&Ballot<'_>]) -> Option<NodeId> {
    let (_, leader) = ballots.iter().filter_map(|ballot| ballot.card.leader).max()?;
    ballots.iter().any(|ballot| ballot.id == leader).then_some(leader)
}

/// The sitting leader if it is willing; else the highest priority, then the lowest id.
pub fn choose_leader(rules: &Rules, ballots: &[&Ballot<'_>]) -> Option<NodeId> {
    let sitting = sitting_leader(ballots);
    let deposed: Vec<NodeId> = ballots.iter().filter_map(|ballot| ballot.card.deposes).collect();
    let rank = |ballot: &&Ballot<'_>| {
        let spec = &rules.roll.voters.get(&ballot.id).filter(|voter| !voter.spec.witness && !ballot.witness)?.spec;
        let (willing, staying) = (!deposed.contains(&ballot.id), !ballot.card.stopping);
        Some((willing, sitting == Some(ballot.id), staying, spec.priority, std::cmp::Reverse(ballot.id)))
    };
    ballots.iter().filter_map(rank).max().map(|(.., id)| id.0)
}
