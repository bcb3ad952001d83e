//! Each cause of a node's absence is brought about with real daemons, and `why` must name it.

pub mod common;

use std::fs;
use std::net::{SocketAddr, UdpSocket};
use std::thread;

use common::{Cluster, eventually};

/// Both the representative and a plain member must name node 3's cause, in words and in JSON.
#[track_caller]
fn names_node_3(cluster: &Cluster, cause: &str, words: &[&str]) {
    for id in [1, 2] {
        cluster.await_why(id, &[&["has quorum", "node 3"], words].concat());
        eventually(|| {
            let why: serde_json::Value = serde_json::from_slice(&cluster.ctl(id, "--json why").stdout).unwrap();
            (why["absent"][0]["id"] == 3 && why["absent"][0]["cause"] == cause).then_some(()).ok_or(why)
        });
    }
}

/// Nodes 1 and 2 of three, with quorum.
fn without_node_3() -> Cluster {
    let mut cluster = Cluster::new(3);
    cluster.start(&[1, 2]);
    cluster.await_quorum(&[1, 2]);
    cluster
}

/// Starts node 3 with a file in which each peer's address is a relay, and with a port of its own that the peers do
/// not know. The relays pass its packets on, after `alter`, and drop all answers.
fn start_node_3_behind_relays(cluster: &mut Cluster, alter: fn(&mut [u8])) {
    let quoted = |address: SocketAddr| format!("\"{}\"", address.ip());
    for peer in [1, 2].map(|id| cluster.address(id)) {
        let relay = UdpSocket::bind((cluster.address(3).ip(), 0)).unwrap();
        cluster.edit(3, &quoted(peer), &format!("\"{}\"", relay.local_addr().unwrap()));
        thread::spawn(move || {
            let mut packet = [0; 9000];
            while let Ok((length, from)) = relay.recv_from(&mut packet) {
                if from != peer {
                    alter(&mut packet[..length]);
                    let _ = relay.send_to(&packet[..length], peer);
                }
            }
        });
    }
    cluster.edit(3, &quoted(cluster.address(3)), &quoted(cluster.address(33)));
    cluster.start(&[3]);
}

#[test]
fn the_arithmetic_is_shown_with_quorum_and_without() {
    let mut cluster = Cluster::with(3, |config| config.replace("id = 3\n", "id = 3\nvotes = 2\n"));
    cluster.start(&[1, 2, 3]);
    cluster.await_quorum(&[1, 2, 3]);
    cluster.await_why(1, &["has quorum", "4 = 1 + 1 + 2", "3, more than half of 4", "1 more vote can be lost"]);
    assert_eq!(cluster.ctl(1, "why").status.code(), Some(0));
    cluster.stop(3);
    cluster.await_why(1, &["has no quorum", "4 = 2 here + 2 absent", "short by: 1", "expected-votes 2 --force"]);
    assert_eq!(cluster.ctl(1, "why").status.code(), Some(3));
}

#[test]
fn never_heard() {
    names_node_3(&without_node_3(), "never_heard", &["not heard since this daemon started"]);
}

#[test]
fn stopped_cleanly() {
    let mut cluster = Cluster::running(3);
    cluster.stop(3);
    names_node_3(&cluster, "stopped", &["stopped cleanly", "$ systemctl start quorumd"]);
    cluster.await_why(3, &["Its history ends", "stopped cleanly"]);
}

#[test]
fn silent_since_when() {
    let mut cluster = Cluster::running(3);
    cluster.kill(3);
    let killed = std::time::SystemTime::now();
    names_node_3(&cluster, "silent", &["silent for"]);
    let text = cluster.await_why(1, &[", since "]);
    let since = humantime::parse_rfc3339(text.split(", since ").nth(1).unwrap().lines().next().unwrap()).unwrap();
    assert!(killed.duration_since(since).unwrap_or_else(|error| error.duration()).as_secs() < 5, "{text}");
}

#[test]
fn heard_one_way_only() {
    let mut cluster = without_node_3();
    start_node_3_behind_relays(&mut cluster, |_| {});
    names_node_3(&cluster, "one_way", &["heard one way only", "firewall"]);
}

#[test]
fn wrong_version() {
    let mut cluster = without_node_3();
    start_node_3_behind_relays(&mut cluster, |packet| packet[3] += 1);
    names_node_3(&cluster, "wrong_version", &["wrong version", "same release"]);
}

#[test]
fn wrong_key() {
    let mut cluster = without_node_3();
    cluster.keygen("other-key");
    cluster.edit(3, "../key", "../other-key");
    cluster.start(&[3]);
    names_node_3(&cluster, "wrong_key", &["wrong key", &cluster.address(3).to_string()]);
    let text = cluster.await_why(3, &["has no quorum", "wrong key"]);
    assert!(!text.contains("--force"), "it must not suggest force against running nodes: {text}");
}

#[test]
fn wrong_cluster_name() {
    let mut cluster = without_node_3();
    cluster.edit(3, "\"test\"", "\"tset\"");
    cluster.start(&[3]);
    names_node_3(&cluster, "wrong_cluster", &["wrong cluster name", "This cluster is \"test\""]);
}

#[test]
fn duplicate_id() {
    let mut cluster = Cluster::running(3);
    let (original, clone) = (cluster.address(3), cluster.address(4));
    let config = cluster.config(&[1, 2, 3]).replace(&format!("\"{}\"", original.ip()), &format!("\"{}\"", clone.ip()));
    cluster.configure(4, &config);
    cluster.spawn(4, &mut cluster.quorumd(4, 3));
    cluster.await_why(1, &["duplicate id", &clone.to_string(), "runs as node 3"]);
    let text = cluster.await_why(4, &["has no quorum", "duplicate id: another daemon runs as node 3"]);
    assert!(!text.contains("--force") && !text.contains("run as node 1"), "{text}");
}

#[test]
fn lost_its_state() {
    let mut cluster = Cluster::running(3);
    cluster.stop(3);
    cluster.stop(2);
    fs::remove_dir_all(cluster.path(3, "state")).unwrap();
    cluster.start(&[3]);
    for id in [1, 3] {
        cluster.await_why(id, &["has no quorum: node 3 lost its state"]);
    }
}

#[test]
fn lost_its_state_where_the_votes_are_too_few_anyway() {
    let mut cluster = Cluster::running(4);
    [4, 3, 2].into_iter().for_each(|id| cluster.stop(id));
    fs::remove_dir_all(cluster.path(3, "state")).unwrap();
    cluster.start(&[3]);
    cluster.await_why(1, &["has 2 of 4 votes", "the state of node 3 is lost"]);
}

#[test]
fn founded_apart() {
    let mut cluster = Cluster::new(3);
    cluster.configure(3, &cluster.config(&[3]));
    cluster.start(&[3]);
    cluster.await_quorum(&[3]);
    cluster.stop(3);
    cluster.start(&[1, 2]);
    cluster.await_quorum(&[1, 2]);
    cluster.start(&[3]);
    names_node_3(&cluster, "founded_apart", &["founded apart", "quorumctl reset"]);
    cluster.await_why(3, &["founded apart"]);
}

#[test]
fn removed() {
    let mut cluster = Cluster::running(3);
    cluster.ctl_ok(1, "remove 3");
    cluster.await_exit(3);
    names_node_3(&cluster, "removed", &["removed from the cluster"]);
    cluster.await_why(3, &["this node was removed from the cluster"]);
}
