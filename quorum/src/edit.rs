//! The voter set that an operator's command asks for, or the reason to refuse it.

use std::collections::BTreeSet;

use totem::{MAX_LINKS, MAX_NODES, NodeId};

use crate::RefusalKind::{Conflict, Invalid, TooLarge, WouldLoseQuorum};
use crate::describe::list;
use crate::message::Edit;
use crate::tally;
use crate::voter_set::VoterSet;
use crate::{
    Host, MAX_EXPECTED_VOTES, MAX_NAME, MAX_STOP_GRACE, MAX_TOKEN_TIMEOUT, MAX_VOTES, MIN_TOKEN_TIMEOUT, NodeSpec,
    Refusal, Settings, merge,
};

/// `present` is sorted: the members that the new voter set can count on.
pub fn apply(voter_set: &VoterSet, edit: &Edit, present: &[NodeId]) -> Result<VoterSet, Refusal> {
    let here = |id: NodeId| present.binary_search(&id).is_ok();
    let unknown =
        |id: NodeId| Invalid.because(format!("the cluster has no node {id}; `quorumctl status` lists its nodes"));
    let mut settings = voter_set.settings();
    match edit {
        Edit::Add { id, spec } => {
            if settings.nodes.insert(*id, spec.clone()).is_some_and(|known| known != *spec) {
                return Err(Invalid.because(format!("the cluster already has a node {id}, with other settings; a new node needs an id and addresses of its own")));
            }
        }
        Edit::Remove { id } => drop(settings.nodes.remove(id).ok_or_else(|| unknown(*id))?),
        Edit::Votes { id, votes } => settings.nodes.get_mut(id).ok_or_else(|| unknown(*id))?.votes = *votes,
        Edit::ExpectedVotes(_) => {}
        Edit::Reload { base, file } => {
            settings = merge::apply(base, file, &settings).map_err(|keys| {
                Conflict.because(format!(
                    "the cluster changed {} since this file was last applied here; make the file agree with \
                     `quorumctl status` and reload, then edit it again",
                    list(keys)
                ))
            })?;
        }
    }
    check(voter_set, &settings)?;

    let build = |newcomers_wait: bool| {
        let mut next = with_settings(voter_set, &settings, |id| newcomers_wait && !here(id));
        if let Edit::ExpectedVotes(votes) = edit {
            set_expected_votes(&mut next, *votes, here)?;
        }
        next.place_tie_breaker(here);
        Ok(next)
    };
    // A node that is added votes at once, unless its absence would cost the quorum.
    let next = Some(build(false)?)
        .filter(|next| tally::suffice(next, present.iter().copied()))
        .map_or_else(|| build(true), Ok)?;
    match tally::suffice(&next, present.iter().copied()) {
        true => Ok(next),
        false if next.is_two_node() => {
            Err(WouldLoseQuorum.because("that makes a two_node pair, whose nodes must both be here"))
        }
        false => {
            let have: u32 = present.iter().map(|id| next.votes_of(*id)).sum();
            Err(WouldLoseQuorum.because(format!(
                "the nodes that are here would have {have} of {} votes, and need {}; bring back or remove absent nodes first",
                next.expected_votes(),
                next.threshold().quorum()
            )))
        }
    }
}

pub fn with_settings(voter_set: &VoterSet, settings: &Settings, waits: impl Fn(NodeId) -> bool) -> VoterSet {
    let mut next = VoterSet { options: settings.options.clone(), listed: settings.listed, ..voter_set.clone() };
    voter_set.voters.keys().filter(|id| !settings.nodes.contains_key(id)).for_each(|id| next.remove(*id));
    for (id, spec) in &settings.nodes {
        if let Some(voter) = next.voters.get_mut(id) {
            voter.spec = spec.clone();
        } else {
            next.name(*id, spec.clone());
            next.voters.entry(*id).and_modify(|voter| voter.suspended = waits(*id));
        }
    }
    if next.options.expected_votes != voter_set.options.expected_votes {
        next.fit_seats_to_options();
    }
    next
}

/// Raising adds empty seats. Lowering drops them, then suspends absent voters.
pub fn set_expected_votes(voter_set: &mut VoterSet, wanted: u32, here: impl Fn(NodeId) -> bool) -> Result<(), Refusal> {
    let present =
        voter_set.voters.iter().filter(|(id, _)| here(**id)).map(|(_, voter)| voter.votes()).sum::<u32>().max(1);
    if !(present..=MAX_EXPECTED_VOTES).contains(&wanted) {
        return Err(Invalid.because(format!(
            "expected votes must be from {present}, the votes that are here, to {MAX_EXPECTED_VOTES}"
        )));
    }
    voter_set.empty_seats = 0;
    let mut expected = voter_set.expected_votes();
    // First those that fit exactly, so that weights overshoot the figure as seldom as possible.
    for exact in [true, false] {
        for (_, voter) in voter_set.voters.iter_mut().rev().filter(|(id, _)| !here(**id)) {
            if expected > wanted && voter.votes() > 0 && (!exact || expected - voter.votes() >= wanted) {
                expected -= voter.votes();
                voter.suspended = true;
            }
        }
    }
    voter_set.empty_seats = wanted.saturating_sub(expected);
    Ok(())
}

fn check(voter_set: &VoterSet, settings: &Settings) -> Result<(), Refusal> {
    let options = &settings.options;
    if !(MIN_TOKEN_TIMEOUT..=MAX_TOKEN_TIMEOUT).contains(&options.token_timeout) || options.stop_grace > MAX_STOP_GRACE
    {
        return Err(Invalid.because("token_timeout or stop_grace is out of range; `quorumctl check` has the limits"));
    }
    if settings.nodes.len() > MAX_NODES {
        return Err(TooLarge.because(format!("a cluster has at most {MAX_NODES} nodes")));
    }
    let voting = |spec: &NodeSpec| spec.votes > 0 && !spec.witness;
    if !settings.nodes.values().any(voting) && voter_set.voters.values().any(|voter| voting(&voter.spec)) {
        return Err(
            Invalid.because("that would leave the cluster without a voter; to end a cluster, stop its last node")
        );
    }
    for (id, spec) in
        settings.nodes.iter().filter(|(id, spec)| voter_set.voters.get(id).map(|it| &it.spec) != Some(spec))
    {
        if voter_set.voters.get(id).is_some_and(|voter| voter.spec.witness != spec.witness) {
            return Err(Invalid
                .because(format!("node {id} cannot become or cease to be a witness; remove it and add it again")));
        }
        check_node(*id, spec, settings)?;
    }
    Ok(())
}

fn check_node(id: NodeId, spec: &NodeSpec, settings: &Settings) -> Result<(), Refusal> {
    let hosts = spec.addresses.iter().filter_map(|address| match &address.host {
        Host::Name(name) => Some(name),
        Host::Ip(_) => None,
    });
    if spec.votes > MAX_VOTES
        || spec.addresses.len() > MAX_LINKS
        || hosts.chain(&spec.name).any(|name| name.len() > MAX_NAME)
    {
        return Err(TooLarge.because(format!(
            "a node has at most {MAX_VOTES} votes, {MAX_LINKS} addresses, and names of {MAX_NAME} bytes"
        )));
    }
    let own: BTreeSet<_> = spec.addresses.iter().collect();
    for (other, theirs) in settings.nodes.iter().filter(|(other, _)| **other != id) {
        if let Some(address) = theirs.addresses.iter().find(|address| own.contains(address)) {
            return Err(
                Invalid.because(format!("node {other} has the address {address} already; give node {id} its own"))
            );
        }
        if let Some(name) = spec.name.as_ref().filter(|_| spec.name == theirs.name) {
            return Err(Invalid.because(format!("node {other} is named {name:?} already; give node {id} its own name")));
        }
    }
    Ok(())
}
