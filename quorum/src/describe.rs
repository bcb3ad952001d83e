//! Differences between two sets of settings, in words and under the names that the file uses.

use std::fmt::Display;
use std::time::Duration;

use crate::voter_set::VoterSet;
use crate::{NodeSpec, Options, Settings, TieBreaker};

pub fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn or_unset(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "unset".to_owned(), |value| value.to_string())
}

fn option_values(options: &Options) -> [(&'static str, String); 9] {
    let span = |span: Duration| if span.is_zero() { "0s".to_owned() } else { format!("{span:?}") };
    let tie_breaker = match &options.tie_breaker {
        None => "off".to_owned(),
        Some(TieBreaker::Lowest) => "lowest".to_owned(),
        Some(TieBreaker::Highest) => "highest".to_owned(),
        Some(TieBreaker::List(ids)) => format!("[{}]", list(ids)),
    };
    [
        ("token_timeout", span(options.token_timeout)),
        ("stop_grace", span(options.stop_grace)),
        ("expected_votes", or_unset(options.expected_votes)),
        ("auto_tie_breaker", tie_breaker),
        ("last_man_standing", options.last_man_standing.map_or("off".to_owned(), |window| format!("after {window:?}"))),
        ("wait_for_all", or_unset(options.wait_for_all)),
        ("two_node", options.two_node.to_string()),
        ("allow_downscale", options.allow_downscale.to_string()),
        ("full_mesh", options.full_mesh.to_string()),
    ]
}

fn node_values(spec: &NodeSpec) -> [(&'static str, String); 5] {
    [
        ("name", or_unset(spec.name.as_ref())),
        ("addresses", format!("[{}]", list(&spec.addresses))),
        ("votes", spec.votes.to_string()),
        ("witness", spec.witness.to_string()),
        ("priority", spec.priority.to_string()),
    ]
}

/// Each difference as (key, old value, new value). A node on one side only is "absent" on the other.
fn differences(old: &Settings, new: &Settings) -> Vec<(String, String, String)> {
    let mut all = Vec::new();
    for ((key, old), (_, new)) in option_values(&old.options).into_iter().zip(option_values(&new.options)) {
        all.push((key.to_owned(), old, new));
    }
    let added = new.nodes.keys().filter(|id| !old.nodes.contains_key(id));
    for id in old.nodes.keys().chain(added).filter(|id| old.nodes.get(id) != new.nodes.get(id)) {
        if let (Some(old), Some(new)) = (old.nodes.get(id), new.nodes.get(id)) {
            let values = node_values(old).into_iter().zip(node_values(new));
            all.extend(values.map(|((key, old), (_, new))| (format!("node {id} {key}"), old, new)));
        } else {
            let word =
                |settings: &Settings| if settings.nodes.contains_key(id) { "listed" } else { "absent" }.to_owned();
            all.push((format!("node {id}"), word(old), word(new)));
        }
    }
    all.retain(|(_, old, new)| old != new);
    all
}

/// What these settings would change.
pub fn edit(old: &VoterSet, new: &Settings) -> Vec<String> {
    let line = |(key, old, new): (String, String, String)| match (old.as_str(), new.as_str()) {
        ("absent", "listed") => format!("{key} added"),
        ("listed", "absent") => format!("{key} removed"),
        _ => format!("{key}: {old} -> {new}"),
    };
    differences(&old.settings(), new).into_iter().map(line).collect()
}

pub fn changes(old: &VoterSet, new: &VoterSet) -> Vec<String> {
    let mut lines = edit(old, &new.settings());
    for (id, voter) in &new.voters {
        match (old.voters.get(id).is_some_and(|old| old.suspended), voter.suspended) {
            (false, true) => lines.push(format!("node {id} has no vote until it is here")),
            (true, false) => lines.push(format!("node {id} votes")),
            (false, false) | (true, true) => {}
        }
    }
    let rebound = new.disks.iter().filter(|(id, disk)| old.disks.get(id).is_some_and(|old| old != *disk));
    lines.extend(rebound.map(|(id, _)| format!("node {id} votes with a new or restored state folder")));
    if let Some(holder) = new.tie_breaker.filter(|_| old.tie_breaker != new.tie_breaker) {
        lines.push(format!("the tie-breaker is node {holder}"));
    }
    if old.expected_votes() != new.expected_votes() {
        lines.push(format!("expected votes: {} -> {}", old.expected_votes(), new.expected_votes()));
    }
    lines
}

pub fn file_differences(file: &Settings, voter_set: &VoterSet) -> Vec<String> {
    let mut record = voter_set.settings();
    if !file.listed {
        record.nodes.retain(|id, _| file.nodes.contains_key(id));
    }
    let line = |(key, file, record)| format!("{key}: {file} in the file, {record} in the record");
    differences(file, &record).into_iter().map(line).collect()
}
