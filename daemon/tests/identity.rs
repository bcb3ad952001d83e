//! Founding, copied state and diverged histories, on real daemons.

pub mod common;

use std::fs;
use std::process::Command;

use common::{Cluster, eventually, said};

fn blank(nodes: u32) -> Cluster {
    Cluster::without_permits(nodes, |config| config)
}

#[track_caller]
fn waits_without_force(cluster: &Cluster, id: u32, words: &[&str]) {
    let text = cluster.await_why(id, &[&["has no quorum"], words].concat());
    assert!(!text.contains("--force"), "{text}");
}

/// As a backup tool would, with owners, modes and times.
fn copy(cluster: &Cluster, id: u32, from: &str, to: &str) {
    let _ = fs::remove_dir_all(cluster.path(id, to));
    assert!(
        Command::new("cp").arg("-a").args([from, to].map(|name| cluster.path(id, name))).status().unwrap().success()
    );
}

#[test]
fn a_blank_majority_founds_when_told_and_only_once() {
    let mut cluster = blank(3);
    cluster.start(&[1]);
    waits_without_force(&cluster, 1, &["$ quorumctl found"]);
    cluster.start(&[2]);
    waits_without_force(&cluster, 1, &["needs every listed node, or a permit", "$ quorumctl found"]);
    assert!(said(&cluster.ctl_offline(1, "found")).contains("without --state-dir"));
    cluster.client(1).found().unwrap();
    cluster.await_quorum(&[1, 2]);
    assert!(!cluster.client(1).report().unwrap().permit);
    assert_eq!(cluster.ctl(1, "found").status.code(), Some(1));

    cluster.stop(1);
    let before = fs::read(cluster.path(1, "state/state")).unwrap();
    let refused = cluster.ctl_offline(1, "found");
    assert!(!refused.status.success() && said(&refused).contains("founded cluster already"));
    assert_eq!(fs::read(cluster.path(1, "state/state")).unwrap(), before);
}

#[test]
fn a_permit_outlasts_a_restart_but_no_reset_and_no_copy() {
    let mut cluster = blank(3);
    assert!(said(&cluster.ctl(1, "found")).contains("--state-dir"));
    let has_permit = |cluster: &mut Cluster| {
        cluster.start(&[1]);
        let permit = cluster.client(1).report().unwrap().permit;
        cluster.stop(1);
        permit
    };
    cluster.ctl_offline(1, "found");
    assert!(has_permit(&mut cluster) && has_permit(&mut cluster));
    cluster.ctl_offline(1, "reset");
    assert!(!has_permit(&mut cluster));
    cluster.ctl_offline(1, "found");
    copy(&cluster, 1, "state", "image");
    copy(&cluster, 1, "image", "state");
    assert!(!has_permit(&mut cluster));
}

#[test]
fn after_a_reset_of_every_host_why_names_the_way_on() {
    let mut cluster = Cluster::running(3);
    for id in [1, 2, 3] {
        cluster.stop(id);
        assert!(cluster.ctl_offline(id, "reset").status.success());
    }
    cluster.start(&[1, 2, 3]);
    cluster.await_status(2, |status| status.members.len() == 3);
    waits_without_force(&cluster, 2, &["a permit", "$ quorumctl found"]);
    cluster.ctl_ok(2, "found");
    cluster.await_quorum(&[1, 2, 3]);
}

#[test]
fn blank_hosts_beside_one_with_the_state_are_told_a_force_that_works_and_never_to_found() {
    let mut cluster = Cluster::running(5);
    cluster.ctl_ok(1, "attr set k kept");
    (1..=5).for_each(|id| cluster.kill(id));
    (2..=5).for_each(|id| fs::remove_dir_all(cluster.path(id, "state")).unwrap());
    cluster.start(&[1, 2]);
    let text = cluster.await_why(2, &["has 2 of 5 votes", "the state of node 2 is lost"]);
    assert!(!text.contains("quorumctl found"), "{text}");
    cluster.start(&[3, 4, 5]);
    cluster.await_why(1, &["Every node is here", "$ quorumctl expected-votes 1 --force"]);
    waits_without_force(&cluster, 2, &["Ask on a host that has it"]);
    cluster.ctl_ok(2, "expected-votes 2 --force");
    cluster.await_quorum(&[1, 2, 3, 4, 5]);
    assert_eq!(cluster.ctl_ok(3, "attr get k"), "kept\n");
}

#[test]
fn a_copied_state_has_no_vote_but_a_renamed_one_has() {
    let mut cluster = Cluster::running(3);
    [1, 2, 3].into_iter().for_each(|id| cluster.kill(id));
    fs::rename(cluster.path(2, "state"), cluster.path(2, "original")).unwrap();
    copy(&cluster, 2, "original", "state");
    cluster.start(&[2]);
    cluster.client(2);
    cluster.stop(2);
    fs::remove_dir_all(cluster.path(2, "state")).unwrap();
    fs::rename(cluster.path(2, "original"), cluster.path(2, "state")).unwrap();
    cluster.start(&[2, 3]);
    cluster.await_quorum(&[2, 3]);

    [2, 3].into_iter().for_each(|id| cluster.kill(id));
    copy(&cluster, 2, "state", "backup");
    copy(&cluster, 2, "backup", "state");
    cluster.start(&[2, 3]);
    waits_without_force(&cluster, 3, &["the state of node 2 was copied or restored", "Start the voters"]);
    cluster.stop(2);
    cluster.start(&[2]);
    waits_without_force(&cluster, 2, &["the state of node 2 was copied or restored"]);
    cluster.start(&[1]);
    cluster.await_quorum(&[1, 2, 3]);
}

#[test]
fn a_disk_that_was_replaced_under_its_id_has_no_vote() {
    let mut cluster = Cluster::running(3);
    cluster.stop(3);
    fs::rename(cluster.path(3, "state"), cluster.path(3, "old")).unwrap();
    cluster.start(&[3]);
    cluster.await_quorum(&[1, 2, 3]);
    cluster.ctl_ok(3, "attr set k v");
    [1, 2, 3].into_iter().for_each(|id| cluster.kill(id));
    fs::remove_dir_all(cluster.path(3, "state")).unwrap();
    fs::rename(cluster.path(3, "old"), cluster.path(3, "state")).unwrap();
    cluster.start(&[2, 3]);
    waits_without_force(&cluster, 2, &["the state of node 3", "another disk", "Start the voters"]);
}

#[test]
fn add_never_picks_an_id_that_was_used() {
    let mut cluster = Cluster::running(3);
    cluster.ctl_ok(1, "remove 3");
    cluster.await_exit(3);
    cluster.configure(1, &cluster.config(&[1, 2]));
    cluster.stop(1);
    cluster.start(&[1]);
    cluster.await_quorum(&[1, 2]);
    assert!(cluster.ctl_ok(1, &format!("add {}", cluster.address(9).ip())).contains("id = 4"));
}

#[test]
fn a_diverged_history_is_saved_and_told() {
    let mut cluster = Cluster::running(3);
    cluster.kill(1);
    cluster.await_quorum(&[2, 3]);
    cluster.ctl_ok(2, "attr set lost acknowledged");
    [2, 3].into_iter().for_each(|id| cluster.kill(id));
    cluster.start(&[1]);
    eventually(|| cluster.client(1).set_expected_votes(1, true));
    cluster.await_quorum(&[1]);
    cluster.start(&[2]);
    cluster.await_quorum(&[1, 2]);
    assert!(!cluster.ctl(2, "attr get lost").status.success());

    let diverged = || cluster.client(2).report().unwrap().diverged_states;
    let file = eventually(|| diverged().pop().ok_or("no saved state"));
    cluster.await_log(2, "had diverged from the cluster's");
    cluster.await_log(2, &file);
    eventually(|| {
        Some(cluster.ctl_ok(2, "history"))
            .filter(|text| text.contains("are lost: 1") && text.contains(&file))
            .ok_or("no entry")
    });
    assert!(cluster.ctl_ok(2, "status").contains(&file));
    cluster.await_why(2, &[&format!("$ quorumctl attr list --from {file}")]);
    assert_eq!(cluster.ctl_ok(2, &format!("attr list --from {file}")), "lost\tacknowledged\n");
    assert!(cluster.client(1).report().unwrap().diverged_states.is_empty());
    fs::remove_file(file).unwrap();
    eventually(|| diverged().pop().map_or(Ok(()), Err));
}

#[test]
fn status_judges_the_file_as_it_is_now() {
    let cluster = Cluster::running(2);
    let status = || cluster.ctl_ok(1, "status");
    assert!(!status().contains("warning"), "{}", status());
    cluster.edit(1, "id = 2\n", "id = 2\nvotes = 0\n");
    eventually(|| status().contains("has an edit that is not in force").then_some(()).ok_or(status()));
    cluster.await_why(1, &["$ quorumctl reload"]);
    cluster.edit(1, "votes = 0", "vots = 0");
    eventually(|| status().contains("the next start would fail").then_some(()).ok_or(status()));
    cluster.edit(1, "vots = 0", "");
    eventually(|| (!status().contains("warning")).then_some(()).ok_or(status()));
}

#[test]
fn a_file_that_caught_up_and_then_lags_undoes_nothing() {
    let cluster = Cluster::running(3);
    cluster.ctl_ok(2, "votes 3 2");
    cluster.edit(1, "id = 3\n", "id = 3\nvotes = 2\n");
    cluster.ctl_ok(2, "votes 3 1");
    cluster.ctl_ok(1, "reload");
    assert_eq!(cluster.client(1).status().unwrap().expected_votes, 3);
}

#[test]
fn every_host_knows_of_a_sick_disk() {
    let cluster = Cluster::running(3);
    // The daemon takes this limit for a full disk.
    let limit = Command::new("prlimit").args(["--fsize=1", "--pid", &cluster.pid(2).to_string()]).status();
    assert!(limit.unwrap().success());
    cluster.ctl_ok(1, "attr set k v");
    for id in [1, 2, 3] {
        cluster.await_why(id, &["the state disk of node 2 is failing", "0 more votes can be lost", "On node 2, free"]);
    }
    assert!(cluster.ctl_ok(3, "status").contains("sick-disk"));
    let verdict = cluster.ctl(3, "ok-to-stop 3");
    assert!(!verdict.status.success() && said(&verdict).contains("disk of node 2"), "{}", said(&verdict));
    cluster.ctl_ok(3, "ok-to-stop 2");
}
