//! Whether a set of nodes makes a quorate ring, by the newest rules that any of them holds.

use totem::NodeId;

use crate::disk::DiskId;
use crate::rules::Rules;
use crate::tally::Tally;
use crate::voter_state::{Ballot, is_present};
use crate::{Obstacle, founding, governing};

/// Whether a member has no record of this cluster, or in a founding may not help to make one.
pub fn lacks_record(rules: &Rules, ballot: &Ballot<'_>) -> bool {
    if rules.founded { ballot.voter_state.cluster != rules.cluster } else { !founding::may_found(ballot) }
}

/// The members whose disks some voter set does not bind. A founding binds those that it finds.
pub fn unbound(rules: &Rules, ballots: &[&Ballot<'_>]) -> Vec<(NodeId, DiskId)> {
    let disks = ballots.iter().map(|ballot| (ballot.id, ballot.voter_state.disk));
    disks
        .filter(|(id, disk)| rules.founded && !rules.voter_sets().all(|voter_set| voter_set.binds(*id, *disk)))
        .collect()
}

/// `None` if the ring passes. For a founding, `rules` name the founders already. `rolled_back` is sorted: the
/// members that show less than their disks once had.
pub fn obstacle(rules: &Rules, ballots: &[&Ballot<'_>], rolled_back: &[NodeId]) -> Option<Obstacle> {
    let (ids, unbound) = (ballots.iter().map(|ballot| ballot.id), unbound(rules, ballots));
    let by_id = Tally::by_id(rules.voter_sets(), ids.clone());
    let by_disk = if rules.founded { &Tally::new(rules.voter_sets(), ids, &unbound) } else { &by_id };
    let present = |id: NodeId| is_present(ballots, id);
    let those =
        |test: &dyn Fn(usize) -> bool| (0..ballots.len()).filter(|&at| test(at)).map(|at| ballots[at].id).collect();
    let blank = |at: usize| lacks_record(rules, ballots[at]);
    if !rules.founded && !by_id.passes(|at| !blank(at)) && (0..ballots.len()).any(blank) {
        return Some(Obstacle::JoinOnly);
    }
    if let Some(shortfall) = by_id.shortfall(|_| true) {
        return Some(shortfall);
    }
    let all_voters = rules
        .voter_sets()
        .all(|voter_set| voter_set.voters.iter().all(|(id, voter)| voter.votes() == 0 || present(*id)));
    if rules.voter_set.waits_for_all() && !all_voters && !ballots.iter().any(|ballot| ballot.voter_state.unblocked) {
        return Some(Obstacle::WaitForAll);
    }
    if let Some(objection) = governing::objection_of_a_file(ballots).filter(|_| rules.founded) {
        return Some(objection);
    }
    if !rules.founded
        && let Some(obstacle) = founding::obstacle(ballots)
    {
        return Some(obstacle);
    }

    // A member may have stored a log entry, or committed to a ring, that it no longer knows of. With every voter here,
    // some other member knows of it too, unless such members could have acted alone. For that to hold of this ring
    // in its turn, members that pass must have its sequence on disk.
    let intact = |at: usize| !blank(at) && rolled_back.binary_search(&ballots[at].id).is_err();
    let durable = |at: usize| ballots[at].durable;
    let trusted = |at: usize| intact(at) && durable(at);
    let complete = rules.founded && all_voters && by_id.passes(durable);
    let mut excused = complete && !by_disk.others_could_commit(trusted);
    if !excused && !by_disk.bound_members_pass(trusted) {
        if by_disk.bound_members_pass(intact) {
            return Some(Obstacle::SickDisks(those(&|at| !trusted(at))));
        }
        // So that a whole cluster can be restored or moved, copies count once nothing newer can be anywhere.
        let copies_suffice = complete && !by_id.others_could_commit(|at| !blank(at) && durable(at));
        if !copies_suffice || !holds_everyone(rules, ballots) {
            let doubted = |at: usize| !intact(at) || unbound.iter().any(|(id, _)| *id == ballots[at].id);
            let restored = |at: usize| doubted(at) && !blank(at) && rules.voter_set.disks.contains_key(&ballots[at].id);
            return Some(match by_id.passes(|at| !doubted(at) || restored(at)) {
                true => Obstacle::Restored(those(&restored)),
                false => Obstacle::NoState(those(&doubted)),
            });
        }
        if let Some(obstacle) = sign_of_a_newer_record(ballots) {
            return Some(obstacle);
        }
        excused = true;
    }

    // A node that has just started may have promised anyone who is not here.
    let whole = holds_every_possible_lease(rules, ballots, &unbound);
    let in_restart_wait = |at: usize| ballots[at].voter_state.in_restart_wait && !whole;
    let passes = match excused {
        // The lease of a host that another disk stands in for may rest on any member's promise.
        true => by_disk.bound_members_pass(|at| !in_restart_wait(at)) || !(0..ballots.len()).any(in_restart_wait),
        false => by_disk.bound_members_pass(|at| trusted(at) && !in_restart_wait(at)),
    };
    (!passes).then(|| Obstacle::JustStarted(those(&in_restart_wait)))
}

/// Every voter, suspended or not, and every node that some member's file lists.
fn holds_everyone(rules: &Rules, ballots: &[&Ballot<'_>]) -> bool {
    let in_files = ballots.iter().flat_map(|ballot| &ballot.voter_state.unrecorded).flat_map(|run| run.ids());
    let voters = rules.voter_sets().flat_map(|voter_set| voter_set.voters.keys().copied());
    voters.chain(in_files.filter(|id| !rules.removed.contains(id))).all(|id| is_present(ballots, id))
}

fn sign_of_a_newer_record(ballots: &[&Ballot<'_>]) -> Option<Obstacle> {
    let newest = ballots.iter().map(|ballot| ballot.voter_state.version).max();
    match ballots.iter().filter_map(|ballot| ballot.voter_state.hears).max() {
        Some((version, peer)) if Some(version) > newest => Some(Obstacle::ClusterExists(peer)),
        _ => ballots.iter().any(|ballot| ballot.voter_state.listening).then_some(Obstacle::Listening),
    }
}

/// Only a host whose disk the record binds reports quorum, and it is not here if another disk has its id.
fn holds_every_possible_lease(rules: &Rules, ballots: &[&Ballot<'_>], unbound: &[(NodeId, DiskId)]) -> bool {
    let replaces = |(id, disk): &(NodeId, DiskId)| {
        rules.voter_sets().any(|voter_set| voter_set.disks.get(id).is_some_and(|it| it != disk))
    };
    rules.departing.is_empty()
        && rules.named().all(|id| is_present(ballots, id))
        && !unbound.iter().any(replaces)
        && (rules.founded || rules.voter_set.listed || rules.voter_set.empty_seats == 0)
}

/// The leader of the last quorate ring that any of them was in.
pub fn sitting_leader(ballots: &[&Ballot<'_>]) -> Option<NodeId> {
    let (_, leader) = ballots.iter().filter_map(|ballot| ballot.voter_state.leader).max()?;
    is_present(ballots, leader).then_some(leader)
}

/// The sitting leader if it is willing; else the highest priority, then the lowest id. A node on a new disk reports
/// no quorum until it has stored the record, so it comes last.
pub fn choose_leader(rules: &Rules, ballots: &[&Ballot<'_>]) -> Option<NodeId> {
    let sitting = sitting_leader(ballots);
    let deposed: Vec<NodeId> = ballots.iter().filter_map(|ballot| ballot.voter_state.deposes).collect();
    let rank = |ballot: &&Ballot<'_>| {
        let spec = &rules.voter_set.voters.get(&ballot.id).filter(|voter| !voter.spec.witness && !ballot.witness)?.spec;
        let (willing, staying) = (!deposed.contains(&ballot.id), !ballot.voter_state.stopping);
        let bound = !rules.founded || rules.voter_set.binds(ballot.id, ballot.voter_state.disk);
        Some((willing, bound, sitting == Some(ballot.id), staying, spec.priority, std::cmp::Reverse(ballot.id)))
    };
    ballots.iter().filter_map(rank).max().map(|(.., id)| id.0)
}
