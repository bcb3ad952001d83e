//! Rings of real daemons: forming, failing over and stopping, on each kind of network.

pub mod common;

use common::{Cluster, eventually};
use nix::sys::signal::Signal;

fn others(id: u32) -> Vec<u32> {
    (1..=3).filter(|&other| other != id).collect()
}

fn forms(mut cluster: Cluster) {
    cluster.start(&[1, 2, 3]);
    cluster.await_quorum(&[1, 2, 3]);
}

#[test]
fn a_killed_leader_is_replaced_and_rejoins() {
    let mut cluster = Cluster::running(3);
    let before = cluster.await_quorum(&[1, 2, 3]);
    let leader = before.leader.unwrap();
    cluster.kill(leader);
    let after = cluster.await_quorum(&others(leader));
    assert!(after.leader != before.leader && after.term > before.term);
    cluster.await_log(after.node_id, &format!("left: {leader} (silent"));
    cluster.start(&[leader]);
    cluster.await_quorum(&[1, 2, 3]);
}

#[test]
fn a_lone_survivor_loses_quorum_and_says_why() {
    let mut cluster = Cluster::running(3);
    cluster.kill(2);
    cluster.kill(3);
    cluster.await_status(1, |status| !status.quorate && status.members == [1]);
    cluster.await_log(1, "no quorum: the ring has 1 of 3 votes");
}

#[test]
fn both_signals_stop_cleanly() {
    let mut cluster = Cluster::running(3);
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        cluster.signal(3, signal);
        assert_eq!(cluster.await_exit(3).code(), Some(0));
        assert!(!cluster.path(3, "socket").exists());
        cluster.await_quorum(&[1, 2]);
        cluster.start(&[3]);
        cluster.await_quorum(&[1, 2, 3]);
    }
    eventually(|| {
        Some(cluster.log(1)).filter(|log| log.matches("left: 3 (stopped cleanly)").count() == 2).ok_or("fewer")
    });
}

#[test]
fn a_paused_daemon_wakes_without_quorum_and_logs_the_stall() {
    let cluster = Cluster::running(3);
    let before = cluster.await_quorum(&[1, 2, 3]).ring_id;
    let mut client = cluster.client(1);
    cluster.signal(1, Signal::SIGSTOP);
    cluster.await_quorum(&[2, 3]);
    cluster.signal(1, Signal::SIGCONT);
    let woken = client.status().unwrap();
    assert!(!woken.quorate || woken.ring_id != before);
    cluster.await_log(1, "did not run for");
    cluster.await_quorum(&[1, 2, 3]);
}

#[test]
fn multicast_works_between_daemons_on_one_host() {
    let cluster = Cluster::new(3);
    // With no node list, they can find each other only through the group.
    for id in 1..=3 {
        let config = cluster.config(&[id]).replace("[[node]]", "expected_votes = 3\n[local]");
        cluster.configure(id, &config.replace("[totem]", "[totem]\ntransport = \"multicast\""));
    }
    forms(cluster);
}

#[test]
fn daemons_share_an_address_by_their_ports() {
    let cluster = Cluster::new(3);
    for id in 1..=3 {
        for other in 2..=3 {
            let shared = format!("\"{}:{}\"", cluster.address(1).ip(), cluster.address(1).port() + 1000 * other as u16);
            cluster.edit(id, &format!("\"{}\"", cluster.address(other).ip()), &shared);
        }
    }
    forms(cluster);
}

#[test]
fn a_reload_moves_this_host_to_its_new_address() {
    let cluster = Cluster::running(3);
    let (old, new) = (cluster.address(3), cluster.address(33));
    cluster.edit(3, &format!("\"{}\"", old.ip()), &format!("\"{}\"", new.ip()));
    cluster.ctl_ok(3, "reload");
    let _freed = eventually(|| std::net::UdpSocket::bind(old));
    cluster.await_quorum(&[1, 2, 3]);
    cluster.ctl_ok(3, "attr set moved yes");
}
