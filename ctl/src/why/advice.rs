//! What to run next, for each cause.

use std::collections::BTreeMap;

use quorumd_ipc::{NodeReport, Report};
use serde::Serialize;

use crate::text::nodes;

const REJOIN: &str = "systemctl stop quorumd && quorumctl reset && systemctl start quorumd";
const RELOAD_COROSYNC: &str = "corosync-cfgtool -R";
const ADD: &str = "quorumctl add --help";

#[derive(PartialEq, Serialize)]
pub struct Step {
    pub text: String,
    pub command: String,
}

fn step(text: impl Into<String>, command: impl Into<String>) -> Step {
    Step { text: text.into(), command: command.into() }
}

fn check_file(report: &Report) -> String {
    format!("quorumctl check {}", report.cluster.config_file.display())
}

/// The safe steps come first.
pub fn steps(report: &Report, stalled: bool) -> Vec<Step> {
    let mut by_cause: BTreeMap<&str, Vec<u32>> = BTreeMap::new();
    for node in &report.nodes {
        node.absence.iter().for_each(|absence| by_cause.entry(&absence.cause).or_default().push(node.spec.id));
    }
    let misaddressed = report.ignored.iter().filter(|ignored| ignored.reason.cause == "misaddressed");
    by_cause.extend(misaddressed.filter_map(|ignored| Some(("misaddressed", vec![ignored.claimed_id?]))));
    let duplicates = report.ignored.iter().filter(|ignored| ignored.reason.cause == "duplicate_id");
    for id in duplicates.filter_map(|ignored| ignored.claimed_id) {
        by_cause.entry("duplicate_id").or_insert(vec![id]);
    }
    let own = "This host was paused, swapping or overloaded lately. See how often:";
    let mut steps = Vec::from_iter(stalled.then(|| step(own, "quorumctl history")));
    steps.extend(by_cause.iter().filter_map(|(cause, ids)| for_absence(cause, ids, report)));
    steps.extend(report.diverged_states.iter().map(|file| {
        let text = "Write again what you need of the saved attributes. Deleting the file then ends the warning:";
        step(text, format!("quorumctl attr list --from {file}"))
    }));
    if report.file_error.is_some() {
        steps.push(step("Correct this host's file before the daemon next starts:", check_file(report)));
    } else if !report.pending_edit.is_empty() {
        let text = "This host's file has an edit that is not in force. If the file is merely out of date, correct it. \
                    Otherwise see what the edit would do, and apply it with `quorumctl reload`:";
        steps.push(step(text, "quorumctl reload --dry-run"));
    } else if !report.file_differences.is_empty() {
        steps.push(step(
            "See what applying this host's file would change; if nothing, edit the file to match the cluster:",
            "quorumctl reload --dry-run",
        ));
    }
    let sick = Vec::from_iter(report.nodes.iter().filter(|node| node.disk_sick).map(|node| node.spec.id));
    if !sick.is_empty() {
        let text = format!("On {}, free or repair the state disk; the log there has the error:", nodes(&sick));
        steps.push(step(text, "journalctl -u quorumd -e"));
    }
    steps.extend(report.obstacle.as_ref().and_then(|obstacle| for_obstacle(&obstacle.cause, report)));
    if steps.is_empty() {
        steps.push(step("Nothing needs doing. To see what happened earlier:", "quorumctl history"));
    }
    steps
}

fn for_absence(cause: &str, ids: &[u32], report: &Report) -> Option<Step> {
    let (them, governed) = (nodes(ids), report.cluster.corosync_conf);
    Some(match cause {
        "stopped" if governed => step(format!("Start the daemon on {them}:"), "systemctl start corosync"),
        "stopped" => step(format!("Start the daemon on {them}:"), "systemctl start quorumd"),
        "silent" | "never_heard" => step(
            format!("On {them}, see whether the daemon runs; if it does, check the network and firewalls:"),
            "quorumctl why",
        ),
        "one_way" => step(format!("On {them}, look for a firewall that drops UDP from this host:"), "nft list ruleset"),
        "cut_from_member" => {
            step(format!("On {them}, see which member is silent, and mend that path:"), "quorumctl why")
        }
        "lossy" | "backing_off" => {
            step(format!("On {them}, look for stalls, and check its network for loss:"), "quorumctl history")
        }
        "no_address" => {
            step(format!("Give {them} an address, or a name that resolves here, and then:"), "quorumctl reload")
        }
        "wrong_key" if governed => step(
            format!(
                "Copy the current {} to each host that has another ({them}, or this one). Then, where you copied it:",
                report.cluster.key_file.display()
            ),
            RELOAD_COROSYNC,
        ),
        "wrong_key" => step(
            format!(
                "Copy the cluster's key file to each host that has another ({them}, or this one). After a rotation, only \
                 the host where `key rotate` ran has the current file. Then, where you copied it:"
            ),
            "systemctl restart quorumd",
        ),
        "wrong_cluster" => step(
            format!(
                "This cluster is {:?}. On {them}, compare the name, and correct it or the port:",
                report.cluster.name
            ),
            check_file(report),
        ),
        "misaddressed" => {
            step(format!("Compare the addresses in this host's file with those on {them}:"), check_file(report))
        }
        "wrong_version" => step(
            format!("This host runs {}. Install the same release on {them}:", env!("CARGO_PKG_VERSION")),
            "quorumd --version",
        ),
        "other_feature_level" => step(
            format!("This host or {them} runs a release that is too old for the cluster. Compare them, and upgrade:"),
            "quorumd --version",
        ),
        "duplicate_id" => step(
            format!("Two daemons run as {them}. Stop the wrong one, and give it an id of its own:"),
            "systemctl stop quorumd",
        ),
        "in_another_ring" => step(format!("If that lasts, ask {them} whom it cannot reach:"), "quorumctl why"),
        "founded_apart" | "forced_apart" => step(
            format!(
                "Choose which side to keep, this one or that of {them}. Each host of the other must forget its state:"
            ),
            REJOIN,
        ),
        "removed" | "not_listed" if governed => step(
            format!(
                "If {them} is to stay out, stop its daemon. To have it in, list it in corosync.conf on every host, \
                 restart its daemon, and then:"
            ),
            RELOAD_COROSYNC,
        ),
        "removed" => step(
            format!("Take {them} out of every host's file. To have it back instead, reset it there, and add it again:"),
            ADD,
        ),
        "not_listed" => step(format!("Stop the daemon on {them}, or add it to the cluster:"), ADD),
        _ => return None,
    })
}

fn for_obstacle(cause: &str, report: &Report) -> Option<Step> {
    // A node that is heard is running, and may have quorum on its side.
    let unheard = ["stopped", "silent", "never_heard", "no_address", "removed"];
    let mut absences = report.nodes.iter().filter_map(|node| node.absence.as_ref());
    let may_be_off = absences.all(|absence| unheard.contains(&absence.cause.as_str())) && report.ignored.is_empty();
    // A force counts the members that have their state, and the node that is given it.
    let counts = |node: &NodeReport| !node.stateless || node.spec.id == report.status.node_id;
    let sound = report.nodes.iter().filter(|node| node.listed && node.absence.is_none() && counts(node));
    let sound_votes: u32 = sound.map(|node| node.spec.votes).sum();
    let on_witness = report.nodes.iter().any(|node| node.spec.id == report.status.node_id && node.spec.witness);
    let is_blank = report.nodes.iter().any(|node| node.spec.id == report.status.node_id && node.stateless);
    Some(match cause {
        "too_few_votes" | "tie_breaker_absent" | "unfinished_change" | "no_state" if on_witness => {
            step("A witness takes no changes. Start a full node, and ask there:", "quorumctl why")
        }
        // A blank host knows only the nodes in its own file, and the record may name others.
        "no_state" if is_blank => step("This host has no state. Ask on a host that has it:", "quorumctl why"),
        "no_state" if sound_votes > 0 && report.nodes.iter().all(|node| !node.listed || node.absence.is_none()) => {
            step(
                "Every node is here, but too few have their state. Go on with what is left, which may lack the last \
             changes, ONLY if the lost states run nowhere else:",
                format!("quorumctl expected-votes {sound_votes} --force"),
            )
        }
        "needs_permit" if may_be_off => step(
            "If the cluster has run before, start the hosts that have its state. To found a new one, ONLY if no host \
             anywhere has the state of an old one:",
            "quorumctl found",
        ),
        "too_few_votes" | "tie_breaker_absent" if report.permit => {
            step("This host has a permit, so the cluster is founded as soon as a majority runs:", "quorumctl wait")
        }
        "too_few_votes" | "tie_breaker_absent" if may_be_off && !report.founded => step(
            "No host here has the cluster's state. Start the other hosts; a new cluster is founded once all of them \
             run, or once a majority runs and one of those is told:",
            "quorumctl found",
        ),
        "cluster_exists" => step(
            "Wait for this host to join that node's cluster. If it does not, see there whether it is listed and heard:",
            "quorumctl why",
        ),
        "restored" => step(
            "A copied or restored state may lack changes. Start the voters that kept their own state or, if all were \
             restored, every host. If they are gone for good, see \"Recover from a lost majority\" in the manual. Then:",
            "quorumctl wait",
        ),
        "too_few_votes" | "tie_breaker_absent" | "unfinished_change" | "no_state" if may_be_off && sound_votes > 0 => {
            step(
                "Last resort, ONLY if every absent node is powered off, or else both sides may have quorum:",
                format!("quorumctl expected-votes {sound_votes} --force"),
            )
        }
        "wait_for_all" if may_be_off => {
            step("To stop waiting, ONLY if every absent node is powered off:", "quorumctl unblock")
        }
        "sick_disks" if !report.nodes.iter().any(|node| node.disk_sick) => {
            step("On those nodes, free or repair the state disk; the log has the error:", "journalctl -u quorumd -e")
        }
        "join_only" => step(
            "On a node that has quorum, check that this one was added. If no host has the cluster's state any more, take \
             `join_only` out of the files, restart, and run `quorumctl found`.",
            "quorumctl status",
        ),
        "not_listed" => step("On a node that has quorum, check that this one was added:", "quorumctl status"),
        "just_started" | "forming" => step("This passes by itself within one timeout:", "quorumctl wait"),
        "listening" => step("This passes by itself in a few seconds:", "quorumctl wait"),
        "lease_lapsed" => step("See who stopped answering, or whether this daemon stalled:", "quorumctl history"),
        "stopping" => step("Once it has stopped, start it again:", "systemctl start quorumd"),
        _ => return None,
    })
}
