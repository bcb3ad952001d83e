//! A corosync.conf's quorum device, whose place a witness takes.

pub mod common;

use std::fs;
use std::process::{Command, Output};

use common::{Cluster, eventually, said};
use quorumd_config::DEVICE_ID;

/// The host of the witness.
const ARBITER: u32 = 3;

fn conf(cluster: &Cluster, with_device: bool) -> String {
    let node = |id| format!("node {{\nnodeid: {id}\nring0_addr: {}\n}}\n", cluster.address(id).ip());
    let (host, port) = (cluster.address(ARBITER).ip(), cluster.address(ARBITER).port());
    let device =
        if with_device { format!("device {{\nvotes: 1\nnet {{\nhost: {host}\n}}\n}}\n") } else { String::new() };
    format!(
        "totem {{\ncluster_name: it's $x\nkeyfile: ../key\ntoken: 500\ninterface {{\nmcastport: {port}\n}}\n}}\n\
         quorum {{\nprovider: corosync_votequorum\n{device}}}\nnodelist {{\n{}{}}}\n",
        node(1),
        node(2)
    )
}

/// Nodes 1 and 2 with their witness, all running.
fn running() -> Cluster {
    let mut cluster = pair(true);
    start_witness(&mut cluster);
    cluster.start(&[1, 2]);
    await_votes(&cluster, 3, 3);
    cluster
}

#[track_caller]
fn await_votes(cluster: &Cluster, total: u32, expected: u32) {
    cluster.await_status(1, |it| it.quorate && (it.total_votes, it.expected_votes) == (total, expected));
}

fn pair(with_device: bool) -> Cluster {
    let cluster = Cluster::without_permits(3, |config| config);
    (1..=2).for_each(|id| cluster.configure(id, &conf(&cluster, with_device)));
    cluster
}

fn witness(cluster: &Cluster, command: &str) -> Output {
    cluster.quorumctl(1).args(["witness", command]).arg(cluster.path(1, "config")).output().unwrap()
}

/// Takes the files from the script, whose other lines need systemd.
fn start_witness(cluster: &mut Cluster) {
    let script = String::from_utf8(witness(cluster, "setup").stdout).unwrap();
    let (settings, _) = script.split_once("\nfolder=").unwrap();
    let script = format!("{settings}\numask 77; printf %s \"$conf\" >config; printf \"$key\" >authkey");
    assert!(
        Command::new("sh").args(["-c", &script]).current_dir(cluster.path(ARBITER, "")).status().unwrap().success()
    );
    cluster.spawn(ARBITER, &mut cluster.quorumd(ARBITER, DEVICE_ID));
    eventually(|| if witness(cluster, "check").status.success() { Ok(()) } else { Err(cluster.log(ARBITER)) });
}

#[test]
fn a_witness_that_was_checked_helps_to_found_and_to_outlast_a_crash() {
    let mut cluster = running();
    cluster.kill(2);
    await_votes(&cluster, 2, 3);
}

#[test]
fn a_witness_with_another_key_does_not_count() {
    let mut cluster = pair(true);
    start_witness(&mut cluster);
    fs::rename(cluster.keygen("other"), cluster.path(1, "../key")).unwrap();
    assert_eq!(witness(&cluster, "check").status.code(), Some(1));
}

#[test]
fn a_reload_adds_a_device_only_once_its_witness_answers() {
    let mut cluster = pair(false);
    cluster.start(&[1, 2]);
    cluster.await_quorum(&[1, 2]);
    (1..=2).for_each(|id| cluster.configure(id, &conf(&cluster, true)));
    let refusal = cluster.ctl(1, "reload");
    assert!(!refusal.status.success() && said(&refusal).contains("quorumctl witness setup"), "{}", said(&refusal));
    assert_eq!(cluster.status(1).unwrap().expected_votes, 2);
    start_witness(&mut cluster);
    cluster.ctl_ok(1, "reload");
    await_votes(&cluster, 3, 3);
}

fn restart_witness(cluster: &mut Cluster) {
    cluster.stop(ARBITER);
    cluster.spawn(ARBITER, &mut cluster.quorumd(ARBITER, DEVICE_ID));
}

#[test]
fn the_old_file_of_the_witness_neither_blocks_an_edit_nor_undoes_it() {
    let mut cluster = running();
    let added = format!("nodelist {{\nnode {{\nnodeid: 4\nring0_addr: {}\n}}", cluster.address(4).ip());
    let larger = conf(&cluster, true).replace("nodelist {", &added);
    [1, 2].into_iter().for_each(|id| cluster.stop(id));
    [1, 2, 4].into_iter().for_each(|id| cluster.configure(id, &larger));
    cluster.start(&[1, 2, 4]);
    await_votes(&cluster, 4, 4);
    restart_witness(&mut cluster);
    cluster.await_status(ARBITER, |it| it.quorate && (it.total_votes, it.expected_votes) == (4, 4));
}

#[test]
fn a_node_and_the_witness_have_quorum_after_a_cold_start_with_fewer_nodes() {
    let mut cluster = pair(true);
    let added = format!("nodelist {{\nnode {{\nnodeid: 4\nring0_addr: {}\n}}", cluster.address(4).ip());
    let larger = conf(&cluster, true).replace("nodelist {", &added);
    [1, 2, 4].into_iter().for_each(|id| cluster.configure(id, &larger));
    start_witness(&mut cluster);
    cluster.start(&[1, 2, 4]);
    await_votes(&cluster, 4, 4);
    cluster.stop(4);
    (1..=2).for_each(|id| cluster.configure(id, &conf(&cluster, true)));
    (1..=2).for_each(|id| _ = cluster.ctl_ok(id, "reload"));
    await_votes(&cluster, 3, 3);
    [2, 1].into_iter().for_each(|id| cluster.stop(id));
    restart_witness(&mut cluster);
    cluster.start(&[1]);
    await_votes(&cluster, 2, 3);
}

#[test]
fn the_witness_keeps_a_key_that_came_by_a_reload() {
    let mut cluster = running();
    fs::rename(cluster.keygen("other"), cluster.path(1, "../key")).unwrap();
    cluster.ctl_ok(1, "reload");
    restart_witness(&mut cluster);
    cluster.kill(2);
    await_votes(&cluster, 2, 3);
    assert!(witness(&cluster, "check").status.success());
}

#[test]
fn a_device_that_was_removed_can_come_back() {
    let mut cluster = running();
    (1..=2).for_each(|id| cluster.configure(id, &conf(&cluster, false)));
    cluster.ctl_ok(1, "reload");
    await_votes(&cluster, 2, 2);
    cluster.await_exit(ARBITER);
    (1..=2).for_each(|id| cluster.configure(id, &conf(&cluster, true)));
    start_witness(&mut cluster);
    cluster.ctl_ok(1, "reload");
    await_votes(&cluster, 3, 3);
}
