//! The process: its state on disk, its exit statuses, reloads, the log, and what it tells systemd.

pub mod common;

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixStream};

use common::{Cluster, PATIENCE, eventually, said};
use nix::sys::signal::Signal;

const NEEDS_A_PERSON: i32 = 78;

/// A cluster of one that has run, stored an attribute, and been killed.
fn used_node() -> Cluster {
    let mut cluster = Cluster::running(1);
    cluster.ctl_ok(1, "attr set colour green");
    cluster.kill(1);
    cluster
}

#[track_caller]
fn refuses(cluster: &mut Cluster, mut command: std::process::Command, status: i32, text: &str) {
    const HOST: u32 = 99;
    let log = cluster.path(1, "refusal");
    cluster.spawn(HOST, command.stderr(fs::File::create(&log).unwrap()));
    let exit = cluster.await_exit(HOST);
    let log = fs::read_to_string(log).unwrap();
    assert!(exit.code() == Some(status) && log.contains(text), "{exit}: {log}");
}

#[test]
fn state_is_private_and_outlasts_a_torn_append() {
    let mut cluster = used_node();
    let path = cluster.path(1, "state/state");
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    fs::OpenOptions::new().append(true).open(path).unwrap().write_all(b"\x40\0\0\0half of an entry").unwrap();
    cluster.start(&[1]);
    cluster.await_quorum(&[1]);
    assert_eq!(cluster.ctl_ok(1, "attr get colour").trim(), "green");
}

#[test]
fn damaged_state_is_refused_and_left_alone_until_a_reset() {
    let mut cluster = used_node();
    // After a kill the last entry may be unfinished, and damage to that is taken for a torn append.
    cluster.start(&[1]);
    cluster.await_quorum(&[1]);
    cluster.stop(1);
    let path = cluster.path(1, "state/state");
    let sound = fs::read(&path).unwrap();
    let flipped = |at: usize| [&sound[..at], &[!sound[at]], &sound[at + 1..]].concat();
    let last = sound.len() - 1;
    for damaged in [vec![], sound[..last].to_vec(), flipped(0), flipped(last / 2), flipped(last)] {
        fs::write(&path, &damaged).unwrap();
        let command = cluster.quorumd(1, 1);
        refuses(&mut cluster, command, NEEDS_A_PERSON, "quorumctl reset");
        assert_eq!(fs::read(&path).unwrap(), damaged);
    }
    let result = cluster.ctl_ok(1, &format!("--json reset --state-dir {}", cluster.path(1, "state").display()));
    let result: serde_json::Value = serde_json::from_str(&result).unwrap();
    assert_eq!(fs::read(result["copy"].as_str().unwrap()).unwrap(), flipped(last));
    cluster.start(&[1]);
    cluster.await_log(1, "or a permit");
    assert!(!cluster.status(1).unwrap().quorate);
}

#[test]
fn a_reset_host_rejoins_and_a_running_one_is_not_reset() {
    let mut cluster = Cluster::running(3);
    cluster.ctl_ok(1, "attr set colour green");
    let reset = format!("reset --state-dir {}", cluster.path(3, "state").display());
    let refused = cluster.ctl(3, &reset);
    assert!(!refused.status.success() && said(&refused).contains("running quorumd"));
    cluster.stop(3);
    cluster.ctl_ok(3, &reset);
    cluster.start(&[3]);
    cluster.await_quorum(&[1, 2, 3]);
    assert_eq!(cluster.ctl_ok(3, "attr get colour").trim(), "green");
}

#[test]
fn the_state_of_another_node_or_cluster_is_refused() {
    let mut cluster = used_node();
    cluster.configure(1, &cluster.config(&[1, 2]));
    let command = cluster.quorumd(1, 2);
    refuses(&mut cluster, command, NEEDS_A_PERSON, "state of node 1");
    cluster.edit(1, "\"test\"", "\"other\"");
    let command = cluster.quorumd(1, 1);
    refuses(&mut cluster, command, NEEDS_A_PERSON, "state of cluster \"test\"");
}

#[test]
fn a_second_daemon_takes_neither_state_nor_socket_nor_port() {
    let mut cluster = Cluster::running(1);
    let command = cluster.quorumd(1, 1);
    refuses(&mut cluster, command, 1, "--state-dir of its own");
    cluster.configure(2, &cluster.config(&[1]));
    let command = cluster.quorumd(2, 1);
    refuses(&mut cluster, command, 1, "cannot bind UDP");
    fs::hard_link(cluster.path(1, "socket"), cluster.path(2, "socket")).unwrap();
    let command = cluster.quorumd(2, 1);
    refuses(&mut cluster, command, 1, "--socket of its own");
    cluster.await_quorum(&[1]);
}

#[test]
fn a_bad_config_is_shown_with_its_line() {
    let mut cluster = Cluster::with(1, |config| config.replace("token_timeout", "token_timeut"));
    let command = cluster.quorumd(1, 1);
    refuses(&mut cluster, command, NEEDS_A_PERSON, "config:6");
}

#[test]
fn a_removed_node_exits_with_success_each_time() {
    let mut cluster = Cluster::running(3);
    cluster.ctl_ok(1, "remove 3");
    assert_eq!(cluster.await_exit(3).code(), Some(0));
    let command = cluster.quorumd(3, 3);
    refuses(&mut cluster, command, 0, "removed");
    cluster.await_quorum(&[1, 2]);
}

#[test]
fn sighup_applies_a_good_file_and_ignores_a_bad_one() {
    let cluster = Cluster::running(1);
    cluster.edit(1, "id = 1", "id = 1\nvotes = tree");
    cluster.signal(1, Signal::SIGHUP);
    cluster.await_log(1, "nothing was changed");
    assert_eq!(cluster.status(1).unwrap().total_votes, 1);
    cluster.edit(1, "tree", "3");
    cluster.edit(1, "port = 2", "port = 1");
    cluster.signal(1, Signal::SIGHUP);
    cluster.await_status(1, |status| status.quorate && status.total_votes == 3);
    cluster.await_log(1, "port takes effect only when this daemon restarts");
}

#[test]
fn a_reload_says_that_it_does_not_take_up_a_new_key() {
    let cluster = Cluster::running(1);
    assert!(!cluster.ctl_ok(1, "reload").contains("key"));
    fs::rename(cluster.keygen("new-key"), cluster.path(1, "../key")).unwrap();
    assert!(cluster.ctl_ok(1, "reload").contains("a key that is not in use"));
}

#[test]
fn a_blocked_log_stalls_neither_the_ring_nor_the_exit() {
    let (mut full, _unread) = UnixStream::pair().unwrap();
    full.set_nonblocking(true).unwrap();
    while full.write(&[0; 4096]).is_ok() {}
    full.set_nonblocking(false).unwrap();
    let mut cluster = Cluster::new(2);
    cluster.spawn(1, cluster.quorumd(1, 1).stderr(std::os::fd::OwnedFd::from(full)));
    cluster.start(&[2]);
    cluster.await_quorum(&[1, 2]);
    cluster.stop(1);
}

#[test]
fn systemd_hears_of_readiness_state_life_and_the_stop() {
    let mut cluster = Cluster::new(1);
    let systemd = UnixDatagram::bind(cluster.path(1, "notify")).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let hear = |text: &str| {
        eventually(|| {
            let mut buffer = [0; 1024];
            let length = systemd.recv(&mut buffer).unwrap();
            let message = String::from_utf8_lossy(&buffer[..length]).into_owned();
            if message.starts_with(text) { Ok(()) } else { Err(message) }
        })
    };
    let mut command = cluster.quorumd(1, 1);
    cluster.spawn(1, command.env("NOTIFY_SOCKET", cluster.path(1, "notify")).env("WATCHDOG_USEC", "300000"));
    hear("READY=1");
    cluster.status(1).unwrap();
    hear("STATUS=quorate");
    (0..3).for_each(|_| hear("WATCHDOG=1"));
    cluster.stop(1);
    hear("STOPPING=1");
}
