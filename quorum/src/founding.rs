//! When nodes without a founded record may make the first one.

use totem::NodeId;

use crate::voter_set::VoterSet;
use crate::voter_state::{Ballot, FileTerms, MAX_RUNS, Permit, claimed_votes, is_present};
use crate::{NodeSpec, Obstacle};

pub fn may_found(ballot: &Ballot<'_>) -> bool {
    ballot.voter_state.file.is_some_and(|file| !file.join_only)
}

/// A founding counts votes by number, so it names every founder that the files do not.
pub fn name_founders(voter_set: &mut VoterSet, ballots: &[&Ballot<'_>]) {
    for ballot in ballots.iter().filter(|ballot| may_found(ballot)) {
        if !voter_set.voters.contains_key(&ballot.id) && voter_set.has_seat_for(ballot.voter_state.votes) {
            voter_set.name(
                ballot.id,
                NodeSpec { votes: ballot.voter_state.votes, witness: ballot.witness, ..NodeSpec::default() },
            );
        }
    }
}

pub fn bind_founders(voter_set: &mut VoterSet, ballots: &[&Ballot<'_>]) {
    ballots.iter().for_each(|ballot| voter_set.bind(ballot.id, ballot.voter_state.disk));
}

/// For members whose votes pass the voter set that they would found.
pub fn obstacle(ballots: &[&Ballot<'_>]) -> Option<Obstacle> {
    let founders: Vec<&Ballot<'_>> = ballots.iter().copied().filter(|ballot| may_found(ballot)).collect();
    if let Some(objection) = objection_of_a_file(&founders, ballots.iter().any(|ballot| ballot.voter_state.unblocked)) {
        return Some(objection);
    }
    if let Some((_, peer)) = ballots.iter().find_map(|ballot| ballot.voter_state.hears) {
        return Some(Obstacle::ClusterExists(peer));
    }
    let permit = |ballot: &Ballot<'_>| ballot.voter_state.file.map_or(Permit::None, |file| file.permit);
    let holders = || founders.iter().filter(|ballot| permit(ballot) != Permit::None);
    if holders().next().is_some() {
        let listens = holders().all(|ballot| permit(ballot) == Permit::AfterListening && ballot.voter_state.listening);
        return listens.then_some(Obstacle::Listening);
    }
    // A cluster that exists would include one of these files' nodes, and that one would not be blank.
    let votes = claimed_votes(ballots);
    let has_all = |ballot: &&Ballot<'_>| {
        let runs = &ballot.voter_state.unrecorded;
        let is_complete = |file: FileTerms| (file.listed && runs.len() < MAX_RUNS) || votes >= file.all;
        ballot.voter_state.file.is_some_and(|file| !file.was_reset && is_complete(file))
            && runs.iter().all(|run| run.is_within(ballots))
    };
    if !ballots.iter().all(has_all) {
        return Some(Obstacle::NeedsPermit);
    }
    ballots.iter().any(|ballot| ballot.voter_state.listening).then_some(Obstacle::Listening)
}

/// A founding must pass every founder's own file.
fn objection_of_a_file(founders: &[&Ballot<'_>], unblocked: bool) -> Option<Obstacle> {
    let votes = claimed_votes(founders);
    let here = |holder: NodeId| is_present(founders, holder);
    founders.iter().filter_map(|ballot| ballot.voter_state.file).find_map(|file| file.objection(votes, here, unblocked))
}
