//! `quorumctl` on real daemons: changing the cluster.

pub mod common;

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use common::{Cluster, said};

#[test]
fn a_cluster_grows_from_the_printed_file_and_shrinks_again() {
    let mut cluster = Cluster::running(3);
    cluster.ctl_ok(1, "attr set site north");
    let add = format!("add {} --name n4", cluster.address(4).ip());
    let file = cluster.ctl_ok(2, &add);
    assert!(file.contains("join_only = true"), "{file}");
    assert_eq!(cluster.ctl_ok(1, &add), file, "asking again does no harm");
    assert!(!cluster.ctl(1, &format!("{add} --id 9")).status.success(), "the address is taken");
    cluster.configure(4, &file);
    cluster.start(&[4]);
    cluster.await_status(4, |status| status.quorate && status.total_votes == 4);
    assert_eq!(cluster.ctl_ok(4, "attr get site"), "north\n");

    cluster.ctl_ok(4, "votes n1 3");
    cluster.await_status(2, |status| status.expected_votes == 6);
    cluster.ctl_ok(1, "remove n2");
    assert!(cluster.await_exit(2).success());
    assert!(cluster.ctl_ok(1, "leave").contains("has left"));
    assert!(cluster.await_exit(1).success());
    cluster.await_quorum(&[3, 4]);
    cluster.await_status(3, |status| status.expected_votes == 2);
}

#[test]
fn a_leave_says_what_it_waits_for_and_can_be_withdrawn() {
    let mut cluster = Cluster::running(3);
    cluster.stop(3);
    cluster.await_quorum(&[1, 2]);
    cluster.ctl_ok(2, "leave --no-wait");
    assert!(cluster.ctl_ok(2, "leave --no-wait").contains("in progress"));
    assert!(cluster.ctl_ok(2, "status").contains("Leaving:"));
    cluster.ctl_ok(2, "leave --cancel");
    assert!(!cluster.ctl_ok(2, "status").contains("Leaving:"));

    let mut leaving = cluster.quorumctl(2).arg("leave").stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let progress = BufReader::new(leaving.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    assert!(progress.starts_with("leaving: "), "{progress}");
    cluster.start(&[3]);
    assert!(leaving.wait().unwrap().success());
    assert!(cluster.await_exit(2).success());
}

#[test]
fn the_last_voter_may_not_leave() {
    assert_eq!(Cluster::running(1).ctl(1, "leave").status.code(), Some(1));
}

#[test]
fn the_leader_steps_down() {
    let cluster = Cluster::running(3);
    let before = cluster.await_quorum(&[1, 2, 3]);
    let leader = before.leader.unwrap();
    cluster.ctl_ok(leader, "step-down");
    let after = cluster.status(leader).unwrap();
    assert!(after.leader != before.leader && after.term > before.term, "{after:?}");
}

#[test]
fn a_dry_run_shows_what_a_reload_then_does() {
    let cluster = Cluster::running(3);
    cluster.edit(1, "name = \"n2\"", "name = \"n2\"\nvotes = 2");
    assert!(cluster.ctl_ok(1, "reload --dry-run").contains("vote"));
    assert_eq!(cluster.status(1).unwrap().expected_votes, 3);
    cluster.ctl_ok(1, "reload");
    cluster.await_status(3, |status| status.expected_votes == 4);
    assert!(cluster.ctl_ok(3, "status").contains("differs from the cluster"));
    assert_eq!(cluster.ctl_ok(1, "reload"), "nothing to change\n");
}

#[test]
fn a_rotated_key_reaches_every_member_and_the_file_lets_an_absent_node_return() {
    let mut cluster = Cluster::new(3);
    let key = |cluster: &Cluster, id| fs::read_to_string(cluster.path(id, "key")).unwrap();
    for id in 1..=3 {
        fs::copy(cluster.path(id, "../key"), cluster.path(id, "key")).unwrap();
        cluster.edit(id, "../key", "key");
    }
    cluster.start(&[1, 2, 3]);
    cluster.await_quorum(&[1, 2, 3]);
    cluster.stop(3);
    let ring = cluster.await_quorum(&[1, 2]).ring_id;
    let output = said(&cluster.ctl(1, "key rotate"));
    assert!(output.contains("node 3 (n3) is absent"), "{output}");
    assert_eq!(cluster.await_quorum(&[1, 2]).ring_id, ring);
    let new = key(&cluster, 1);
    assert!(new != key(&cluster, 2) && !cluster.path(1, "key.new").exists());
    assert!([output, cluster.log(1), cluster.log(2)].iter().all(|text| !text.contains(new.trim())));

    // Its file is old, and its state has the new key.
    cluster.kill(2);
    cluster.start(&[2, 3]);
    cluster.await_quorum(&[1, 2]);
    cluster.await_log(3, "wrong key");
    cluster.stop(3);
    fs::write(cluster.path(3, "key"), &new).unwrap();
    cluster.start(&[3]);
    cluster.await_quorum(&[1, 2, 3]);

    // An interrupted rotation is finished with the key that it saved.
    let saved = fs::read_to_string(cluster.keygen("2/key.new")).unwrap();
    cluster.ctl_ok(2, "key rotate");
    assert_eq!(key(&cluster, 2), saved);

    cluster.stop(2);
    cluster.stop(3);
    cluster.await_status(1, |status| !status.quorate);
    assert!(!cluster.ctl(1, "key rotate").status.success());
    assert!(key(&cluster, 1) == new && !cluster.path(1, "key.new").exists());

    // After a theft, a key that never crossed the network takes over from the one in the state.
    cluster.stop(1);
    let fresh = cluster.keygen("fresh");
    (1..=3).for_each(|id| drop(fs::copy(&fresh, cluster.path(id, "key"))));
    cluster.start(&[1, 2, 3]);
    cluster.await_quorum(&[1, 2, 3]);
    let id = quorumd_config::key::read(&fresh).unwrap().0.id();
    assert_eq!(cluster.client(1).report().unwrap().key_id, id.to_string());
}

#[test]
fn a_reload_as_a_signal_fails_on_a_bad_file_and_removes_no_member() {
    let cluster = Cluster::running(3);
    cluster.edit(1, "[quorum]", "[quorum]\nvots = 2");
    let output = cluster.ctl(1, "reload --as-signal");
    assert!(!output.status.success() && said(&output).contains("vots"));
    cluster.configure(1, &cluster.config(&[1, 2]));
    cluster.ctl(1, "reload --as-signal");
    assert_eq!(cluster.client(1).status().unwrap().expected_votes, 3);
    cluster.ctl_ok(1, "reload");
    assert_eq!(cluster.client(1).status().unwrap().expected_votes, 2);
}

#[test]
fn add_brings_this_hosts_file_up_to_date_or_says_why_not() {
    let cluster = Cluster::running(3);
    let file = |id| fs::read_to_string(cluster.path(id, "config")).unwrap();
    cluster.edit(1, "[quorum]", "[quorum] # ours");
    cluster.ctl_ok(1, "remove n3");
    let output = cluster.ctl(1, &format!("add {} --name n3", cluster.address(3).ip()));
    assert!(said(&output).contains("added node 4") && said(&output).contains("removed node 3"), "{}", said(&output));
    assert!(["# ours", "# id = 3", "\nid = 4"].iter().all(|text| file(1).contains(text)), "{}", file(1));
    assert_eq!(cluster.ctl_ok(1, "reload --dry-run").trim(), "nothing to change");

    cluster.edit(2, "[quorum]", "[quorum]\nvots = 2");
    let before = file(2);
    let output = cluster.ctl(2, &format!("add {} --votes 0", cluster.address(5).ip()));
    assert!(output.status.success() && said(&output).contains("is unchanged"), "{}", said(&output));
    assert_eq!(file(2), before);
}
