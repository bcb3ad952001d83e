//! `history` on real daemons: running, stopped, frozen and killed.

pub mod common;

use std::time::{Duration, SystemTime};
use std::{fs, thread};

use common::{Cluster, eventually, said};
use nix::sys::signal::Signal;
use quorumd_ipc::{HistoryEntry, HistoryEvent};

/// Waits until the output has these words, in this order.
#[track_caller]
fn await_story(cluster: &Cluster, id: u32, arguments: &str, words: &[&str]) {
    eventually(|| {
        let text = said(&cluster.ctl(id, arguments));
        let rest = words.iter().try_fold(text.as_str(), |rest, word| Some(rest.split_once(word)?.1));
        rest.map(drop).ok_or(text.clone())
    });
}

#[test]
fn it_tells_why_quorum_was_lost_after_the_daemon_is_killed() {
    let mut cluster = Cluster::running(3);
    cluster.stop(3);
    cluster.await_quorum(&[1, 2]);
    cluster.kill(2);
    let story = ["started as node 1", "quorate with", "3 left: stopped cleanly", "QUORUM LOST", "2 left: fell silent"];
    let from_disk = format!("history --state-dir {}", cluster.path(1, "state").display());
    await_story(&cluster, 1, "history", &story);
    await_story(&cluster, 1, &from_disk, &story);
    cluster.kill(1);
    await_story(&cluster, 1, "history", &[&story[..], &["cannot reach quorumd"]].concat());
    cluster.start(&[1, 3]);
    await_story(&cluster, 1, "history", &[&story[..], &["did not stop cleanly", "node 3 joined"]].concat());
    assert!(!cluster.ctl_ok(3, "history").contains("did not stop cleanly"));
}

#[test]
fn a_stall_has_its_length_and_the_loss_its_true_time() {
    let cluster = Cluster::running(3);
    cluster.signal(3, Signal::SIGSTOP);
    await_story(&cluster, 3, "history", &["started as node 3", "did not answer"]);
    thread::sleep(Duration::from_secs(1));
    let resumed = SystemTime::now();
    cluster.signal(3, Signal::SIGCONT);
    await_story(&cluster, 3, "history", &["QUORUM LOST", "STALLED", "quorate with"]);
    await_story(&cluster, 3, "why", &["this daemon did not run for", "$ quorumctl history"]);
    let lines = cluster.ctl_ok(3, "--json history");
    let entries: Vec<HistoryEntry> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(entries.iter().any(|it| matches!(it.event, HistoryEvent::Stalled { length_ms: 1500.. })), "{lines}");
    let lost = entries.iter().find(|it| matches!(it.event, HistoryEvent::QuorumLost { .. })).unwrap();
    assert!(lost.time() < resumed - Duration::from_millis(500), "{lines}");
}

#[test]
fn a_damaged_or_unwritable_file_stops_nothing() {
    let mut cluster = Cluster::new(1);
    fs::create_dir_all(cluster.path(1, "state/history.new")).unwrap();
    fs::write(cluster.path(1, "state/history"), b"\xff\0 rubbish\n{\"time_ms\":18446744073709551615,\"event\":\"x\"}")
        .unwrap();
    cluster.start(&[1]);
    cluster.await_log(1, "the history is kept in memory");
    await_story(&cluster, 1, "history", &["an event of a newer quorumd", "started", "quorate with"]);
    fs::remove_dir(cluster.path(1, "state/history.new")).unwrap();
    cluster.stop(1);
    await_story(&cluster, 1, "history", &["started", "quorate with", "stopped cleanly"]);
}
