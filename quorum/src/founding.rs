//! When nodes without a founded record may make the first one.

use totem::NodeId;

use crate::card::{Ballot, claimed_votes, is_present};
use crate::roll::Roll;
use crate::{NodeSpec, Obstacle};

pub fn may_found(ballot: &Ballot<'_>) -> bool {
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

pub fn bind_founders(roll: &mut Roll, ballots: &[&Ballot<'_>]) {
    ballots.iter().for_each(|ballot| roll.bind(ballot.id, ballot.card.disk));
}

/// For members whose votes pass the roll that they would found.
pub fn obstacle(ballots: &[&Ballot<'_>]) -> Option<Obstacle> {
    let founders: Vec<&Ballot<'_>> = ballots.iter().copied().filter(|ballot| may_found(ballot)).collect();
    if let Some(objection) = objection_of_a_file(&founders, ballots.iter().any(|ballot| ballot.card.unblocked)) {
        return Some(objection);
    }
    if let Some((_, peer)) = ballots.iter().find_map(|ballot| ballot.card.hears) {
        return Some(Obstacle::ClusterExists(peer));
    }
    if founders.iter().filter_map(|ballot| ballot.card.file).any(|file| file.permit) {
        return None;
    }
    // A cluster that exists would include one of these files' nodes, and that one would not be blank.
    let votes = claimed_votes(ballots);
    let has_all = |ballot: &&Ballot<'_>| {
        ballot.card.file.is_some_and(|file| !file.was_reset && votes >= file.all)
            && ballot.card.unrecorded.iter().all(|run| run.is_within(ballots))
    };
    if !ballots.iter().all(has_all) {
        return Some(Obstacle::NeedsPermit);
    }
    ballots.iter().any(|ballot| ballot.card.listening).then_some(Obstacle::Listening)
}

/// A founding must pass every founder's own file.
fn objection_of_a_file(founders: &[&Ballot<'_>], unblocked: bool) -> Option<Obstacle> {
    let votes = claimed_votes(founders);
    founders.iter().filter_map(|ballot| ballot.card.file).find_map(|file| {
        let here = |holder: NodeId| is_present(founders, holder);
        if !file.bar.is_cleared(votes, file.bar.tie_breaker.is_some_and(here)) {
            return Some(file.bar.shortfall(votes));
        }
        (file.waits_for_all && votes < file.all && !unblocked).then_some(Obstacle::WaitForAll)
    })
}
