//! The changes that a quorate ring makes by itself: returns, new disks, last man standing, downscaling, leaving, the
//! tie-breaker, the feature level.

use totem::{NodeId, Ring};

use crate::message::Progress;
use crate::rules::Rules;
use crate::tally;
use crate::voter_set::{Voter, VoterSet};

/// The voter set as it should be, if that differs. `members` is by ring position. `governed` is by a corosync.conf.
pub fn due(
    rules: &Rules,
    ring: &Ring,
    members: &[&Progress],
    window_has_passed: bool,
    governed: bool,
) -> Option<VoterSet> {
    let with = |id: NodeId| ring.position(id).map(|position| members[position]);
    let staying = |id: NodeId| with(id).is_some_and(|member| !member.wishes.stopping);
    let mut voter_set = rules.voter_set.clone();

    let has_stored = |member: &Progress| member.on_disk.is_of(ring.id) && !member.wishes.stopping;
    for (id, member) in ring.ids().zip(members).filter(|(_, member)| has_stored(member)) {
        match (voter_set.voters.get_mut(&id), &member.introduction) {
            (Some(voter), introduction) => {
                voter.suspended = false;
                if let Some(own) = introduction.as_ref().filter(|_| voter.spec.addresses.is_empty()) {
                    voter.spec =
                        crate::NodeSpec { votes: voter.spec.votes, witness: voter.spec.witness, ..own.clone() };
                }
            }
            (None, introduction) => {
                let seated = |own: &&crate::NodeSpec| !rules.removed.contains(&id) && voter_set.has_seat_for(own.votes);
                if let Some(own) = introduction.as_ref().filter(seated) {
                    voter_set.name(id, own.clone());
                }
            }
        }
        voter_set.bind(id, member.disk);
    }
    if window_has_passed {
        voter_set.empty_seats = 0;
        voter_set.voters.iter_mut().for_each(|(id, voter)| voter.suspended |= !ring.contains(*id));
    }
    voter_set.place_tie_breaker(staying);

    // Each of these is made only if those that stay still have quorum after it.
    let attempt = |voter_set: &mut VoterSet, change: &dyn Fn(&mut VoterSet)| {
        let mut next = voter_set.clone();
        change(&mut next);
        next.place_tie_breaker(staying);
        if tally::suffice(&next, ring.ids().filter(|id| staying(*id))) {
            *voter_set = next;
        }
    };
    // On corosync, the first node that returns brings back the expected votes of its file.
    let has_returned = |(id, voter): (&NodeId, &Voter)| voter.suspended && voter_set.votes_of(*id) > 0;
    let shrinks = voter_set.options.last_man_standing.is_some() || voter_set.options.allow_downscale;
    if governed && !shrinks && rules.voter_set.voters.iter().any(has_returned) {
        attempt(&mut voter_set, &|next| next.voters.values_mut().for_each(|voter| voter.suspended = false));
    }
    let floor = voter_set.options.expected_votes.filter(|_| voter_set.options.allow_downscale);
    for id in ring.ids().filter(|id| !staying(*id)) {
        let votes = voter_set.votes_of(id);
        if votes > 0 && floor.is_some_and(|floor| voter_set.expected_votes() - votes >= floor) {
            attempt(&mut voter_set, &|next| {
                next.voters.get_mut(&id).into_iter().for_each(|voter| voter.suspended = true)
            });
        }
    }
    for (id, _) in ring.ids().zip(members).filter(|(_, member)| member.wishes.leaving) {
        if voter_set.voters.contains_key(&id) && voter_set.has_voter_besides(id) {
            attempt(&mut voter_set, &|next| next.remove(id));
        }
    }
    (voter_set != rules.voter_set && tally::suffice(&voter_set, ring.ids())).then_some(voter_set)
}

/// The feature level that every voter has, if that is above the record's. An absent voter may have any.
pub fn higher_feature_level(rules: &Rules, ring: &Ring, members: &[&Progress]) -> Option<u32> {
    let level = members.iter().map(|member| member.feature_level).min()?;
    (level > rules.feature_level && rules.named().all(|id| ring.contains(id))).then_some(level)
}
