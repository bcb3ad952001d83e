//! How rings are judged among hosts that a corosync.conf governs. Its tools keep the file the same everywhere and know
//! of no record, so the file counts for more. None of this concerns a host that reads TOML.

use totem::NodeId;

use crate::Obstacle;
use crate::record::Record;
use crate::rules::Rules;
use crate::voter_state::{Ballot, FileState, VoterState, is_present};

/// The mark of a yielding force begins with these bits, so that a voter state shows the kind of its last force.
const YIELDING: u64 = u64::MAX << 32;

/// A peer that claims more is not believed, since overruling it would take a mark for each.
const MAX_FORCES: u32 = 1 << 16;

/// For a force by a corosync.conf or by corosync's tools, which yields to a side that has kept its quorum.
pub fn yielding_mark(random: u64) -> u64 {
    random | YIELDING
}

pub fn yields(mark: u64) -> bool {
    mark & YIELDING == YIELDING
}

fn file<'a>(ballot: &'a Ballot<'_>) -> Option<&'a FileState> {
    ballot.voter_state.governing.as_ref()
}

/// A witness has a copy that no tool keeps up to date.
fn files_of_nodes<'a>(ballots: &'a [&Ballot<'_>]) -> impl Iterator<Item = &'a FileState> {
    ballots.iter().filter(|it| !it.witness).filter_map(|it| file(it))
}

fn commits(ballot: &Ballot<'_>) -> bool {
    file(ballot).is_some_and(|file| file.commits)
}

/// Corosync remembers nothing from its last run. So members that have all just started or reloaded must pass each
/// one's file as well as the record, which may lack an edit or have been forced.
pub fn objection_of_a_file(ballots: &[&Ballot<'_>]) -> Option<Obstacle> {
    let has_had_quorum = |it: &&Ballot<'_>| file(it).map_or(it.voter_state.unblocked, |file| file.demands.is_none());
    if ballots.iter().filter(|it| !it.witness).any(has_had_quorum) {
        return None;
    }
    let votes = ballots.iter().map(|it| file(it).map_or(it.voter_state.votes, |file| file.votes));
    let (votes, unblocked) = (votes.fold(0, u32::saturating_add), ballots.iter().any(|it| it.voter_state.unblocked));
    let mut demands = files_of_nodes(ballots).filter_map(|file| file.demands);
    demands.find_map(|terms| terms.objection(votes, |id| is_present(ballots, id), unblocked))
}

/// The edited file whose hosts may join before the record lists them, since the edit may need them to apply. There is
/// none while a member of a working ring runs with another file.
pub fn admitting_file(ballots: &[&Ballot<'_>]) -> Option<u64> {
    let files = || files_of_nodes(ballots);
    let mut edited = files().filter(|file| file.edited).map(|file| file.settings);
    edited.find(|settings| files().all(|file| !file.commits || file.settings == *settings))
}

pub fn runs_with(ballot: &Ballot<'_>, settings: Option<u64>) -> bool {
    file(ballot).is_some_and(|file| Some(file.settings) == settings)
}

/// Hosts that run with one file are one cluster, even if they were founded apart. These are the ones that count as
/// blank: all but one cluster's, unless they are at work on attributes of their own.
pub fn founded_in_vain(own: &Ballot<'_>, all: &[Ballot<'_>]) -> Vec<NodeId> {
    let Some(settings) = file(own).map(|file| file.settings) else { return Vec::new() };
    let founded = || {
        let alike = all.iter().filter(|it| it.voter_state.founded && runs_with(it, Some(settings)));
        alike.filter_map(|it| Some((it.id, it.voter_state.cluster, file(it)?)))
    };
    let rank = |(_, cluster, file): (_, u64, &FileState)| {
        (file.last_write.1 > 0, file.commits, file.last_write.1, !file.edited, cluster)
    };
    let Some((.., kept)) = founded().map(rank).max() else { return Vec::new() };
    let lost = founded().filter(|(_, cluster, file)| *cluster != kept && (!file.commits || file.last_write.1 == 0));
    lost.map(|(id, ..)| id).collect()
}

/// A yielding force takes over no ring that works without it. Each side goes on by itself, until the other has
/// overruled the force. True if that took anyone out of `ballots`.
pub fn keep_sides_apart(own: &Ballot<'_>, source: &Ballot<'_>, ballots: &mut Vec<&Ballot<'_>>) -> bool {
    let (forced, before) = (source.voter_state, ballots.len());
    let resists =
        |it: &Ballot<'_>| commits(it) && it.voter_state.cluster == forced.cluster && it.voter_state.fork != forced.fork;
    if yields(forced.fork) && ballots.iter().any(|it| resists(it)) {
        match own.voter_state.fork == forced.fork {
            true => ballots.retain(|it| !resists(it)),
            false => ballots.retain(|it| it.id != source.id),
        }
    }
    ballots.len() < before
}

/// Whether a host that was forced apart from the newest record may adopt it: it has no working ring, and would lose
/// no write.
pub fn may_follow(state: &VoterState, newest: &VoterState) -> bool {
    let (Some(file), Some(newest_file)) = (&state.governing, &newest.governing) else { return false };
    let ((ring, revision), (newest_ring, newest_revision)) = (file.last_write, newest_file.last_write);
    let loses_nothing = revision == 0 || (revision == newest_revision && ring.shares_ring_with(newest_ring));
    !file.commits && loses_nothing
}

/// Such a host is not told that it was removed, since it would set its state aside with no word of the loss.
pub fn has_other_writes(peer: &VoterState, own: &Record) -> bool {
    peer.governing.is_some_and(|file| !own.lineage.has_writes_up_to(own.point(), file.last_write))
}

/// Whether the peer's record comes from a yielding force that these rules do not know.
pub fn is_forced_apart(peer: &VoterState, rules: &Rules) -> bool {
    peer.cluster == rules.cluster && yields(peer.fork) && !rules.forced.contains(&peer.fork)
}

/// Whether such a peer, with those rules, is to take this record of a working ring. It is if this side has kept its
/// quorum without a force. If both were forced, it is if it loses no write.
pub fn must_yield(peer: &VoterState, theirs: &Rules, own: &Record) -> bool {
    let Some(file) = peer.governing.filter(|_| peer.version.epoch <= MAX_FORCES) else { return false };
    // A side that has taken in other nodes has become a cluster of its own.
    if !theirs.named().all(|id| own.rules.counts_on(id)) {
        return false;
    }
    let Some(&mark) = own.rules.forced.last().filter(|mark| yields(**mark)) else { return true };
    match theirs.forced.iter().position(|it| *it == mark) {
        // Beyond its count of forces, the mark shows that the peer is overruling this side.
        Some(at) => at < peer.version.epoch as usize,
        None => {
            let goes_first = !file.commits || (own.revision, mark) > (file.last_write.1, peer.fork);
            goes_first && own.lineage.has_writes_up_to(own.point(), file.last_write)
        }
    }
}

/// The marks of a record that overrules the peer's force: it descends from that, and has a higher count of forces.
pub fn overruling_marks(rules: &Rules, peer: &VoterState, rng: &mut fastrand::Rng) -> Vec<u64> {
    let mut marks = rules.forced.clone();
    marks.resize_with(marks.len().max((peer.version.epoch as usize).saturating_sub(1)), || rng.u64(1..YIELDING));
    marks.extend([peer.fork, rng.u64(1..YIELDING)]);
    marks
}
