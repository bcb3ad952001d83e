//! Real daemons on folders of state format 1, which that version's own binaries wrote: see `format1/make`.

pub mod common;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use common::{Cluster, said};
use serde_json::Value;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format1").join(name)
}

/// A copy of each host's folder, with a port of this test's own.
fn restore(name: &str, hosts: u32) -> Cluster {
    let cluster = Cluster::new(hosts);
    for id in 1..=hosts {
        let from = fixture(name).join(format!("{id}/."));
        assert!(Command::new("cp").arg("-r").arg(from).arg(cluster.path(id, "")).status().unwrap().success());
        cluster.edit(id, "port = 5405", &format!("port = {}", cluster.address(id).port()));
    }
    cluster
}

fn now_and_before(cluster: &Cluster, id: u32, arguments: &str, noted: &str) -> [String; 2] {
    let output = cluster.ctl(id, &format!("--json {arguments}"));
    [String::from_utf8(output.stdout).unwrap(), fs::read_to_string(cluster.path(id, noted)).unwrap()]
}

/// Later versions may say more.
fn says_all_of(now: &Value, before: &Value) -> bool {
    match before.as_object() {
        Some(before) => before.iter().all(|(key, value)| says_all_of(&now[key], value)),
        None => now == before,
    }
}

/// The node reports the record, the attributes and the history that the old version did.
#[track_caller]
fn assert_whole(cluster: &Cluster, id: u32) {
    let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    let [now, before] = now_and_before(cluster, id, "status", "status.json").map(|text| parse(&text));
    for key in ["options", "expected_votes", "quorum", "tie_breaker", "empty_seats", "attr_count", "attr_bytes"] {
        assert!(says_all_of(&now[key], &before[key]), "{key}: {} was {}", now[key], before[key]);
    }
    let [nodes_now, nodes_before] = [&now, &before].map(|status| {
        let keys = ["id", "name", "addresses", "votes", "witness", "priority", "suspended"];
        let listed = status["nodes"].as_array().unwrap().iter().filter(|node| node["listed"] == true);
        listed.map(|node| keys.map(|key| &node[key])).collect::<Vec<_>>()
    });
    assert_eq!(nodes_now, nodes_before);
    assert!(now["ring_id"]["seq"].as_u64() > before["ring_id"]["seq"].as_u64());

    let [now, before] = now_and_before(cluster, id, "attr list --stale", "attrs.json");
    assert!(says_all_of(&parse(&now), &parse(&before)), "{now} was {before}");

    let [now, before] = now_and_before(cluster, id, "history --all", "history.json");
    assert!(now.lines().count() > before.lines().count());
    for (now, before) in now.lines().zip(before.lines()) {
        assert!(says_all_of(&parse(now), &parse(before)), "{now} was {before}");
    }
}

fn key_ids(cluster: &Cluster, id: u32) -> [Value; 2] {
    now_and_before(cluster, id, "status", "status.json")
        .map(|text| serde_json::from_str::<Value>(&text).unwrap()["key_id"].take())
}

#[test]
fn attributes_voters_and_a_rotated_key_outlast_the_upgrade_and_a_further_restart() {
    let (mut cluster, ids) = (restore("rotated", 4), [1, 2, 3]);
    for _format in [1, 2] {
        cluster.start(&ids);
        cluster.await_quorum(&ids);
        for id in ids {
            assert_whole(&cluster, id);
            let [now, before] = key_ids(&cluster, id);
            assert_eq!(now, before);
        }
        ids.into_iter().for_each(|id| cluster.kill(id));
        assert_eq!(fs::read(cluster.path(1, "state/state")).unwrap()[8], 2, "the format");
    }
    cluster.start(&[1, 2, 3, 4]);
    cluster.await_exit(4);
    cluster.await_log(4, "removed");
    cluster.await_quorum(&ids);
    assert!(cluster.ctl_ok(2, "--json attr set owner next --if-revision 5").contains("\"revision\":6"));
}

#[test]
fn a_force_a_reset_and_a_wish_to_leave_outlast_the_upgrade() {
    let mut cluster = restore("forced", 3);
    cluster.start(&[3]);
    cluster.await_status(3, |status| !status.quorate);
    assert_whole(&cluster, 3);
    let status = said(&cluster.ctl(3, "--json status"));
    assert!(serde_json::from_str::<Value>(&status).unwrap()["leaving"].is_string(), "{status}");
    cluster.kill(3);

    cluster.start(&[1]);
    cluster.await_quorum(&[1]);
    assert_whole(&cluster, 1);
    cluster.start(&[2, 3]);
    assert!(cluster.await_exit(3).success());
    cluster.await_quorum(&[1, 2]);
    assert_eq!(cluster.ctl_ok(2, "attr get owner"), "after\n");
}

#[test]
fn a_host_that_was_reset_still_founds_nothing() {
    let mut cluster = restore("forced", 3);
    cluster.configure(2, &cluster.config(&[2]));
    cluster.start(&[2]);
    common::eventually(|| {
        let status = said(&cluster.ctl(2, "--json status"));
        status.contains("\"cause\":\"needs_permit\"").then_some(()).ok_or(status)
    });
}

#[test]
fn an_interrupted_key_rotation_finishes() {
    let (mut cluster, ids) = (restore("rotating", 3), [1, 2, 3]);
    cluster.start(&ids);
    cluster.await_quorum(&ids);
    for id in ids {
        assert_whole(&cluster, id);
        common::eventually(|| {
            let [now, before] = key_ids(&cluster, id);
            (now != before).then_some(()).ok_or(now)
        });
    }
}

#[test]
fn a_removed_node_that_the_files_still_list_stays_removed() {
    let (mut cluster, ids) = (restore("rotated", 3), [1, 2, 3]);
    for id in ids {
        let listed = "[[node]]\nid = 8\nvotes = 0\naddresses = [\"127.101.0.8\"]\n[[node]]\nid = 1\n";
        cluster.edit(id, "[[node]]\nid = 1\n", listed);
    }
    for _format in [1, 2] {
        cluster.start(&ids);
        cluster.await_quorum(&ids);
        assert!(!cluster.ctl_ok(1, "reload --dry-run").contains("node 8"));
        assert_whole(&cluster, 1);
        ids.into_iter().for_each(|id| cluster.kill(id));
    }
}
